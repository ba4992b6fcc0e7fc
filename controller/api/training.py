"""Loads an experiment from gin files, and trains one."""

import os
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from controller.api.arguments import Choice, Path, checked_step, require_experiment
from controller.api.run import Run
from controller.config.config_source import ConfigSource
from controller.display.console import printing_messages
from controller.errors import ConfigError, Terminated
from controller.records import fork as forks
from controller.records import sweep_folder
from controller.support import checks, files, generators, locks

if TYPE_CHECKING:
    from controller.experiment import Experiment

_SIGNAL_EXIT_BASE = 128  # A launch that signal n has stopped exits with 128 + n.


def load_experiment(
    gin_files: Path | Sequence[Path] = (), bindings: str | Sequence[str] = ()
) -> "Experiment":
    """Returns the Experiment that gin files and bindings describe.

    The arguments are those of `--gin_file` and `--gin_bindings`. Each experiment keeps its own
    bindings.
    """
    with printing_messages():
        source = ConfigSource(
            gin_files=[os.fspath(path) for path in checks.as_list(gin_files)],
            bindings=checks.as_list(bindings),
        )
        return source.load(for_training=True)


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
      SystemExit: After SIGTERM, SIGUSR1 or SIGHUP, once the run is saved.
    """
    directory = files.checkpoint_directory(model_dir)
    began = time.monotonic()
    is_default_dir = False
    locks.refuse_second_trainer(directory)
    sweep_folder.refuse_training(directory)
    with printing_messages(), generators.preserved():
        fork = plan_fork(fork_from, checkpoint, directory)
        if isinstance(experiment, ConfigSource):  # The command line passes one of these.
            began = experiment.began
            is_default_dir = experiment.stored_in is None
            experiment = _load_for_training(experiment, fork)
        from controller.jobs import train as train_job

        experiment = require_experiment(experiment)
        exit_code = train_job.train(
            experiment,
            directory,
            evaluate=evaluate,
            is_default_dir=is_default_dir,
            began=began,
            fork=fork,
            accept_changes=checks.boolean("accept_changes", accept_changes),
        )
    if exit_code > _SIGNAL_EXIT_BASE:
        raise stop_for(exit_code)
    run = Run(directory, experiment)
    run.is_out_of_time = bool(exit_code)
    return run


def _load_for_training(source: ConfigSource, fork: forks.Fork | None) -> "Experiment":
    if fork:  # With no gin files of its own, a fork has its parent's config.
        source.stored_in = fork.parent
        source.stored_text = fork.config
    return source.load(for_training=True)


def plan_fork(parent: "Run | Path | None", checkpoint: Choice, directory: str) -> forks.Fork | None:
    """Returns the fork to make before training, if any. It writes nothing."""
    if parent is None:
        if checkpoint is not None:
            raise ConfigError("Training takes a checkpoint only with --fork_from.")
        return None
    if not isinstance(parent, Run | str | os.PathLike):
        raise ConfigError(
            "fork_from must be a run directory or a Run, such as history.run, and not "
            f"{type(parent).__name__}."
        )
    path = parent.model_dir if isinstance(parent, Run) else os.fspath(parent)
    if not path:
        raise ConfigError("--fork_from is empty. Is a shell variable unset?")
    wanted = checked_step(checkpoint, "best", "latest")
    return forks.plan(files.checkpoint_directory(path), wanted, directory)


def stop_for(exit_code: int) -> BaseException:
    """Returns the exception that tells the caller which signal stopped the launch."""
    if exit_code == _SIGNAL_EXIT_BASE + signal.SIGINT:
        return KeyboardInterrupt()
    return Terminated(exit_code)
