"""The engine around a model that a script has made, and goes on using after `controller.fit`."""

import dataclasses
from typing import Any

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.checkpoints.warm_start import WarmStart
from controller.compat import keras_compat, keras_private
from controller.engine.builder import Builder
from controller.engine.loader import ModelLoader
from controller.engine.trainer import TaskTrainer
from controller.errors import ConfigError
from controller.records.fits import Fit
from controller.runners.base import Snapshot, Tensors


@dataclasses.dataclass(frozen=True)
class InPlaceBuilder(Builder):
    def _seed_afresh(self) -> None:
        """Layers that are built late get the weights that the script's own seed gives."""


class InPlaceLoader(ModelLoader):
    _REMEDY = "It is another model's. Use the model that was trained there, or another model_dir."

    def __init__(self, builder: Builder, checkpoint: Checkpoint | None) -> None:
        """With no `checkpoint` the model stays as it is, and so it does if that is refused."""
        super().__init__(builder, "train", builder.feed)
        with self.building():
            if not self.parts().blank_layers():
                self.make_all_variables()
            with builder.replicas.scope():
                for number, layer in enumerate(self.parts().layers.values(), 1):
                    keras_private.give_saveable_generator(layer, (number << 32) + builder.seed)
        if checkpoint is None:
            self.start(WarmStart(), None)
            return
        with keras_compat.variables_restored(self.parts().variables.values()) as unless_it_fits:
            self.load(checkpoint)
            unless_it_fits.pop_all()

    def _check_outputs(self, reader: TensorReader) -> None:
        if difference := self.probe.difference_from(reader):
            raise ConfigError(
                f"With the weights of {reader.prefix}, the model does not give what it gave then: "
                f"{difference}.\n{self._REMEDY}"
            )


class FitTrainer(TaskTrainer):
    can_be_replayed = False

    def __init__(self, fit: Fit, *others: Any) -> None:
        super().__init__(*others)
        self.fit = fit

    def restore(self, checkpoint: Checkpoint, state: Any) -> None:
        """A later call of `fit` begins with the model as the script has left it."""
        if self.built_from is None:
            self.step.assign(checkpoint.step)
        else:
            super().restore(checkpoint, state)

    def snapshot(self, newest: Checkpoint | None = None, extra: Tensors | None = None) -> Snapshot:
        snapshot = super().snapshot(newest, extra)
        return dataclasses.replace(snapshot, state=snapshot.state | {"fit": self.fit.as_json()})
