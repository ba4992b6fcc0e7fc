"""Takes a run's steps again, with the settings and rates that each had, and checks them."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator

import tensorflow as tf

from controller.checkpoints import manifest, store
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.cluster import devices
from controller.config import origins
from controller.display import progress as display
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.training import op_threads
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError, DamagedCheckpoint, RunError, Terminated
from controller.experiment import Experiment
from controller.loop.launch import Launch
from controller.loop.progress import Progress
from controller.policy.spikes import SpikeFinder
from controller.records import replays
from controller.records.config import Config
from controller.records.journal import Journal
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT, Row
from controller.records.timeline import Rates, Start, Timeline
from controller.support import files

_log = logging.getLogger("epicycle")

_LOSS_TOLERANCE = 1e-3  # For a summary with no digest, which an earlier release wrote.


class RunHistory:
    """What a run has on record. `remake` gives the Experiment that a launch had."""

    def __init__(self, directory: str, remake: Callable[[Start], Experiment]) -> None:
        self.directory, self.remake, self.record = directory, remake, Journal.read(directory)
        self.timeline = Timeline.read(directory, self.record)
        self.rows = {row.step: row for row in curves.read(directory, TRAIN_SPLIT, self.record)}
        checkpoints, _ = manifest.list_checkpoints(directory)
        if checkpoints:
            TrainerRecord.required_of(checkpoints[-1])
        if not self.timeline.starts:
            raise ConfigError(f"No Task has trained in {directory}. Check --model_dir.")
        if all(each.config is None for each in self.timeline.starts):
            raise ConfigError(
                "This run cannot be replayed, since no config of it says how to make its model. "
                "That is so when a script makes the model, as for controller.fit. A run of a "
                "Task or a controller.KerasTask can be replayed."
            )
        reached = [each.last_step for each in self.record.launches[-1:]]
        self.last_step = max([0, *reached, *self.rows, *(each.step for each in checkpoints)])

    def require_reached(self, step: int) -> None:
        if step > self.last_step:
            raise ConfigError(f"{self.directory} has only reached step {self.last_step:,}.")

    def proof_of(self, step: int) -> int | None:
        """The first step from `step` on that has a digest."""
        return next((at for at, row in self.rows.items() if at >= step and row.digest), None)

    def origins(self, not_after: int) -> Iterator[Checkpoint]:
        """The checkpoints that a replay can begin from, the nearest first."""
        rebuilt = filter(replays.is_proven, replays.standing(self.directory, self.record).values())
        saved, _ = manifest.list_checkpoints(self.directory)
        for each in sorted([*saved, *rebuilt], key=lambda each: -each.step):
            start = self.timeline.launch_going_on_from(each.step)
            if each.step <= not_after and (not start.inexact or start.step == each.step):
                yield each


@contextlib.contextmanager
def replaying(past: RunHistory, not_after: int, end: int) -> Iterator["Replayer"]:
    """Yields one that stands at `not_after` or before, and may go as far as `end`."""
    with (
        tempfile.TemporaryDirectory(prefix="epicycle-replay-") as scratch,
        contextlib.closing(Replayer(past, scratch, not_after, end)) as replayer,
    ):
        replayer.begin()
        yield replayer


class Replayer:
    """It writes only to `scratch`, which holds the checkpoint that the next trainer starts from.

    Attributes:
      spikes: Has seen every step's loss.
      checked: The last summary that it has agreed with.
    """

    trainer: TaskTrainer
    spikes: SpikeFinder
    checked: Row | None = None
    _start: Start

    def __init__(self, past: RunHistory, scratch: str, not_after: int, end: int) -> None:
        self._past, self._scratch, self._not_after, self._end = past, scratch, not_after, end
        self._launch = Launch()
        self._averages: dict[str, float] = {}
        self.step = 0

    def begin(self) -> None:
        timeline = self._past.timeline
        nearest = next((each.step for each in self._past.origins(self._not_after)), 0)
        starts = [timeline.launch_going_on_from(nearest)]
        starts += [each for each in timeline.starts if nearest < each.step < self._end]
        _prepare_devices(starts)
        origin = self._copy_origin()
        self.step = origin.step if origin else 0
        earlier = [row for at, row in self._past.rows.items() if at <= self.step][-1:]
        self.spikes = SpikeFinder([row.metrics.get("loss", math.nan) for row in earlier])
        _log.info("Replaying from %s.", f"ckpt-{self.step}" if origin else "the seed")
        for reason in dict.fromkeys(each.inexact for each in starts if each.inexact):
            _log.warning(
                "This run may not be replayable: %s. So the replay begins where a launch began, "
                "and only the digests can tell whether it is exact.",
                reason,
            )
        self._build()

    def advance(self, end: int) -> None:
        timeline, rows = self._past.timeline, self._past.rows
        starts = (each.step for each in timeline.starts)
        stops = sorted(at for at in {end, *rows, *timeline.rates, *starts} if self.step < at <= end)
        for stop in stops:
            self.follow_launches()
            self._take_steps(stop - self.step)
            if stop in rows:
                self._check(rows[stop])

    def follow_launches(self) -> None:
        """Makes `trainer` the one that takes the next step."""
        start = self._past.timeline.launch_going_on_from(self.step)
        if start is not self._start and not _goes_on_alike(self._start, start):
            earlier = CheckpointStore(self._scratch)
            earlier.delete(list(earlier.checkpoints))
            self.save(self._scratch)
            self._build()
        self._start = start

    def save(self, directory: str, *, is_proven: bool = True) -> Checkpoint:
        past, progress = self._past, Progress(self.step, self._end, self._averages)
        if rates := past.timeline.rates_at(self.step):
            progress.rate_multiplier = rates.of_hooks
        if past.timeline.launch_going_on_from(self.step) is self._start:
            self._set_rates()
        snapshot = self.trainer.snapshot()
        state = dataclasses.replace(
            progress.as_state(),
            trainer=snapshot.state,
            summary_pending=self.step not in (0, *past.rows),
            is_proven=is_proven,
        )
        scratch = CheckpointStore(directory)
        return scratch.save(self.step, snapshot.write, state.as_json(), self._start.launch)

    def close(self) -> None:
        self._launch.close()

    def _copy_origin(self) -> Checkpoint | None:
        """A copy, since a live trainer prunes."""
        for each in self._past.origins(self._not_after):
            try:
                return store.copy(each, self._scratch, each.read_state())
            except (FileNotFoundError, DamagedCheckpoint) as error:
                _log.warning("Passing over %s: %s", each.prefix, error)
                for name in files.list_names(self._scratch):
                    files.remove(os.path.join(self._scratch, name))
        return None

    def _build(self) -> None:
        self.close()
        self._start = _require_config(self._past.timeline.launch_going_on_from(self.step))
        experiment = self._past.remake(self._start)
        launch = self._launch = Launch()
        launch.enter_context(origins.of(experiment).applied())
        trainer = self.trainer = experiment.build_trainer(self._scratch)
        launch.callback(trainer.reader.close)
        if trainer.built_from:
            trainer.restore(trainer.built_from)
        trainer.prepare()
        self._progress = Progress(self.step, self._end)
        launch.stop.on_request(trainer.halt)
        launch.enter_context(launch.stop.watching())
        launch.enter_context(display.showing(trainer, 0, self._progress))

    def _set_rates(self) -> None:
        rates = self._past.timeline.rates.get(self.step) or self._rates_to_begin_with()
        if rates:
            self.trainer.rate_multiplier.set(rates.multiplier)
            self.trainer.rate_multiplier.set_own_rates(rates.variables)

    def _rates_to_begin_with(self) -> Rates | None:
        return self._past.timeline.rates_at(self.step) if self.step == self._progress.step else None

    def _take_steps(self, count: int) -> None:
        trainer, keeps = self.trainer, self.step not in self._past.rows
        self._set_rates()
        try:
            self._averages = trainer.train(tf.constant(count), keep_averages=keeps)
        finally:
            self.spikes.see(self.step + len(trainer.losses), trainer.losses)
            self.step = int(trainer.step)
        if self._launch.stop.is_requested():
            raise Terminated(self._launch.stop.exit_code)

    def _check(self, row: Row) -> None:
        if row.digest:
            is_same, what = row.digest == self.trainer.digest(), "the weights are not those"
        else:
            then, now = row.metrics["loss"], self._averages["loss"]
            is_same = math.isclose(then, now, rel_tol=_LOSS_TOLERANCE)
            what = f"the loss is {now:.6g}, and not the {then:.6g}"
        if not is_same:
            agreed = f" It agreed at step {self.checked.step:,}." if self.checked else ""
            raise RunError(
                f"The replay differs from the run at step {row.step:,}: {what} on record.{agreed} "
                f"Nothing was written.\n{self.explain_difference()}"
            )
        self.checked = row

    def explain_difference(self) -> str:
        now, start = self.trainer.conditions(), self._start
        causes = [
            f"{name} was {then}, and is {now[name]}"
            for name, then in start.conditions.items()
            if now.get(name, then) != then
        ]
        if causes := [*causes, *filter(None, [start.inexact])]:
            return f"A likely cause: {'; '.join(causes)}."
        return "The code, the data or the processor has changed, or a hook changed the weights."


def _require_config(start: Start) -> Start:
    if start.config is None:
        raise ConfigError(
            f"The run does not say which config it had from step {start.step:,} on, so those steps "
            "cannot be replayed."
        )
    return start


def _prepare_devices(starts: list[Start]) -> None:
    """They are fixed at TensorFlow's first op."""
    configs = [Config.parse(_require_config(each).config or "").values() for each in starts]
    asked = (each.get("Experiment.num_virtual_cpus") for each in configs)
    used = (s.conditions["replicas"] for s in starts if s.conditions.get("device") == "CPU")
    devices.split_cpu(max(int(each or 1) for each in itertools.chain(asked, used)))
    if count := starts[0].conditions.get("threads"):
        op_threads.set_if_possible(count)


def _goes_on_alike(earlier: Start, later: Start) -> bool:
    """Then the restart between them changed nothing."""
    settings = [Config.parse(each.config or "").for_weights() for each in (earlier, later)]
    is_exact = not (earlier.inexact or later.inexact)
    return is_exact and settings[0] == settings[1] and earlier.conditions == later.conditions
