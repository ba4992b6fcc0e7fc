"""Gives Keras callbacks a `model.optimizer` whose rate they can set, where a Task has its own."""

import contextlib
from collections.abc import Iterator, Mapping

import keras
import numpy as np
import tf_keras

from controller.compat import keras_compat
from controller.hooks.base import State
from controller.types import Optimizer


class StandInOptimizer:
    """Shows callbacks the current learning rate, and takes up any that they set.

    Keras cannot change the rate of a schedule, so a new rate becomes a multiplier of the Solver's.
    A model that holds the real optimizer needs no stand-in.

    Attributes:
      multiplier: What the callbacks have multiplied the scheduled rate by so far.
    """

    def __init__(self, state: State, multiplier: float) -> None:
        self.multiplier = multiplier
        self._model = state.model
        self._set_multiplier = state.set_rate_multiplier
        real = state.optimizer
        self._real = next(iter(real.values())) if isinstance(real, Mapping) else real
        self._stand_in: Optimizer | None = None
        if getattr(state.model, "optimizer", None) is not real:
            library = keras if keras_compat.is_keras3(state.model) else tf_keras
            self._stand_in = library.optimizers.SGD()

    @contextlib.contextmanager
    def in_the_model(self, *, keeps_rate: bool = False) -> Iterator[None]:
        """Makes the stand-in `model.optimizer`. With `keeps_rate`, a new rate on it is ignored."""
        stand_in = self._stand_in
        if stand_in is None:
            yield
            return
        scheduled_rate = float(keras_compat.learning_rate(keras_compat.parts_of(self._real)[0]))
        shown_rate = np.float32(scheduled_rate * self.multiplier)
        stand_in.learning_rate.assign(shown_rate)
        keras_compat.iterations(stand_in).assign(keras_compat.iterations(self._real))

        attributes = vars(self._model)
        previous = attributes.get("optimizer")
        attributes["optimizer"] = stand_in
        try:
            yield
        finally:
            attributes["optimizer"] = previous

        if keeps_rate or not scheduled_rate:
            return
        wanted_rate = stand_in.learning_rate.numpy()
        if wanted_rate != shown_rate:
            self.multiplier = float(wanted_rate) / scheduled_rate
            self._set_multiplier(self.multiplier)
