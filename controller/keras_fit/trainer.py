"""Builds, loads and trains a model that a script has made, and goes on using after `fit`."""

import dataclasses
import logging
from collections.abc import Sequence

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.compat import keras_compat, keras_fit_private, keras_private
from controller.compat.variables import tf_variable
from controller.engine.model.builder import Builder
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.loader import ModelLoader, ScoredModel
from controller.engine.model.origin import ModelOrigin
from controller.engine.step import ema
from controller.engine.training.trainer import TaskTrainer, TrainerSettings
from controller.hooks.keras_callbacks.callback_states import is_a
from controller.keras_fit import call_records
from controller.keras_fit.call_records import CallRecord
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import InitialWeights
from controller.runners.base import Snapshot, Tensors
from controller.types import Callback

_log = logging.getLogger("epicycle")


def build_in_place(builder: Builder) -> BuiltModel:
    """Readies the script's model for training, with random generators that can be saved."""
    built = BuiltModel(builder)
    with built.building():
        if not built.parts().blank_layers():
            built.make_all_variables()
        with builder.replicas.scope():
            for number, layer in enumerate(built.parts().layers.values(), 1):
                keras_private.give_saveable_generator(layer, (number << 32) + builder.seed)
    return built


class InPlaceLoader(ModelLoader):
    """Refuses another model's checkpoint, and then leaves the script's model as it was.

    Args:
      trains_on: Whether the checkpoint's own call goes on from it, with steps left to take.
    """

    _REMEDY = "It is another model's. Use the model that was trained there, or another model_dir."
    _REMEDY_FOR_OUTPUTS = (
        "An edited model goes on only within its own call, with the same training examples and "
        "with epochs left. Undo the change, or use another model_dir."
    )

    def __init__(self, built: BuiltModel, *, trains_on: bool) -> None:
        super().__init__(built)
        self._trains_on = trains_on

    def load(self, checkpoint: Checkpoint) -> ModelOrigin:
        with keras_compat.variables_restored(self.built.parts().variables.values()) as undoing:
            origin = super().load(checkpoint)
            if not (self._trains_on and self._has_same_training_examples(checkpoint)):
                self.require_same_model(origin)
            undoing.pop_all()  # It is this model's, so the loaded weights stay.
        return origin

    def _has_same_training_examples(self, checkpoint: Checkpoint) -> bool:
        """Tells an edited model from another fold's. A checkpoint that is too old cannot."""
        recorded = call_records.provenance_of(checkpoint).data.get(TRAIN_SPLIT)
        found = self.built.builder.data.fingerprint(TRAIN_SPLIT)
        return recorded is not None and found.has_same_examples(recorded)


class ReturnedWeightsLoader(ModelLoader):
    """Loads the ending of a call as it is, since any moving average has been put in already."""

    def load_as_scored(self, checkpoints: Sequence[Checkpoint]) -> ScoredModel:
        scored = super().load_as_scored(checkpoints)
        if not call_records.is_ending(checkpoints[-1]):
            return scored
        title = f"the weights that fit returned at step {checkpoints[-1].step:,}"
        return dataclasses.replace(scored, name=f"fit-{scored.name}", title=title)

    def _put_in_scored_weights(self, checkpoints: Sequence[Checkpoint], last: TensorReader) -> None:
        if not call_records.is_ending(checkpoints[-1]):
            super()._put_in_scored_weights(checkpoints, last)


class FitTrainer(TaskTrainer):
    """A trainer whose checkpoints also say which call of `fit` they belong to."""

    _TO_FREEZE = "Set it before you compile, and make a call of fit for each phase."

    can_be_replayed = False  # No config can make its model. `history.run` has that at hand.
    how_to_blame = "model.history.run.blame()"
    has_trained = False

    def __init__(
        self,
        *,
        call_record: CallRecord,
        loader: ModelLoader,
        origin: ModelOrigin,
        settings: TrainerSettings,
        initial_weights: InitialWeights | None,
        callbacks: Sequence[Callback],
    ) -> None:
        super().__init__(
            loader=loader, origin=origin, settings=settings, initial_weights=initial_weights
        )
        self.call_record = call_record
        self.begins_anew = origin.checkpoint is None
        self._swappers = [each for each in callbacks if is_a(each, "SwapEMAWeights")]
        self._train_function = self.model.train_function
        self._has_warned_of_freezing = False

    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        """Trains as any trainer does, and tells the call's epochs if the data has ended."""
        averages = super().train(num_steps, keep_averages=keep_averages)
        self.has_trained = True
        self._note_end_of_data()
        return averages

    def _note_end_of_data(self) -> None:
        epochs = self.call_record.epochs
        step = int(self.step)
        if epochs.batches is None and self.reader.pauses_after(step):
            epochs.batches = step - epochs.first_step

    def why_outdated(self) -> str | None:
        """Lets `trainable` change where Keras ignores that too: once it has traced its step."""
        has_taken_a_step = int(self.step) > self.call_record.epochs.first_step
        is_traced_in_keras = has_taken_a_step and self.model.train_function is self._train_function
        if self.is_eager or not is_traced_in_keras or self.constants.describe_adapting():
            return super().why_outdated()
        if not self._has_warned_of_freezing and (change := self.constants.describe_freezing()):
            self._has_warned_of_freezing = True
            _log.warning("%s, which has no effect, as in Keras. %s", change, self._TO_FREEZE)
        return None

    def take_weights(self, checkpoint: Checkpoint) -> None:
        """Loads a checkpoint whose adapted layers are as this trainer's were traced."""
        self.origin = self.loader.load(checkpoint)
        self.built_from = checkpoint

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restores a checkpoint. A new call takes only its step, and keeps the script's model."""
        if self.begins_anew:
            self.step.assign(checkpoint.step)
        else:
            super().restore(checkpoint)
            self._note_end_of_data()

    def snapshot_of_beginning(self) -> Snapshot | None:
        """Returns the state before a new call's first step, unless no replay could start there."""
        if not self.begins_anew or self.workers.count > 1 or self._state_check.first_non_finite():
            return None
        return self.snapshot()

    def snapshot(self, extra: Tensors | None = None) -> Snapshot:
        snapshot = super().snapshot({**self._averages_to_score(), **(extra or {})})
        state = snapshot.state | {"fit": self.call_record.as_json()}
        return dataclasses.replace(snapshot, state=state)

    def _averages_to_score(self) -> dict[str, tf.Tensor]:
        """Returns the weights that a SwapEMAWeights would score, keyed as an export wants them."""
        swappers = self._swappers
        if not swappers or any(map(keras_fit_private.has_swapped_in_averages, swappers)):
            return {}
        keys = {id(tf_variable(weight)): key for key, weight in self.state.weights.items()}
        averages = {}
        for optimizer in keras_compat.parts_of(self.model.optimizer):
            for weight, average in keras_fit_private.moving_averages(optimizer):
                key = ema.PREFIX + keys[id(tf_variable(weight))]
                averages[key] = tf_variable(average).read_value()
        return averages
