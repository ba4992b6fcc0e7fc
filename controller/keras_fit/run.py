"""A run, as one call of `controller.fit` returns it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from controller.api.arguments import Path
from controller.api.run import Choice, Run
from controller.checkpoints import manifest, tensors
from controller.checkpoints.manifest import Checkpoint
from controller.config import origins
from controller.display.console import printing_messages
from controller.errors import ConfigError
from controller.records.journal import Journal
from controller.records.ranking.scores import Scores
from controller.support import generators
from controller.types import Model, Nest

if TYPE_CHECKING:
    from controller.experiment import Experiment
    from controller.jobs.run_history import RunHistory
    from controller.keras_fit.experiment import FitExperiment
    from controller.keras_fit.keras_task import KerasTask
    from controller.keras_fit.overrides.given_data import GivenSplits

# No script has this seed, so a replay's eager ops share no kernel's state with the script's.
_REPLAY_SEED = 2**32 - 2


class FitRun(Run):
    """A Run that by default uses the weights which the call returned.

    It leaves the caller's model as it is. "best" and "latest" choose among the checkpoints of this
    call's model, up to the call's end. It replays the steps of this call alone.
    """

    def __init__(
        self, model_dir: str, experiment: "FitExperiment", ending: Checkpoint | None
    ) -> None:
        super().__init__(model_dir, experiment)
        self._fit_experiment = experiment
        self._ending = ending
        last_step = ending.step if ending else int(experiment.trainer.step)
        self._steps = range(experiment.call_record.model_began_at + 1, last_step + 1)
        self._last_step = last_step
        self._weights_changed_by = ""
        # A call with no ending keeps its steps only until the next launch takes them again.
        record = Journal() if ending else Journal.read(model_dir)
        self._diverged_in = record.launches[-1].number if record.has_diverged else None

    def note_raw_data(self, raw: "GivenSplits | None") -> None:
        """Keeps the data from which the model's own `fit` made this call's."""
        cast("KerasTask", self._fit_experiment.task).raw = raw

    def note_weights_changed_by(self, method: str) -> None:
        """Notes that a method went on to change the weights, so that no checkpoint has them."""
        self._weights_changed_by = method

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

    def predict(
        self,
        split: str | Nest,
        checkpoint: Choice = None,
        output: Path | None = None,
        *,
        accept_changes: bool = False,
    ) -> Any:
        """Writes a split's rows to a file and returns its path, or predicts for data.

        Args:
          split: A split's name, or whatever the model's `predict` takes, such as raw text. For
            data it returns what that method returns, and writes nothing.
        """
        if isinstance(split, str):
            return super().predict(split, checkpoint, output, accept_changes=accept_changes)
        if output is not None:
            raise ConfigError("output is for a split. For data, predict returns the outputs.")
        from controller.keras_fit.overrides import own_predict

        with self._borrowing_the_model(), self._loaded(checkpoint, accept_changes) as scored:
            outputs = own_predict.predict(scored.model, split)
        scored.acceptance.record(self.model_dir, "predict")
        return outputs

    def step_to_fork(self, checkpoint: Choice) -> Choice:
        """Returns the step that "best", "latest" or None means for this call, or else the same."""
        if checkpoint not in (None, "best", "latest"):
            return checkpoint
        best_step = self.best_step
        if checkpoint == "best" and best_step is None:
            raise ConfigError("This call has no best checkpoint. Name a step, or 'latest'.")
        if checkpoint != "latest" and best_step is not None:
            return best_step
        saved = [step for step in self.checkpoints if step in (self._steps or ())]
        return max(saved, default=self._last_step)

    @contextlib.contextmanager
    def _run_history(self) -> Iterator["RunHistory"]:
        from controller.compat import keras_compat, tf_private
        from controller.keras_fit.replaying.call_history import CallHistory

        self._require_run()
        with (
            printing_messages(),
            generators.preserved(),
            tf_private.eager_draws_seeded(_REPLAY_SEED),
            keras_compat.generator_setting_preserved(),
        ):
            yield CallHistory(
                self.model_dir, self._fit_experiment, self._last_step, self._diverged_in
            )

    @contextlib.contextmanager
    def _borrowing_the_model(self) -> Iterator[None]:
        from controller.engine.eager import counters

        trainer = self._fit_experiment.trainer
        model = trainer.model
        # A trace holds the vocabularies and statistics of its time, and not the checkpoint's.
        traces = {
            name: getattr(model, name, None) for name in ("predict_function", "test_function")
        }
        vars(model).update(dict.fromkeys(traces))
        try:
            with self._fit_experiment.model_restored(), contextlib.ExitStack() as cleanup:
                if trainer.is_eager:
                    cleanup.enter_context(counters.loads_undone(trainer.state.parts))
                yield
        finally:
            vars(model).update(traces)

    def _choose(self, experiment: "Experiment", wanted: str | None) -> list[Checkpoint]:
        from controller.records.ranking import selection

        if self._weights_changed_by and wanted is None:
            raise ConfigError(
                f"{self._weights_changed_by} changed the weights after its super().fit, so no "
                "checkpoint has those that it returned. Use the model itself, make the change in "
                "a callback's on_train_end, or name a checkpoint, such as 'latest'."
            )
        if self._ending and wanted is None:
            tensors.verify(self._ending)
            return [self._ending]
        if wanted == "latest" and self._ending:  # Later calls may have had its last one pruned.
            is_pruned = self._ending.step not in manifest.committed_steps(self.model_dir)
            if is_pruned:
                return self._choose(experiment, None)
        return selection.select_all(self.model_dir, wanted, experiment.objective, self._steps)
