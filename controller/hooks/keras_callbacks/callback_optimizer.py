"""Gives Keras callbacks a `model.optimizer` whose rate they can set, where a Task has its own."""

import contextlib
from collections.abc import Iterator, Mapping

import keras
import numpy as np
import tf_keras

from controller.compat import keras_compat
from controller.hooks.base import State


class StandInOptimizer:
    """A new rate becomes a multiplier of the Solver's schedule, which Keras could not change."""

    def __init__(self, state: State, multiplier: float) -> None:
        self.multiplier = multiplier
        self._model, self._set_multiplier = state.model, state.set_rate_multiplier
        real = state.optimizer
        self._real = next(iter(real.values())) if isinstance(real, Mapping) else real
        self._is_needed = getattr(state.model, "optimizer", None) is not real
        if self._is_needed:
            library = keras if keras_compat.is_keras3(state.model) else tf_keras
            self._stand_in = library.optimizers.SGD()

    @contextlib.contextmanager
    def in_the_model(self, *, keeps_rate: bool = False) -> Iterator[None]:
        if not self._is_needed:
            yield
            return
        scheduled = float(keras_compat.learning_rate(keras_compat.parts_of(self._real)[0]))
        shown = np.float32(scheduled * self.multiplier)
        self._stand_in.learning_rate.assign(shown)
        keras_compat.iterations(self._stand_in).assign(keras_compat.iterations(self._real))
        attributes = vars(self._model)
        before, attributes["optimizer"] = attributes.get("optimizer"), self._stand_in
        try:
            yield
        finally:
            attributes["optimizer"] = before
        if (
            scheduled
            and not keeps_rate
            and (wanted := self._stand_in.learning_rate.numpy()) != shown
        ):
            self.multiplier = float(wanted) / scheduled
            self._set_multiplier(self.multiplier)
