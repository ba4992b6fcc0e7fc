"""One number that scales the learning rate of every optimizer, whatever gives that rate."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from controller.compat import keras_compat, keras_private
from controller.compat.variables import tf_variable
from controller.solver.optimizers import as_keras_schedule


class RateMultiplier:
    """The optimizers are left as they were between steps, so no checkpoint of them holds it."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self.value, self.variable = 1.0, tf.Variable(1.0, trainable=False)
        parts = (part for each in optimizers for part in keras_compat.parts_of(each))
        self._optimizers = list({id(part): part for part in parts}.values())

    def set(self, value: float) -> None:
        if value != self.value:
            self.value = value
            self.variable.assign(value)

    def own_rates(self) -> list[float]:
        """Those that are variables, without the multiplier."""
        return [float(each.numpy()) for each in self._rate_variables()]

    def set_own_rates(self, rates: Iterable[float]) -> None:
        for variable, rate in zip(self._rate_variables(), rates, strict=False):
            variable.assign(rate)

    @contextlib.contextmanager
    def scaling_schedules(self) -> Iterator[None]:
        """Around the tracing of a step."""
        with contextlib.ExitStack() as cleanup:
            for optimizer in self._optimizers:
                if callable(rate := keras_private.configured_learning_rate(optimizer)):
                    scaled = functools.partial(self._scaled, rate)
                    if isinstance(rate, keras_compat.SCHEDULES):
                        is_keras3 = keras_compat.is_keras3(optimizer)
                        scaled = as_keras_schedule(scaled, is_keras3=is_keras3)
                    cleanup.enter_context(keras_private.using_schedule(optimizer, scaled))
            yield

    def scaling_variables(self, step: Callable[[Any], tf.Tensor]) -> Callable[[Any], tf.Tensor]:
        """For the rates that are variables, some of which only a traced `step` has made."""
        variables = self._rate_variables()

        def scaled_step(batch: Any) -> tf.Tensor:
            before = [each.read_value() for each in variables]
            for variable, rate in zip(variables, before, strict=True):
                variable.assign(self._scaled(tf.identity, rate))
            loss = step(batch)
            for variable, rate in zip(variables, before, strict=True):  # A step may set its own.
                variable.assign(tf.where(self.variable == 1, variable.read_value(), rate))
            return loss

        return scaled_step if variables else step

    def _rate_variables(self) -> list[tf.Variable]:
        rates = (tf_variable(keras_private.configured_learning_rate(o)) for o in self._optimizers)
        return list({id(rate): rate for rate in rates if isinstance(rate, tf.Variable)}.values())

    def _scaled(self, rate_at: Callable[..., Any], *step: Any) -> tf.Tensor:
        rate = tf.convert_to_tensor(rate_at(*step))
        return rate * tf.cast(self.variable, rate.dtype)
