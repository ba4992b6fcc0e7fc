"""Checks the arguments of the API's functions. Messages name the flag that each stands for."""

import os
import re
from typing import TYPE_CHECKING

from controller.errors import ConfigError
from controller.support import checks, files

if TYPE_CHECKING:
    from controller.experiment import Experiment

Path = str | os.PathLike[str]
Choice = str | int | None  # Of a checkpoint: a step, a name such as "best", or None for a default.


def require_experiment(experiment: object) -> "Experiment":
    from controller.experiment import Experiment

    if not isinstance(experiment, Experiment):
        raise checks.reject("The experiment", experiment, "a controller.Experiment")
    return experiment


def resolved_output(output: Path | None, *, is_file: bool = False) -> str | None:
    """Returns the full path of a file or a folder to write, or None if none was given."""
    if output is None:
        return None
    if not os.fspath(output):
        raise ConfigError("--output is empty. Is a shell variable unset?")
    return files.resolve(output) if is_file else files.checkpoint_directory(output)


def checked_step(checkpoint: Choice, *names: str, hint: str = "") -> str | None:
    """Returns `checkpoint` as a step in digits, or as one of `names`. None stays None."""
    if checkpoint is None:
        return None
    if checkpoint not in names and not re.fullmatch("(ckpt-)?[0-9]+", str(checkpoint)):
        allowed = f"{', '.join(names)} or a step" if names else "a step"
        raise checks.reject("--checkpoint", checkpoint, allowed, hint)
    return str(checkpoint).removeprefix("ckpt-")


def checked_step_or_mean(checkpoint: Choice, *other_names: str) -> str | None:
    """Works like `checked_step`, and also takes "best", "latest" and a mean such as "best:3"."""
    if re.fullmatch("(best|latest):[1-9][0-9]*", str(checkpoint)):
        return str(checkpoint)
    hint = "best:3 or latest:3 is the mean of three."
    return checked_step(checkpoint, "best", "latest", *other_names, hint=hint)
