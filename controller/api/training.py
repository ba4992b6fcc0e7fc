"""Loads an experiment from gin files, and trains one."""

import os
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from controller.api.run import Choice, Run, checked_step, require_experiment
from controller.config.config_source import ConfigSource
from controller.display.console import printing_messages
from controller.errors import ConfigError, Terminated
from controller.records import fork as forks
from controller.records import sweep_folder
from controller.support import checks, files, generators, locks

if TYPE_CHECKING:
    from controller.experiment import Experiment

Path = str | os.PathLike[str]


def load_experiment(
    gin_files: Path | Sequence[Path] = (), bindings: str | Sequence[str] = ()
) -> "Experiment":
    """Takes what `--gin_file` and `--gin_bindings` take. Each experiment keeps its own bindings."""
    with printing_messages():
        recipe = ConfigSource(
            list(map(os.fspath, checks.as_list(gin_files))), checks.as_list(bindings)
        )
        return recipe.load(for_training=True)


def train(
    experiment: "Experiment | ConfigSource",
    model_dir: Path,
    *,
    evaluate: bool = True,
    fork_from: "Run | Path | None" = None,
    checkpoint: Choice = None,
    accept_changes: bool = False,
) -> Run:
    """Trains to `train_steps`, from the newest checkpoint in `model_dir` if there is one.

    With several workers it ends the process, as the command line does.

    Args:
      evaluate: False leaves evaluation to a separate evaluator.
      fork_from: A run whose `checkpoint` this one starts from, with its optimizer, its place in
        the data and its curves so far.
      accept_changes: Go on although the held-out data has changed, or the run has finished and
        this launch would have given another result.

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
    sweep_folder.refuse_training(directory)
    with printing_messages(), generators.preserved():
        fork = _plan_fork(fork_from, checkpoint, directory)
        if isinstance(recipe := experiment, ConfigSource):
            began, is_default_dir = recipe.began, recipe.stored_in is None
            if fork:
                recipe.stored_in, recipe.stored_text = fork.parent, fork.config
            experiment = recipe.load(for_training=True)
        from controller.jobs import train as mode

        experiment = require_experiment(experiment)
        exit_code = mode.train(
            experiment,
            directory,
            evaluate=evaluate,
            is_default_dir=is_default_dir,
            began=began,
            fork=fork,
            accept_changes=checks.boolean("accept_changes", accept_changes),
        )
    if exit_code > 128:
        raise stop_for(exit_code)
    run = Run(directory, experiment)
    run.is_out_of_time = bool(exit_code)
    return run


def _plan_fork(
    parent: "Run | Path | None", checkpoint: Choice, directory: str
) -> forks.Fork | None:
    if parent is None:
        if checkpoint is not None:
            raise ConfigError("Training takes a checkpoint only with --fork_from.")
        return None
    if not (path := parent.model_dir if isinstance(parent, Run) else os.fspath(parent)):
        raise ConfigError("--fork_from is empty. Is a shell variable unset?")
    wanted = checked_step(checkpoint, "best", "latest")
    return forks.plan(files.checkpoint_directory(path), wanted, directory)


def stop_for(exit_code: int) -> BaseException:
    return KeyboardInterrupt() if exit_code == 128 + signal.SIGINT else Terminated(exit_code)
