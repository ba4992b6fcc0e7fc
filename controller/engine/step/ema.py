"""Exponential moving averages of the weights, which stand in for them whenever they are scored."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.compat import graphs, keras_compat, tf_private
from controller.compat.variables import handles_of
from controller.engine.parts import ModelParts
from controller.engine.step.train_step import TrainStep

_log = logging.getLogger("epicycle")

PREFIX = "ema/"
_COUNT = f"{PREFIX}count"


def of_step(step: TrainStep, parts: ModelParts) -> "MovingAverages | None":
    if (decay := step.ema_decay()) is None:
        return None
    written = handles_of(tf_private.variables_used_by(step.function, written=True))
    layers = [each for each in parts.layers.values() if each.built]
    norms = (each for each in layers if isinstance(each, keras_compat.BATCH_NORMS))
    wanted = handles_of(weight for each in norms for weight in each.non_trainable_weights)
    weights = {
        key: each
        for key, each in parts.variables.items()
        if each.dtype.is_floating and written & handles_of([each])
        if each.trainable or wanted & handles_of([each])
    }
    return MovingAverages(weights, decay)


class MovingAverages:
    """They start from the weights as they are. `variables` go into each checkpoint."""

    def __init__(self, weights: Mapping[str, tf.Variable], decay: float) -> None:
        self._decay, self._weights = decay, list(weights.values())
        self._averages = [tf.Variable(_value(each), trainable=False) for each in self._weights]
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.variables = {PREFIX + k: v for k, v in zip(weights, self._averages, strict=True)}
        self.variables[_COUNT] = self._count
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in self._weights]
        self.put_in = graphs.traced_when_called(lambda: self._replace_weights(self._averages))
        self._put_back = graphs.traced_when_called(self._replace_weights, specs)
        self._are_in = False

    def updating_after(self, step: Callable[[Any], tf.Tensor]) -> Callable[[Any], tf.Tensor]:
        def averaged_step(batch: Any) -> tf.Tensor:
            loss = step(batch)
            count = tf.cast(self._count.assign_add(1), tf.float64)
            share = 1 - tf.minimum((1 + count) / (10 + count), self._decay)
            for average, weight in zip(self._averages, self._weights, strict=True):
                average.assign_add((_value(weight) - average) * tf.cast(share, average.dtype))
            return loss

        return averaged_step

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """By copying, since adding and subtracting, as Keras does, would change the last bits."""
        if self._are_in:
            yield
            return
        weights, self._are_in = self.put_in(), True
        try:
            yield
        finally:
            self._are_in = False
            self._put_back(weights)

    def restore(self, reader: TensorReader) -> None:
        """Call it once the weights are loaded."""
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.assign(_value(weight))
        self._count.assign(0)
        reader.load({k: v for k, v in self.variables.items() if k in reader.shapes}, remedy="")
        if _COUNT not in reader.shapes:
            _log.info("The moving average of the weights starts here.")

    def _replace_weights(self, values: list[Any]) -> list[tf.Tensor]:
        before = list(map(_value, self._weights))
        for weight, value in zip(self._weights, values, strict=True):
            for copy in tf_private.copies_of(weight):
                copy.assign(value)
        return before


def _value(weight: tf.Variable) -> tf.Tensor:
    return tf_private.copies_of(weight)[0].read_value()
