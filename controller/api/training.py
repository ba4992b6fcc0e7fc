"""Loads an experiment from gin files, and trains one."""

import os
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from controller.api.run import Run, require_experiment
from controller.config.recipe import Recipe
from controller.display.console import printing_messages
from controller.errors import Terminated
from controller.support import checks, files, generators, locks

if TYPE_CHECKING:
    from controller.experiment import Experiment

Path = str | os.PathLike[str]


def load_experiment(
    gin_files: Path | Sequence[Path] = (), bindings: str | Sequence[str] = ()
) -> "Experiment":
    """Takes what `--gin_file` and `--gin_bindings` take. Each experiment keeps its own bindings."""
    with printing_messages():
        recipe = Recipe(list(map(os.fspath, checks.as_list(gin_files))), checks.as_list(bindings))
        return recipe.load(for_training=True)


def train(experiment: "Experiment | Recipe", model_dir: Path, *, evaluate: bool = True) -> Run:
    """Trains to `train_steps`, from the newest checkpoint in `model_dir` if there is one.

    With several workers it ends the process, as the command line does.

    Args:
      evaluate: False leaves evaluation to a separate evaluator.

    Raises:
      KeyboardInterrupt: After Ctrl-C, once the run is saved.
      SystemExit: Likewise, after SIGTERM, SIGUSR1 or SIGHUP.
    """
    directory, began, is_default_dir = (
        files.checkpoint_directory(model_dir),
        time.monotonic(),
        False,
    )
    locks.refuse_second_trainer(directory)
    with printing_messages(), generators.preserved():
        if isinstance(recipe := experiment, Recipe):
            began, is_default_dir = recipe.began, recipe.stored_in is None
            experiment = recipe.load(for_training=True)
        from controller.modes import train as mode

        experiment = require_experiment(experiment)
        exit_code = mode.train(
            experiment, directory, evaluate=evaluate, is_default_dir=is_default_dir, began=began
        )
    if exit_code > 128:
        raise stop_for(exit_code)
    run = Run(directory, experiment)
    run.is_out_of_time = bool(exit_code)
    return run


def stop_for(exit_code: int) -> BaseException:
    return KeyboardInterrupt() if exit_code == 128 + signal.SIGINT else Terminated(exit_code)
