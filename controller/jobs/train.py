"""Trains an Experiment for one launch.

Every worker builds a trainer. The chief, which is the only worker in most runs, then builds the
evaluators and the Controller, and runs it. The other workers take their orders from the chief.
"""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable

from controller.checkpoints import manifest, store
from controller.cluster.heartbeat import ending_together
from controller.compat import keras_compat
from controller.config import origins
from controller.display import progress, summary
from controller.engine import multi_worker
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError
from controller.experiment import Experiment
from controller.hooks import steering
from controller.hooks.hook_set import HookSet
from controller.jobs import provenance
from controller.loop.edits import Edits
from controller.loop.launch import Launch
from controller.loop.outer_loop import Result
from controller.records import status, stored_config
from controller.records.acceptance import Acceptance
from controller.records.checkpoint_state import CheckpointState
from controller.records.config import Config
from controller.records.fork import Fork, removed_if_refused
from controller.records.provenance import Provenance
from controller.records.ranking import selection
from controller.support import locks
from controller.support.messages import some

_log = logging.getLogger("epicycle")

# Compares a launch's provenance with that of its checkpoint, if it has one.
Comparer = Callable[[Provenance, manifest.Checkpoint | None, TaskTrainer], Edits]


def train(
    experiment: Experiment,
    directory: str,
    *,
    evaluate: bool,
    is_default_dir: bool,
    began: float,
    fork: Fork | None = None,
    accept_changes: bool = False,
) -> int:
    """Trains for one launch, and returns the exit code. With several workers it ends the process.

    Args:
      evaluate: False leaves evaluation to a separate evaluator.
      is_default_dir: Whether the user left `directory` unnamed.
      began: When the launch began, by `time.monotonic`.
      fork: Another run's checkpoint, to copy into `directory` and go on from.
      accept_changes: Whether to go on although the data or the result has changed.
    """
    heartbeat = experiment.replicas.heartbeat
    with ending_together(heartbeat):
        exit_code = run_launch(
            experiment,
            directory,
            evaluate=evaluate,
            is_default_dir=is_default_dir,
            began=began,
            fork=fork,
            accept_changes=accept_changes,
        )
    if heartbeat:
        heartbeat.end(exit_code)
    return exit_code


def run_launch(
    experiment: Experiment,
    directory: str,
    *,
    evaluate: bool,
    is_default_dir: bool,
    began: float,
    fork: Fork | None = None,
    accept_changes: bool = False,
    compare: Comparer = provenance.find_edits,
) -> int:
    """Works as `train` does, but leaves it to the caller to end any other workers.

    Args:
      compare: Finds the edits between this launch and its checkpoint.
    """
    workers = experiment.replicas.workers
    launch = Launch(
        max_run_secs=experiment.max_run_secs, stall_secs=experiment.stall_secs, began=began
    )
    with (
        origins.of(experiment).applied(),
        keras_compat.generator_setting_preserved(),
        contextlib.ExitStack() as cleanup,
    ):
        # The hooks are described now, before any of them has run and changed its own state.
        hook_steering = steering.describe(experiment.hooks)
        acceptance = Acceptance(accept_changes)
        if fork and workers.is_chief:
            cleanup.enter_context(removed_if_refused(directory))
            _make_fork(fork, directory, experiment.hooks, acceptance)
        if fork:
            workers.exchange(None)  # The other workers wait for its files.
        with launch:
            with launch.building():
                trainer = experiment.build_trainer(directory, acceptance)
            if not workers.is_chief:
                multi_worker.FollowingWorker(trainer, directory).obey()  # It ends the process.
            result = _train_as_chief(
                launch,
                experiment,
                trainer,
                directory,
                hook_steering=hook_steering,
                evaluate=evaluate,
                is_default_dir=is_default_dir,
                compare=compare,
            )
        _log.info("%s", summary.render(status.gather(directory), result.metrics))
    return result.exit_code


def _train_as_chief(
    launch: Launch,
    experiment: Experiment,
    trainer: TaskTrainer,
    directory: str,
    *,
    hook_steering: steering.Steering,
    evaluate: bool,
    is_default_dir: bool,
    compare: Comparer,
) -> Result:
    """Builds the evaluators and the Controller around the trainer, and runs it."""
    launch.callback(trainer.reader.close)
    with launch.building():
        # A trainer that does not evaluate still prunes by best_metric, so that is checked.
        is_scored = evaluate or experiment.objective
        evaluators = experiment.build_evaluators(trainer) if is_scored else {}
        controller = experiment.build_controller(trainer, evaluators, directory, evaluate=evaluate)

    origin = origins.of(experiment)
    config = origin.config()  # Only now are the defaults that were used known.
    if is_default_dir and manifest.committed_steps(directory):
        _refuse_another_experiment(config, directory)
    origin.warn_of_unused()
    if heartbeat := experiment.replicas.heartbeat:
        heartbeat.on_signal = launch.stop.stop_on

    def find_edits(checkpoint: manifest.Checkpoint | None) -> Edits:
        current = provenance.describe(experiment, trainer, evaluators, hook_steering, config)
        edits = compare(current, checkpoint, trainer)
        if checkpoint and checkpoint.step < experiment.train_steps and not trainer.begins_anew:
            _require_hooks_to_go_on(checkpoint, experiment.hooks, edits)
        return edits

    steps_per_epoch = float(experiment.epoch.if_known or 0)
    display = functools.partial(progress.showing_training, trainer, directory, steps_per_epoch)
    return controller.run_within(
        launch,
        experiment.train_steps,
        config=config,
        display=display,
        find_edits=find_edits,
    )


def _require_hooks_to_go_on(checkpoint: manifest.Checkpoint, hooks: HookSet, edits: Edits) -> None:
    """Refuses to resume without something that a hook or a callback had done by the checkpoint."""
    why_outdated = TrainerRecord.of(checkpoint).why_outdated
    if why_outdated and not edits.changes:  # The hook may not be due again.
        edits.acceptance.require(f"The run stopped at step {checkpoint.step:,}.", why_outdated)
    for callback, lost, lost_data in hooks.callbacks.lost_attributes() if hooks.callbacks else ():
        # One that only watches can do without a tool, such as a progress bar.
        steers = steering.digest_of_callback(callback)
        if needed := lost if steers else lost_data:
            use = "steers training by" if steers else "reads"
            edits.acceptance.require(
                f"{checkpoint.prefix} does not hold the {', '.join(needed)} of "
                f"{type(callback).__name__}, which {use} that.",
                "For later checkpoints to hold that, give it state_dict(self) and "
                "load_state_dict(self, state).",
            )


def _make_fork(fork: Fork, directory: str, hooks: HookSet, acceptance: Acceptance) -> None:
    """Copies the parent's checkpoint, its best ones so far and its records into `directory`."""
    checkpoint = selection.select(fork.parent, str(fork.step), None)
    TrainerRecord.required_of(checkpoint)  # Raises unless a Task's trainer saved it.
    if checkpoint.directory != fork.parent:
        _require_no_lost_hook_state(fork, hooks, acceptance)
    with locks.training_lock(directory):
        record = fork.write(directory, checkpoint)
        bests = [selection.select(fork.parent, str(step), None) for step in fork.best_steps()]
        for original in (*bests, checkpoint):
            state = CheckpointState.of(original)
            state = dataclasses.replace(state, run=record.copy_for_checkpoint())
            store.copy(original, directory, state.as_json())
    _log.info("Forked from %s.", checkpoint.prefix)


def _require_no_lost_hook_state(fork: Fork, hooks: HookSet, acceptance: Acceptance) -> None:
    """Refuses to fork from a replay, which holds no state of hooks, if one that steers has any."""
    saved, _ = manifest.list_checkpoints(fork.parent)
    with_state = CheckpointState.of(saved[-1]).hooks if saved else {}
    lost = [name for name in hooks.by_name if name in with_state]
    steers = steering.describe(hooks).digests
    needed = [name for name in lost if name in steers]
    if any(hooks.by_name[name] is hooks.callbacks for name in lost):
        needed += [name for name in steers if name not in hooks.by_name]
    if needed:
        acceptance.require(
            f"A replay holds no state of hooks, so {some(needed, 'hook')} would start afresh, and "
            "steer the fork otherwise than its parent.",
            "Fork from a checkpoint that the run saved.",
        )
    elif lost:
        _log.warning("A replay holds no state of hooks, so %s start afresh.", some(lost, "hook"))


def _refuse_another_experiment(config: Config, directory: str) -> None:
    """Keeps two experiments from merging in a directory that the user did not name."""
    earlier = stored_config.read(directory)
    changes = config.changes_from(earlier) if earlier else []
    conflicts = [change for change in changes if not config.keeps_the_experiment(change.setting)]
    if conflicts:
        raise ConfigError(
            f"{directory} holds a run with other settings:"
            + "".join(f"\n  {change}" for change in conflicts)
            + "\nPass --model_dir=<a new directory> to start another run, or "
            f"--model_dir={os.path.relpath(directory)} to go on with this one."
        )
