"""Takes a run's steps again, with the settings and rates that each had, and checks them."""

import contextlib
import dataclasses
import logging
import math
import os
import tempfile
from collections.abc import Iterator

import tensorflow as tf

from controller.checkpoints import positions, store
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.cluster import devices
from controller.config import origins
from controller.display import progress as display
from controller.engine.training import op_threads
from controller.engine.training.trainer import TaskTrainer
from controller.errors import DamagedCheckpoint, RunError, Terminated
from controller.jobs.run_history import Loan, RunHistory
from controller.loop.launch import Launch
from controller.loop.progress import Progress
from controller.policy.spikes import SpikeFinder
from controller.records.acceptance import Acceptance
from controller.records.config import Config
from controller.records.logs.metrics import Row
from controller.records.timeline import Start
from controller.support import files

_log = logging.getLogger("epicycle")

_LOSS_TOLERANCE = 1e-3  # For a summary with no digest, which an earlier release wrote.


@contextlib.contextmanager
def replaying(history: RunHistory, not_after: int, end: int) -> Iterator["Replayer"]:
    """Yields a Replayer that stands at step `not_after` or before, and may go as far as `end`."""
    with (
        tempfile.TemporaryDirectory(prefix="epicycle-replay-") as scratch,
        contextlib.closing(Replayer(history, scratch, not_after, end)) as replayer,
    ):
        yield replayer


@dataclasses.dataclass(frozen=True)
class _Relaunch:
    """A trainer that was built again at `first_step`, and the launch that owns what it holds."""

    trainer: TaskTrainer
    launch: Launch
    loan: Loan
    first_step: int


class Replayer:
    """Trains as the run did, and checks each summary that it passes against the record.

    It begins at the nearest checkpoint at or before `not_after`, or else from the seed. It writes
    only to `scratch`, which holds the checkpoint that the next trainer starts from. Close it.

    Attributes:
      step: The step that it has reached.
      spikes: Has seen the loss of every step that it took.
      checked: The last summary that it has agreed with.
    """

    def __init__(self, history: RunHistory, scratch: str, not_after: int, end: int) -> None:
        self._history = history
        self._scratch = scratch
        self._end = end
        self._averages: dict[str, float] = {}
        self.checked: Row | None = None

        not_after = max(not_after, history.first_step)
        starts = _launches_to_follow(history, not_after, end)
        history.require_configs(starts)
        _prepare_devices(starts)
        checkpoint = _copy_starting_point(history, not_after, scratch)
        history.require_starting_point(checkpoint)
        self.step = checkpoint.step if checkpoint else 0
        last_rows = [row for step, row in history.rows.items() if step <= self.step][-1:]
        self.spikes = SpikeFinder([row.metrics.get("loss", math.nan) for row in last_rows])
        _log.info("Replaying from %s.", f"ckpt-{self.step}" if checkpoint else "the seed")
        _warn_if_inexact(starts)
        self._start = history.timeline.launch_going_on_from(self.step)  # The one that it follows.
        self._relaunch = self._launch_as(self._start)

    @property
    def trainer(self) -> TaskTrainer:
        """The trainer at this step. Ask for it again after using another Replayer's.

        Two replays may have borrowed the same model, which holds the state of the last to ask.
        """
        self._relaunch.loan.take()
        return self._relaunch.trainer

    def advance(self, end: int) -> None:
        """Trains up to step `end`, pausing at each summary, change of rates and restart."""
        timeline = self._history.timeline
        rows = self._history.rows
        restarts = [start.step for start in timeline.starts]
        events = {end, *rows, *timeline.rates, *restarts}
        for pause in sorted(step for step in events if self.step < step <= end):
            self.follow_launches()
            self._take_steps(pause - self.step)
            if pause in rows:
                self._check(rows[pause])

    def follow_launches(self) -> None:
        """Builds a new `trainer`, if the run took its next step in a launch that was different."""
        start = self._history.timeline.launch_going_on_from(self.step)
        if start is not self._start and not _goes_on_alike(self._start, start):
            earlier = CheckpointStore(self._scratch)
            earlier.delete(list(earlier.checkpoints))
            self.save(self._scratch)
            self.close()
            self._relaunch = self._launch_as(start)
        self._start = start

    def save(self, directory: str, *, is_proven: bool = True) -> Checkpoint:
        """Saves a checkpoint of this step in `directory`. It holds no state of hooks."""
        timeline = self._history.timeline
        progress = Progress(self.step, self._end, self._averages)
        if rates := timeline.rates_at(self.step):
            progress.rate_multiplier = rates.of_hooks
        goes_on = timeline.launch_going_on_from(self.step) is self._start
        if goes_on and self._history.saves_the_next_rates:
            self._set_rates()
        snapshot = self.trainer.snapshot()
        state = dataclasses.replace(
            progress.as_state(),
            trainer=snapshot.state,
            summary_pending=self.step != 0 and self.step not in self._history.rows,
            is_proven=is_proven,
        )
        if snapshot.private and directory == self._scratch:  # The run's restart had its position.
            positions.save(directory, self.step, snapshot.private)
        checkpoints = CheckpointStore(directory)
        return checkpoints.save(self.step, snapshot.write, state.as_json(), self._start.launch)

    def explain_difference(self) -> str:
        """Returns a sentence on why the replay may differ from the run."""
        now = self.trainer.conditions()
        conditions = self._start.conditions
        # Two numbers have one sum in either order, and three do not.
        if conditions.get("workers", 1) > 1 and conditions["replicas"] > 2:
            return (
                f"The run's workers added up the gradients of {conditions['replicas']} replicas in "
                "another order than one process does, so the last bits differ. Use a checkpoint "
                "that the run has kept. To keep them all, bind CheckpointHook.max_to_keep = None."
            )
        causes = [
            f"{name} was {then}, and is {now[name]}"
            for name, then in conditions.items()
            if now.get(name, then) != then
        ]
        if self._start.inexact:
            causes.append(self._start.inexact)
        if causes:
            return f"A likely cause: {'; '.join(causes)}."
        return self._history.usual_causes()

    def close(self) -> None:
        self._relaunch.launch.close()

    def _launch_as(self, start: Start) -> _Relaunch:
        """Builds a trainer at this step, with the settings that the launch `start` had."""
        self._history.require_configs([start])
        experiment = self._history.remake(start)
        launch = Launch()
        try:
            loan = launch.enter_context(contextlib.closing(self._history.borrow()))
            loan.take()
            launch.enter_context(origins.of(experiment).applied())
            # The run went on past whatever it was asked to accept, and the digests check the rest.
            trainer = experiment.build_trainer(self._scratch, Acceptance(is_given=True))
            launch.callback(trainer.reader.close)
            if trainer.built_from:
                trainer.restore(trainer.built_from)
            trainer.prepare()
            launch.stop.on_request(trainer.halt)
            launch.enter_context(launch.stop.watching())
            progress = Progress(self.step, self._end)
            launch.enter_context(display.showing(trainer, steps_per_epoch=0, progress=progress))
        except BaseException:
            launch.close()
            raise
        return _Relaunch(trainer, launch, loan, first_step=self.step)

    def _set_rates(self) -> None:
        """Gives the trainer the rates that the run set at this step, if it set any."""
        timeline = self._history.timeline
        rates = timeline.rates.get(self.step)
        if not rates and self.step == self._relaunch.first_step:
            rates = timeline.rates_at(self.step)  # A new trainer needs those that were in force.
        if rates:
            self.trainer.rate_multiplier.set(rates.multiplier)
            self.trainer.rate_multiplier.set_own_rates(rates.variables)

    def _take_steps(self, count: int) -> None:
        trainer = self.trainer
        keep_averages = self._history.keeps_averages(self.step)
        self._set_rates()
        try:
            self._averages = trainer.train(tf.constant(count), keep_averages=keep_averages)
        finally:
            self.spikes.see(self.step + len(trainer.losses), trainer.losses)
            self.step = int(trainer.step)
        stop = self._relaunch.launch.stop
        if stop.is_requested():
            raise Terminated(stop.exit_code)

    def _check(self, row: Row) -> None:
        """Raises a RunError unless the replay agrees with the summary of this step."""
        if row.digest:
            is_same = row.digest == self.trainer.digest()
            difference = "the weights are not those"
        else:
            then = row.metrics["loss"]
            now = self._averages["loss"]
            is_same = math.isclose(then, now, rel_tol=_LOSS_TOLERANCE)
            difference = f"the loss is {now:.6g}, and not the {then:.6g}"
        if not is_same:
            agreed = f" It agreed at step {self.checked.step:,}." if self.checked else ""
            raise RunError(
                f"The replay differs from the run at step {row.step:,}: {difference} on record."
                f"{agreed} Nothing was written.\n{self.explain_difference()}"
            )
        self.checked = row


def _launches_to_follow(history: RunHistory, not_after: int, end: int) -> list[Start]:
    """Returns the launches that took the steps from the nearest starting point up to `end`."""
    nearest = next((checkpoint.step for checkpoint in history.starting_points(not_after)), 0)
    first = history.timeline.launch_going_on_from(nearest)
    later = [start for start in history.timeline.starts if nearest < start.step < end]
    return [first, *later]


def _copy_starting_point(history: RunHistory, not_after: int, scratch: str) -> Checkpoint | None:
    """Copies the nearest whole checkpoint to `scratch`, where a live trainer cannot prune it."""
    for checkpoint in history.starting_points(not_after):
        try:
            return store.copy(checkpoint, scratch, checkpoint.read_state())
        except (FileNotFoundError, DamagedCheckpoint) as error:
            _log.warning("Passing over %s: %s", checkpoint.prefix, error)
            for name in files.list_names(scratch):
                files.remove(os.path.join(scratch, name))
    return None


def _warn_if_inexact(starts: list[Start]) -> None:
    for reason in dict.fromkeys(start.inexact for start in starts if start.inexact):
        _log.warning(
            "This run may not be replayable: %s. So the replay begins where a launch began, "
            "and only the digests can tell whether it is exact.",
            reason,
        )


def _prepare_devices(starts: list[Start]) -> None:
    """Sets up the virtual CPUs and threads for all the launches, before the first op fixes them."""
    if starts[0].config is None:  # Its model is at hand, and so is on its devices already.
        return
    configs = [Config.parse(start.config or "").values() for start in starts]
    cpu_counts = [config.get("Experiment.num_virtual_cpus") for config in configs]
    for start in starts:
        if start.conditions.get("device") == "CPU":
            cpu_counts.append(start.conditions["replicas"])
    devices.split_cpu(max(int(count or 1) for count in cpu_counts))
    if num_threads := starts[0].conditions.get("threads"):
        op_threads.set_if_possible(num_threads)


def _goes_on_alike(earlier: Start, later: Start) -> bool:
    """Returns whether the restart between two launches changed nothing."""
    earlier_config = Config.parse(earlier.config or "")
    has_same_settings = Config.parse(later.config or "").trains_like(earlier_config)
    is_exact = not (earlier.inexact or later.inexact)
    return is_exact and has_same_settings and earlier.conditions == later.conditions
