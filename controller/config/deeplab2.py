"""Translates a DeepLab2 config's trainer options into gin bindings."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from controller.config import deeplab2_schema as schema
from controller.errors import ConfigError
from controller.support import checks

_RENAMED = {
    "num_checkpoints_to_keep": "CheckpointHook.max_to_keep",
    "save_checkpoints_steps": "CheckpointHook.every_steps",
    "save_summaries_steps": "SummaryHook.every_steps",
    "steps_per_loop": "Controller.steps_per_loop",
    "training_number_of_steps": "Experiment.train_steps",
    "eval_interval": "EvalHook.every_steps",
    "eval_steps": "EvalHook.eval_steps",
    "continuous_eval_timeout": "EvalHook.continuous_timeout_secs",
    "batch_size": "Experiment.batch_size",
}
_MINUS_ONE_IS_UNLIMITED = ("eval_steps", "continuous_eval_timeout")

_Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    value: Any
    line: int  # Of its field, or of the section whose default it is.

    def __str__(self) -> str:
        return f"{self.name} = {self.value!r}"


@dataclasses.dataclass(frozen=True)
class Translation:
    settings: list[Setting]
    unused: list[str]


def translate(text: str, source: str) -> Translation:
    """A section that is present applies whole: a field it leaves out has DeepLab2's default."""
    config = schema.new_config()
    try:
        text_format.Parse(text, config, allow_unknown_field=True)
        lines = dict(_fields(text))
    except text_format.ParseError as error:
        raise ConfigError(f"{source}:{error}") from error
    unused = _unused(lines, source)
    if ("trainer_options",) not in lines:
        near = checks.did_you_mean("trainer_options", unused).replace("Did you mean", "Misspelt as")
        raise ConfigError(f"{source} has no trainer_options. {near}".strip())

    def settings(path: _Path, owner: str, message: Any) -> Iterator[Setting]:
        for field in message.DESCRIPTOR.fields:
            if field.message_type is None:
                value = getattr(message, field.name)
                is_none = value == "" or (value == -1 and field.name in _MINUS_ONE_IS_UNLIMITED)
                line = lines.get((*path, field.name)) or lines.get(path) or lines.get(path[:1], 1)
                name = _RENAMED.get(field.name, f"{owner}.{field.name}")
                yield Setting(name, None if is_none else value, line)

    trainer = config.trainer_options
    found = [
        *settings(("trainer_options",), "", trainer),
        *settings(("trainer_options", "solver_options"), "Solver", trainer.solver_options),
    ]
    if config.HasField("evaluator_options"):
        found += settings(("evaluator_options",), "", config.evaluator_options)
    if config.train_dataset_options.HasField("batch_size"):
        found += settings(("train_dataset_options",), "", config.train_dataset_options)
    losses = ("trainer_options", "loss_options")
    for key in schema.LOSS_KEYS if losses in lines else ():
        if trainer.loss_options.HasField(key):
            found += settings((*losses, key), f"{key}/Loss", getattr(trainer.loss_options, key))
        else:  # A loss is on only when its field is present.
            found.append(Setting(f"{key}/Loss.weight", 0, lines[losses]))
    return Translation(found, unused)


def _unused(lines: dict[_Path, int], source: str) -> list[str]:
    """The outermost fields that we do not know. Inside trainer_options we know them all."""
    unused = []
    for path, line in lines.items():
        known: Any = schema.CONFIG
        for name in path[:-1]:
            known = known and known.get(name)
        if known and path[-1] not in known:
            if path[0] == "trainer_options" and len(path) > 1:
                remedy = checks.did_you_mean(path[-1], known) or f"It has {', '.join(known)}."
                raise ConfigError(f"{source}:{line}: {path[-2]} has no field {path[-1]}. {remedy}")
            unused.append(".".join(path))
    return unused


def _fields(text: str) -> Iterator[tuple[_Path, int]]:
    """Every field's path and line, which the parser does not report for those that it skips."""
    tokens = text_format.Tokenizer(iter(text.split("\n")))
    path: list[str] = []
    field = previous = ""
    while not tokens.AtEnd():
        token = tokens.token
        if token in (":", "{", "<") and previous.isidentifier():
            field = previous
            yield (*path, field), tokens.ParseErrorPreviousToken("").GetLine()
        if token in ("{", "<"):
            path.append(field)
        elif token in ("}", ">"):
            field = path.pop()
        previous = token
        tokens.NextToken()
