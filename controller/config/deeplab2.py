"""Translates a DeepLab2 config's trainer options into gin bindings."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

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

_Path = tuple[str, ...]  # A field's name, after those of the sections that it is in.
_TRAINER = ("trainer_options",)
_SOLVER = (*_TRAINER, "solver_options")
_LOSSES = (*_TRAINER, "loss_options")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A gin binding, and the line of its field or of the section whose default it is."""

    name: str
    value: object
    line: int

    def __str__(self) -> str:
        return f"{self.name} = {self.value!r}"


@dataclasses.dataclass(frozen=True)
class Translation:
    """The bindings that a config gives, and the sections of it that have no counterpart here."""

    settings: list[Setting]
    unused: list[str]


def translate(text: str, source: str) -> Translation:
    """Translates the text of a config. Messages say that it is from `source`.

    A section that is present applies whole: a field that it leaves out has DeepLab2's default.
    """
    config = schema.new_config()
    try:
        text_format.Parse(text, config, allow_unknown_field=True)
        lines = dict(_fields(text))
    except text_format.ParseError as error:
        raise ConfigError(f"{source}:{error}") from error
    unused = _unused(lines, source)
    if _TRAINER not in lines:
        near = checks.did_you_mean("trainer_options", unused).replace("Did you mean", "Misspelt as")
        raise ConfigError(f"{source} has no trainer_options. {near}".strip())

    trainer = config.trainer_options
    settings = [
        *_settings_of(trainer, _TRAINER, lines),
        *_settings_of(trainer.solver_options, _SOLVER, lines, owner="Solver"),
    ]
    if config.HasField("evaluator_options"):
        settings += _settings_of(config.evaluator_options, ("evaluator_options",), lines)
    if config.train_dataset_options.HasField("batch_size"):
        settings += _settings_of(config.train_dataset_options, ("train_dataset_options",), lines)
    if _LOSSES in lines:
        settings += _settings_of_losses(trainer.loss_options, lines)
    return Translation(settings, unused)


def _settings_of(
    section: Message, path: _Path, lines: Mapping[_Path, int], owner: str = ""
) -> Iterator[Setting]:
    """Yields a section's plain fields, as parameters of `owner` unless `_RENAMED` has them."""
    for field in section.DESCRIPTOR.fields:
        if field.message_type is not None:
            continue
        value = getattr(section, field.name)
        is_unlimited = value == -1 and field.name in _MINUS_ONE_IS_UNLIMITED
        yield Setting(
            name=_RENAMED.get(field.name, f"{owner}.{field.name}"),
            value=None if value == "" or is_unlimited else value,
            line=lines.get((*path, field.name)) or lines.get(path) or lines.get(path[:1], 1),
        )


def _settings_of_losses(losses: Message, lines: Mapping[_Path, int]) -> Iterator[Setting]:
    for key in schema.LOSS_KEYS:
        if losses.HasField(key):
            yield from _settings_of(getattr(losses, key), (*_LOSSES, key), lines, f"{key}/Loss")
        else:  # A loss is on only when its field is present.
            yield Setting(f"{key}/Loss.weight", value=0, line=lines[_LOSSES])


def _unused(lines: Mapping[_Path, int], source: str) -> list[str]:
    """Returns the outermost fields that we do not know. Inside trainer_options that is an error."""
    unused = []
    for path, line in lines.items():
        known: Any = schema.CONFIG
        for name in path[:-1]:
            known = known.get(name) if known else None
        if known and path[-1] not in known:
            if path[0] == "trainer_options" and len(path) > 1:
                remedy = checks.did_you_mean(path[-1], known) or f"It has {', '.join(known)}."
                raise ConfigError(f"{source}:{line}: {path[-2]} has no field {path[-1]}. {remedy}")
            unused.append(".".join(path))
    return unused


def _fields(text: str) -> Iterator[tuple[_Path, int]]:
    """Yields every field's path and line, which the parser does not report for those it skips."""
    tokens = text_format.Tokenizer(iter(text.split("\n")))
    path: list[str] = []
    field = ""
    previous = ""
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
