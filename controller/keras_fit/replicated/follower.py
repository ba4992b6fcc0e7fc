"""Takes part in a call of `controller.fit` on a worker other than the chief."""

import contextlib
from collections.abc import Callable, Sequence

from controller.checkpoints import manifest, nests
from controller.checkpoints.manifest import Checkpoint
from controller.cluster.workers import Workers
from controller.engine.multi_worker import FollowingWorker
from controller.errors import ConfigError, DamagedCheckpoint, Diverged
from controller.keras_fit.call_records import CallRecord
from controller.keras_fit.experiment import FitExperiment
from controller.types import Json

# A checkpoint's folder and step, as the chief sends them.
Location = Sequence[Json] | None


class Follower:
    """Builds each trainer that the chief builds, and obeys it until the call ends.

    Args:
      make_experiment: Returns the call's Experiment, given its record and what it is to load.

    Attributes:
      experiment: The last that the chief has built a trainer from.
      ending: The checkpoint of the weights that the call returns, if it has one.
    """

    def __init__(
        self,
        workers: Workers,
        directory: str,
        make_experiment: Callable[[CallRecord, Checkpoint | None], FitExperiment],
    ) -> None:
        self.experiment: FitExperiment | None = None
        self.ending: Checkpoint | None = None
        self._workers = workers
        self._directory = directory
        self._make_experiment = make_experiment
        self._commands: dict[str, Callable[..., None]] = {}

    def follow(self) -> None:
        """Carries out the chief's commands, and returns once the call has ended."""
        with contextlib.ExitStack() as readers:
            while True:
                name, arguments = self._workers.exchange(None)[0]
                if name == "end":
                    self._end(*arguments)
                    return
                if name == "build_trainer":
                    readers.close()
                    readers.callback(self._build_trainer(*arguments).trainer.reader.close)
                    continue
                with contextlib.suppress(Diverged):  # The chief has raised it too, and decides.
                    self._commands[name](*arguments)

    def _build_trainer(self, record: dict[str, Json], location: Location) -> FitExperiment:
        experiment = self._make_experiment(CallRecord.from_json(record), _checkpoint_at(location))
        trainer = experiment.build_trainer(self._directory)
        self._commands = FollowingWorker(trainer, self._directory).commands()
        self._commands["assign"] = self._assign
        self.experiment = experiment
        return experiment

    def _assign(self, keys: Sequence[str]) -> None:
        assert self.experiment
        variables = self.experiment.trainer.state.variables
        for key in keys:
            (value,) = self._workers.exchange_tensors([])[0]
            variables[key].assign(value)

    def _end(self, rows: Json, ending: Location) -> None:
        self.ending = _checkpoint_at(ending)
        if rows is None:  # The call had no epochs.
            self.experiment = None
        elif self.experiment:
            self.experiment.callbacks.rows = nests.decode(rows)


def end_call(workers: Workers, experiment: FitExperiment | None, ending: Checkpoint | None) -> None:
    """Has the chief hand the call's weights and history to the others, and lets them return."""
    rows = None
    if experiment:
        experiment.share_variables()
        rows = nests.encode(experiment.callbacks.rows, "The history")
    workers.exchange(["end", [rows, ending and [ending.directory, ending.step]]])


def _checkpoint_at(location: Location) -> Checkpoint | None:
    if location is None:
        return None
    directory, step = location
    try:
        return manifest.read_checkpoint(str(directory), int(step))
    except DamagedCheckpoint as error:
        raise ConfigError(
            f"This worker cannot read the chief's checkpoint in {directory}. Give all workers one "
            "model_dir, on a disk that they share."
        ) from error
