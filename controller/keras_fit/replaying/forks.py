"""Starts a call of `controller.fit` from a step of another run.

It copies that step into the new run directory, as an unfinished call. The call that follows then
resumes it, under whatever it has changed.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from controller.api.arguments import Choice, Path
from controller.api.run import Run
from controller.api.training import plan_fork
from controller.checkpoints import manifest, nests, store
from controller.checkpoints.manifest import Checkpoint
from controller.cluster.workers import Workers
from controller.compat import keras_compat
from controller.engine.model.trainer_record import TrainerRecord
from controller.errors import ConfigError
from controller.hooks import dispatch, steering
from controller.hooks.hook_set import HookSet
from controller.hooks.keras_callbacks.callback_states import is_a
from controller.keras_fit import call_records
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.call_records import CallRecord, PlaceInScript
from controller.keras_fit.callbacks.history import FitCallbacks
from controller.keras_fit.replaying import beginnings
from controller.keras_fit.run import FitRun
from controller.records.acceptance import Acceptance
from controller.records.checkpoint_state import CheckpointState
from controller.records.fork import Fork, removed_if_refused
from controller.records.journal import Journal
from controller.records.ranking import selection
from controller.support import locks
from controller.support.messages import some

_log = logging.getLogger("epicycle")


@contextlib.contextmanager
def forking(
    parent: Run | Path | None,
    wanted: Choice,
    *,
    given: FitArguments,
    directory: str,
    accept_changes: bool,
) -> Iterator[None]:
    """Makes any fork that is asked for, and removes it again if the block's call is refused."""
    if isinstance(parent, FitRun):
        wanted = parent.step_to_fork(wanted)
    fork = plan_fork(parent, wanted, directory)
    if fork is None:
        yield
        return
    if Workers.of(given.model.distribute_strategy).count > 1:
        raise ConfigError(
            "fit cannot make a fork on several workers. Load the checkpoint's weights into the "
            "model, and train that in a new model_dir."
        )
    with removed_if_refused(directory):
        _make(fork, given, directory, Acceptance(accept_changes))
        yield


def _make(fork: Fork, given: FitArguments, directory: str, acceptance: Acceptance) -> None:
    """Copies the parent's checkpoint, its best ones so far and its records into `directory`."""
    checkpoint = selection.select(fork.parent, str(fork.step), None)
    if TrainerRecord.of(checkpoint).can_be_replayed:
        raise ConfigError(f"fit did not make {fork.parent}, so fork it with controller.train.")
    state = CheckpointState.of(checkpoint)
    if checkpoint.directory != fork.parent:
        _require_no_lost_state(given, acceptance)
        state = _completed_replay(checkpoint, fork.parent)
    best_steps = fork.best_steps(after=CallRecord.of(checkpoint).model_began_at)
    with locks.training_lock(directory):
        journal = fork.write(directory, checkpoint)
        for step in best_steps:
            best = selection.select(fork.parent, str(step), None)
            store.copy(best, directory, _in_the_fork(CheckpointState.of(best), journal).as_json())
        state = _in_the_fork(state, journal)
        beginnings.copy(checkpoint, directory, state)
        store.copy(checkpoint, directory, state.as_json())  # This commits the fork.
    _log.info("Forked from %s.", checkpoint.prefix)


def _in_the_fork(state: CheckpointState, journal: Journal) -> CheckpointState:
    """Returns a checkpoint's state with the fork's journal, and its call as the fork's first."""
    record = CallRecord.from_json(state.trainer["fit"])
    record = dataclasses.replace(record, turn=PlaceInScript(position=0))
    trainer = state.trainer | {"fit": record.as_json()}
    return dataclasses.replace(state, trainer=trainer, run=journal.copy_for_checkpoint())


def _completed_replay(replay: Checkpoint, parent: str) -> CheckpointState:
    """Returns a replay's state, with the History so far and with what its call was made of."""
    record = CallRecord.of(replay)
    saved, _ = manifest.list_checkpoints(parent)
    endings = call_records.store_of_endings(parent).checkpoints.values()
    of_the_call = [
        each for each in (*saved, *endings) if CallRecord.of(each).began_at == record.began_at
    ]
    rows = []
    provenance = None
    if of_the_call:
        last = CheckpointState.of(of_the_call[-1])
        rows = dispatch.decoded(last.hooks[FitCallbacks.__name__], of_the_call[-1])["rows"]
        provenance = last.provenance
    has_begun = replay.step > record.epochs.first_step
    open_epoch = record.epochs.after(replay.step - 1) if has_begun else None
    of_callbacks: dict[str, object] = {
        "callbacks": {},
        "open_epoch": open_epoch,
        "rows": [(epoch, logs) for epoch, logs in rows if epoch < (open_epoch or 0)],
    }
    hooks = {FitCallbacks.__name__: nests.encode(of_callbacks, "The History")}
    return dataclasses.replace(CheckpointState.of(replay), hooks=hooks, provenance=provenance)


def _require_no_lost_state(given: FitArguments, acceptance: Acceptance) -> None:
    """Refuses to fork from a replay if a callback or a hook steers by what it has seen so far."""

    def goes_by_the_epoch_alone(callback: object) -> bool:
        return is_a(callback, "LearningRateScheduler") and keras_compat.is_stock(callback)

    needed = [
        type(callback).__name__
        for callback in given.callbacks
        if steering.digest_of_callback(callback) and not goes_by_the_epoch_alone(callback)
    ]
    hooks = HookSet(given.hooks, None)
    needed += [
        name for name in steering.describe(hooks).digests if hooks.by_name[name].state_dict()
    ]
    if needed:
        acceptance.require(
            f"A replay holds no state of callbacks, so {some(needed, 'callback')} would start "
            "afresh, and steer the fork otherwise than its parent.",
            "Fork from a checkpoint that the run saved, or leave that out.",
        )
