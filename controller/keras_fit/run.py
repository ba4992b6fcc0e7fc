"""A run, as one call of `controller.fit` returns it."""

import contextlib
from typing import TYPE_CHECKING, Any

from controller.api.run import Choice, Run
from controller.checkpoints import manifest, tensors
from controller.checkpoints.manifest import Checkpoint
from controller.config import origins
from controller.errors import ConfigError
from controller.records.journal import Journal
from controller.records.ranking.scores import Scores
from controller.types import Model

if TYPE_CHECKING:
    from controller.experiment import Experiment
    from controller.keras_fit.experiment import FitExperiment


class FitRun(Run):
    """A Run that by default uses the weights which the call returned.

    It leaves the caller's model as it is. "best" and "latest" choose among the checkpoints of this
    call's model, up to the call's end.
    """

    def __init__(
        self, model_dir: str, experiment: "FitExperiment", ending: Checkpoint | None
    ) -> None:
        super().__init__(model_dir, experiment)
        self._fit_experiment = experiment
        self._ending = ending
        last_step = ending.step if ending else int(experiment.trainer.step)
        self._steps = range(experiment.call_record.model_began_at + 1, last_step + 1)

    @property
    def best_step(self) -> int | None:
        record = Journal.read(self.model_dir)
        scores = Scores(self.model_dir, record, self._fit_experiment.objective, self._steps)
        return next(iter(scores.rank(manifest.committed_steps(self.model_dir))), None)

    @property
    def config(self) -> dict[str, Any]:
        """Returns each setting's value in this call, by its name in gin."""
        return origins.of(self._fit_experiment).config().values()

    def load_model(self, checkpoint: Choice = None, *, accept_changes: bool = False) -> Model:
        """Returns a copy of the caller's model, with the checkpoint's weights."""
        from controller.jobs.export import keras_file

        with self._borrowing_the_model():
            scored = self._load_standalone(checkpoint, accept_changes)
            try:
                model = keras_file.copy_of(scored)
            except ConfigError as error:
                raise ConfigError(
                    f"load_model returns a copy of your model. {error.message}"
                ) from error
        scored.acceptance.record(self.model_dir, "load_model")
        return model

    def _borrowing_the_model(self) -> contextlib.AbstractContextManager[None]:
        return self._fit_experiment.model_restored()

    def _choose(self, experiment: "Experiment", wanted: str | None) -> list[Checkpoint]:
        from controller.records.ranking import selection

        if self._ending and wanted is None:
            tensors.verify(self._ending)
            return [self._ending]
        if wanted == "latest" and self._ending:  # Later calls may have had its last one pruned.
            is_pruned = self._ending.step not in manifest.committed_steps(self.model_dir)
            if is_pruned:
                return self._choose(experiment, None)
        return selection.select_all(self.model_dir, wanted, experiment.objective, self._steps)
