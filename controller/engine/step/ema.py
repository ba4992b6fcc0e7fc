"""Exponential moving averages of the weights, which stand in for them whenever they are scored."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.compat import graphs, keras_compat, tf_private
from controller.compat.variables import handles_of
from controller.engine.parts import ModelParts
from controller.engine.step.train_step import TrainStep, Update
from controller.types import Batch

_log = logging.getLogger("epicycle")

PREFIX = "ema/"
_COUNT = f"{PREFIX}count"


def of_step(step: TrainStep, parts: ModelParts) -> "MovingAverages | None":
    """Returns averages of the weights and batch norm statistics that a step writes, if it asks."""
    decay = step.ema_decay()
    if decay is None:
        return None
    written = handles_of(tf_private.variables_used_by(step.function, written=True))
    layers = [layer for layer in parts.layers.values() if layer.built]
    norms = (layer for layer in layers if isinstance(layer, keras_compat.BATCH_NORMS))
    statistics = handles_of(weight for norm in norms for weight in norm.non_trainable_weights)

    def is_averaged(variable: tf.Variable) -> bool:
        if not variable.dtype.is_floating:
            return False
        handles = handles_of([variable])
        is_learned = variable.trainable or not statistics.isdisjoint(handles)
        return is_learned and not written.isdisjoint(handles)

    weights = {key: variable for key, variable in parts.variables.items() if is_averaged(variable)}
    return MovingAverages(weights, decay)


class MovingAverages:
    """Keeps a moving average of each weight, which starts from the weight as it is.

    Attributes:
      variables: The averages and their count, which go into each checkpoint.
      put_in: Gives the weights the values of their averages, and returns the values that they had.
    """

    def __init__(self, weights: Mapping[str, tf.Variable], decay: float) -> None:
        self._decay = decay
        self._weights = list(weights.values())
        self._averages = [tf.Variable(_value(weight), trainable=False) for weight in self._weights]
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.variables = {
            PREFIX + key: average for key, average in zip(weights, self._averages, strict=True)
        }
        self.variables[_COUNT] = self._count
        specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in self._weights]
        self.put_in = graphs.traced_when_called(lambda: self._replace_weights(self._averages))
        self._put_back = graphs.traced_when_called(self._replace_weights, specs)
        self._are_in = False

    def updating_after(self, update: Update) -> Update:
        """Returns an update that also moves the averages, by more in the first steps."""

        def averaged_step(batch: Batch) -> tf.Tensor:
            loss = update(batch)
            count = tf.cast(self._count.assign_add(1), tf.float64)
            share = 1 - tf.minimum((1 + count) / (10 + count), self._decay)
            for average, weight in zip(self._averages, self._weights, strict=True):
                average.assign_add((_value(weight) - average) * tf.cast(share, average.dtype))
            return loss

        return averaged_step

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Puts the averages in place of the weights within the block.

        It copies them, since adding and subtracting, as Keras does, would change the last bits.
        """
        if self._are_in:
            yield
            return
        weights = self.put_in()
        self._are_in = True
        try:
            yield
        finally:
            self._are_in = False
            self._put_back(weights)

    def restore(self, reader: TensorReader) -> None:
        """Loads the averages. One that was not saved starts from its weight, so load that first."""
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.assign(_value(weight))
        self._count.assign(0)
        saved = {key: variable for key, variable in self.variables.items() if key in reader.shapes}
        reader.load(saved, remedy="")
        if _COUNT not in reader.shapes:
            _log.info("The moving average of the weights starts here.")

    def _replace_weights(self, values: Sequence[tf.Tensor | tf.Variable]) -> list[tf.Tensor]:
        before = list(map(_value, self._weights))
        for weight, value in zip(self._weights, values, strict=True):
            for copy in tf_private.copies_of(weight):
                copy.assign(value)
        return before


def _value(weight: tf.Variable) -> tf.Tensor:
    return tf_private.copies_of(weight)[0].read_value()
