"""Defines the command line's flags, and checks that those given go together."""

import os
from collections.abc import Sequence

from absl import flags

from controller.api import EXPORT_FORMATS
from controller.errors import ConfigError
from controller.support import checks, files

TRAINING_MODES = ("train_and_eval", "train")
MODES = (
    *TRAINING_MODES,
    "eval",
    "continuous_eval",
    "export",
    "predict",
    "plan",
    "tune",
    "status",
    "replay",
    "blame",
    "inspect",
    "diff",
    "sweep",
    "compare",
)
# The flags that only some modes take.
_MODES_BY_FLAG = {
    "json": ["plan", "tune", "status", "blame", "inspect", "diff", "compare"],
    "checkpoint": ["eval", "export", "predict", "replay", "blame", "inspect"],
    "other": ["diff"],
    "fork_from": list(TRAINING_MODES),
    "export_format": ["export"],
    "output": ["eval", "export", "predict", "inspect"],
    "accept_changes": [*TRAINING_MODES, "eval", "export", "predict"],
    "split": ["eval", "predict"],
    "max_memory_gb": ["tune"],
}

_USAGE = """\
Trains, evaluates and exports the experiment that gin files describe.

  {program} --gin_file=digits.gin [--gin_bindings='Experiment.train_steps = 500']
  {program} --model_dir=runs/digits --mode=status

"""
_EXIT_CODES = """

Exit codes: 0 done, 1 failed, 2 bad configuration or input, 75 out of time and resumable,
128 + n stopped cleanly by signal n."""


def help_text(program: str) -> str:
    listing = _define().get_help(include_special_flags=False)
    described = listing.split("\n", 2)[2]  # The first two lines are absl's heading.
    return _USAGE.format(program=program) + described + _EXIT_CODES


def wants_help(arguments: Sequence[str]) -> bool:
    return not {"--help", "-h", "--helpshort", "--helpfull"}.isdisjoint(arguments)


def parse(arguments: Sequence[str]) -> flags.FlagValues:
    """Returns the flags' values, or raises a ConfigError that says what is wrong."""
    values = _define()
    try:
        stray = values(["epicycle", *arguments])[1:]
    except flags.Error as error:
        raise ConfigError(f"{error}\nSee --help.") from error
    if stray:
        raise ConfigError(
            f"Unexpected argument {stray[0]!r}. Write --gin_file=FILE for each file, and put "
            "each binding in quotes: --gin_bindings='Experiment.seed = 1'."
        )
    _check(values)
    return values


def _check(values: flags.FlagValues) -> None:
    mode = checks.choice("--mode", values.mode, MODES)
    if values.model_dir == "":
        raise ConfigError("--model_dir is empty. Is a shell variable unset?")
    if not values.gin_file and values.model_dir is None:
        raise ConfigError(
            "Name an experiment with --gin_file=digits.gin, or a run with --model_dir. See --help."
        )
    if values.fork_from is not None and values.model_dir is None:
        raise ConfigError("--fork_from needs --model_dir, a new directory for the fork.")
    for name, modes in _MODES_BY_FLAG.items():
        if name == "checkpoint" and values.fork_from is not None:
            continue
        is_given = values[name].value != values[name].default
        if is_given and mode not in modes:
            raise ConfigError(f"--{name} goes with --mode={' or --mode='.join(modes)}.")
    if mode == "predict" and not values.split:
        raise ConfigError("--mode=predict needs --split, the name to give to build_inputs.")
    if mode == "diff" and not values.other:
        raise ConfigError("--mode=diff needs --other, the directory of the run to compare with.")
    checks.choice("--export_format", values.export_format, EXPORT_FORMATS)


def model_dir(values: flags.FlagValues) -> str:
    """Returns the run directory, which by default is named for the first gin file."""
    if values.model_dir is not None:
        return files.checkpoint_directory(values.model_dir)
    stem, _ = os.path.splitext(os.path.basename(values.gin_file[0]))
    if values.mode in ("sweep", "compare"):
        stem += "-sweep"
    return files.checkpoint_directory(os.path.join("runs", stem))


def _define() -> flags.FlagValues:
    """Returns a new set of flags.

    It is not absl's global set, where Model Garden and users' modules define the same names.
    """
    values = flags.FlagValues()
    values.set_gnu_getopt()
    own = {"flag_values": values, "module_name": "flags"}
    flags.DEFINE_multi_string(
        "gin_file", [], "A gin file, or the name of a shipped one. Later files win", **own
    )
    flags.DEFINE_multi_string("gin_bindings", [], "A binding, applied after the files", **own)
    for alias in ("gin_param", "gin_params"):
        flags.DEFINE_alias(alias, "gin_bindings", **own)
    flags.DEFINE_string(
        "deeplab2_config",
        None,
        "A DeepLab2 textproto whose trainer options apply after the files, before the bindings.",
        **own,
    )
    flags.DEFINE_string(
        "model_dir", None, "The run directory. By default runs/<first gin file's name>.", **own
    )
    flags.DEFINE_string("mode", MODES[0], f"One of {', '.join(MODES)}.", **own)
    flags.DEFINE_string(
        "checkpoint",
        None,
        "For eval, export and predict: best, latest, a step, or best:3 or latest:3 for the mean of "
        "three; for eval also all. By default the best, or the latest if none has a score. "
        "For replay and blame: any past step. For inspect: a step, or a range such as 100-150. "
        "For --fork_from: best, latest or a step.",
        **own,
    )
    flags.DEFINE_string("other", None, "For diff: the run to compare this one with.", **own)
    flags.DEFINE_string("fork_from", None, "A run to start this one from, at --checkpoint.", **own)
    flags.DEFINE_string(
        "export_format", EXPORT_FORMATS[0], f"For export: {', '.join(EXPORT_FORMATS)}.", **own
    )
    flags.DEFINE_string(
        "output",
        None,
        "For eval, export and inspect: where to write, in place of the run directory. For "
        "predict: a .jsonl, .csv or .parquet file.",
        **own,
    )
    flags.DEFINE_float("max_memory_gb", None, "For tune: the memory that a trial may take.", **own)
    flags.DEFINE_string("split", None, "For predict and eval: the split to read.", **own)
    flags.DEFINE_boolean(
        "accept_changes",
        False,
        "Use a checkpoint although the model's outputs or the data have changed. It is recorded.",
        **own,
    )
    flags.DEFINE_boolean("version", False, "Print the version, and exit.", **own)
    flags.DEFINE_boolean("json", False, "For a mode that prints a report: print JSON.", **own)
    flags.DEFINE_boolean("show_tf_logs", False, "Show TensorFlow's own log messages.", **own)
    return values
