"""The engine around a model that a script has made, and goes on using after `controller.fit`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.warm_start import WarmStart
from controller.compat import keras_compat, keras_private
from controller.engine.model import initial_weights
from controller.engine.model.builder import Builder
from controller.engine.model.loader import ModelLoader
from controller.engine.training.trainer import TaskTrainer
from controller.keras_fit import fits
from controller.keras_fit.fits import Fit
from controller.runners.base import Snapshot, Tensors


@dataclasses.dataclass(frozen=True)
class InPlaceBuilder(Builder):
    def _seed_afresh(self) -> None:
        """Layers that are built late get the weights that the script's own seed gives."""


class InPlaceLoader(ModelLoader):
    """With no checkpoint the model stays as it is, and so it does if one is refused."""

    _REMEDY = "It is another model's. Use the model that was trained there, or another model_dir."
    _REMEDY_FOR_OUTPUTS = _REMEDY

    def __init__(self, builder: Builder, checkpoint: Checkpoint | None) -> None:
        super().__init__(builder, "train", builder.feed)
        with self.building():
            if not self.parts().blank_layers():
                self.make_all_variables()
            with builder.replicas.scope():
                for number, layer in enumerate(self.parts().layers.values(), 1):
                    keras_private.give_saveable_generator(layer, (number << 32) + builder.seed)
        self.initial_weights = initial_weights.describe(self.parts())
        if checkpoint is None:
            self.start(WarmStart(), None)
        else:
            self.load(checkpoint)

    def load(self, checkpoint: Checkpoint) -> None:
        with keras_compat.variables_restored(self.parts().variables.values()) as unless_it_fits:
            super().load(checkpoint)
            self.require_same_model()
            unless_it_fits.pop_all()


class ReturnedWeightsLoader(ModelLoader):
    """Loads the ending of a call as it is, since any moving average has been put in already."""

    def load_as_scored(self, checkpoints: Sequence[Checkpoint]) -> None:
        super().load_as_scored(checkpoints)
        if fits.is_ending(checkpoints[-1]):
            self.name = f"fit-{self.name}"
            self.title = f"the weights that fit returned at step {checkpoints[-1].step:,}"

    def _put_in_scored_weights(self, checkpoints: Sequence[Checkpoint]) -> None:
        if not fits.is_ending(checkpoints[-1]):
            super()._put_in_scored_weights(checkpoints)


class FitTrainer(TaskTrainer):
    can_be_replayed = False

    def __init__(self, fit: Fit, *others: Any) -> None:
        super().__init__(*others)
        self.fit, self.begins_anew = fit, self.built_from is None

    def take_weights(self, checkpoint: Checkpoint) -> None:
        """Loads a checkpoint whose adapted layers are as this trainer's were traced."""
        self.loader.load(checkpoint)
        self.built_from = checkpoint

    def restore(self, checkpoint: Checkpoint, state: Any) -> None:
        """A later call of `fit` begins with the model as the script has left it."""
        if self.begins_anew:
            self.step.assign(checkpoint.step)
        else:
            super().restore(checkpoint, state)

    def snapshot(self, extra: Tensors | None = None) -> Snapshot:
        snapshot = super().snapshot(extra)
        return dataclasses.replace(snapshot, state=snapshot.state | {"fit": self.fit.as_json()})
