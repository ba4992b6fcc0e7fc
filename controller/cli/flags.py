"""The command line's flags."""

import dataclasses
import os
from collections.abc import Sequence

from absl import flags

from controller.api.run import EXPORT_FORMATS
from controller.errors import ConfigError
from controller.support import checks, files

TRAINING_MODES = ("train_and_eval", "train")
MODES = (*TRAINING_MODES, "eval", "continuous_eval", "export", "plan", "status")

_USAGE = """\
Trains, evaluates and exports the experiment that gin files describe.

  {program} --gin_file=digits.gin [--gin_bindings='Experiment.train_steps = 500']
  {program} --model_dir=runs/digits --mode=status

"""
_EXIT_CODES = """

Exit codes: 0 done, 1 failed, 2 bad configuration or input, 75 out of time and resumable,
128 + n stopped cleanly by signal n."""


@dataclasses.dataclass(frozen=True)
class Options:
    gin_files: list[str]
    gin_bindings: list[str]
    deeplab2_config: str | None
    model_dir: str
    is_default_dir: bool
    mode: str
    checkpoint: str | None
    export_format: str
    json: bool
    show_tf_logs: bool


def help_text(program: str) -> str:
    described = _define().get_help(include_special_flags=False).split("\n", 2)[2]
    return _USAGE.format(program=program) + described + _EXIT_CODES


def wants_help(arguments: Sequence[str]) -> bool:
    return not {"--help", "-h", "--helpshort", "--helpfull"}.isdisjoint(arguments)


def parse(arguments: Sequence[str]) -> Options:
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
    mode = checks.choice("--mode", values.mode, MODES)
    if values.model_dir == "":
        raise ConfigError("--model_dir is empty. Is a shell variable unset?")
    if not values.gin_file and values.model_dir is None:
        raise ConfigError(
            "Name an experiment with --gin_file=digits.gin, or a run with --model_dir. See --help."
        )
    if values.json and mode not in ("plan", "status"):
        raise ConfigError("--json goes with --mode=plan or --mode=status.")
    if values.checkpoint is not None and mode not in ("eval", "export"):
        raise ConfigError("--checkpoint goes with --mode=eval or --mode=export.")
    if values["export_format"].present and mode != "export":
        raise ConfigError("--export_format goes with --mode=export.")
    model_dir = values.model_dir
    if model_dir is None:
        stem, _ = os.path.splitext(os.path.basename(values.gin_file[0]))
        model_dir = os.path.join("runs", stem)
    return Options(
        gin_files=values.gin_file,
        gin_bindings=values.gin_bindings,
        deeplab2_config=values.deeplab2_config,
        model_dir=files.checkpoint_directory(model_dir),
        is_default_dir=values.model_dir is None,
        mode=mode,
        checkpoint=values.checkpoint,
        export_format=checks.choice("--export_format", values.export_format, EXPORT_FORMATS),
        json=values.json,
        show_tf_logs=values.show_tf_logs,
    )


def _define() -> flags.FlagValues:
    """Our own set: Model Garden and users' modules define the same names in absl's global one."""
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
        "For eval and export: best, latest or a step; for eval also all. By default the best, "
        "or the latest if none has a score.",
        **own,
    )
    flags.DEFINE_string(
        "export_format", EXPORT_FORMATS[0], f"For export: {' or '.join(EXPORT_FORMATS)}.", **own
    )
    flags.DEFINE_boolean("version", False, "Print the version, and exit.", **own)
    flags.DEFINE_boolean("json", False, "For plan and status: print JSON.", **own)
    flags.DEFINE_boolean("show_tf_logs", False, "Show TensorFlow's own log messages.", **own)
    return values
