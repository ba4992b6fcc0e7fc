"""Keras 3's Adam, updating each weight in one kernel instead of a dozen."""

from typing import Any

import keras
import tensorflow as tf

from controller.compat import keras_private


class FusedAdam(keras.optimizers.Adam):
    """The formula and the variables are Keras's. The rounding is the kernel's."""

    def apply(self, *arguments: Any, **options: Any) -> None:
        self.__dict__["_settings"] = {}  # Worked out once a step, and not for each weight.
        try:
            super().apply(*arguments, **options)
        finally:
            self.__dict__["_settings"].clear()

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        is_dense = isinstance(gradient, tf.Tensor)
        if self.amsgrad or not (is_dense and gradient.dtype == variable.dtype == tf.float32):
            super().update_step(gradient, variable, learning_rate)
            return
        settings = self.__dict__["_settings"]
        kind = variable.device, id(self.iterations)  # A variable that thawed has its own count.
        if kind not in settings:
            settings[kind] = self._kernel_settings(learning_rate)
        momentum, velocity = keras_private.adam_slots(self, variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            grad=gradient,
            **settings[kind],
        )

    def _kernel_settings(self, learning_rate: Any) -> dict[str, tf.Tensor]:
        steps = tf.cast(self.iterations + 1, tf.float32)
        beta_1, beta_2, epsilon, rate = (
            tf.cast(each, tf.float32)
            for each in (self.beta_1, self.beta_2, self.epsilon, learning_rate)
        )
        powers = {"beta1_power": beta_1**steps, "beta2_power": beta_2**steps}
        return {"lr": rate, "beta1": beta_1, "beta2": beta_2, "epsilon": epsilon, **powers}
