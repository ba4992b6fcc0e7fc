"""One number that scales the learning rate of every optimizer, whatever gives that rate."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from controller.compat import keras_compat, optimizers_private
from controller.compat.variables import tf_variable
from controller.solver.optimizers import as_keras_schedule
from controller.types import Batch, Optimizer

_Step = Callable[[Batch], tf.Tensor]  # Trains on a batch, and returns the loss.


class RateMultiplier:
    """Scales the learning rates within a step only, so that no optimizer's checkpoint holds it.

    Attributes:
      value: The multiplier.
      variable: The same number, for traced code to read.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.value = 1.0
        self.variable = tf.Variable(1.0, trainable=False)
        self._optimizers = keras_compat.distinct_parts(optimizers)

    def set(self, value: float) -> None:
        if value != self.value:
            self.value = value
            self.variable.assign(value)

    def own_rates(self) -> list[float]:
        """Returns the learning rates that are variables, without the multiplier."""
        return [float(variable.numpy()) for variable in self._rate_variables()]

    def set_own_rates(self, rates: Iterable[float]) -> None:
        """Assigns rates that `own_rates` returned."""
        for variable, rate in zip(self._rate_variables(), rates, strict=False):
            variable.assign(rate)

    @contextlib.contextmanager
    def scaling_schedules(self) -> Iterator[None]:
        """Scales the rates that are schedules or functions, in a step that is traced within it."""
        with contextlib.ExitStack() as cleanup:
            for optimizer in self._optimizers:
                rate = optimizers_private.configured_learning_rate(optimizer)
                if not callable(rate):
                    continue
                scaled: Callable[..., tf.Tensor] = functools.partial(self._scaled, rate)
                if isinstance(rate, keras_compat.SCHEDULES):
                    scaled = as_keras_schedule(scaled, is_keras3=keras_compat.is_keras3(optimizer))
                cleanup.enter_context(optimizers_private.using_schedule(optimizer, scaled))
            yield

    def scaling_variables(self, step: _Step) -> _Step:
        """Wraps a step so that the rates that are variables are scaled while it runs.

        `step` must have been traced, since some of those variables are only made then.
        """
        variables = self._rate_variables()

        def scaled_step(batch: Batch) -> tf.Tensor:
            own_rates = [variable.read_value() for variable in variables]
            for variable, rate in zip(variables, own_rates, strict=True):
                variable.assign(self._scaled(tf.identity, rate))
            loss = step(batch)
            for variable, rate in zip(variables, own_rates, strict=True):
                # A step may set its own rate, which stands as long as nothing is scaled.
                variable.assign(tf.where(self.variable == 1, variable.read_value(), rate))
            return loss

        return scaled_step if variables else step

    def _rate_variables(self) -> list[tf.Variable]:
        by_id = {}  # Optimizers may share a variable.
        for optimizer in self._optimizers:
            rate = tf_variable(optimizers_private.configured_learning_rate(optimizer))
            if isinstance(rate, tf.Variable):
                by_id[id(rate)] = rate
        return list(by_id.values())

    def _scaled(self, get_rate: Callable[..., tf.Tensor], *arguments: tf.Tensor) -> tf.Tensor:
        rate = tf.convert_to_tensor(get_rate(*arguments))
        return rate * tf.cast(self.variable, rate.dtype)
