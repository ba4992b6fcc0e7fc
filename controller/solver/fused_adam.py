"""Keras 3's Adam, updating each weight in one kernel instead of a dozen."""

from typing import Any

import keras
import tensorflow as tf

from controller.compat import keras_private
from controller.solver.gradients import Gradient


class FusedAdam(keras.optimizers.Adam):
    """Has the formula and the variables of Keras's Adam, but rounds as the kernel does."""

    def apply(self, *arguments: Any, **options: Any) -> None:
        # The kernel's settings are worked out once a step, and not for each weight.
        self.__dict__["_settings"] = {}
        try:
            super().apply(*arguments, **options)
        finally:
            self.__dict__["_settings"].clear()

    def update_step(
        self, gradient: Gradient, variable: tf.Variable, learning_rate: tf.Tensor
    ) -> None:
        is_dense = isinstance(gradient, tf.Tensor)
        fits_kernel = is_dense and gradient.dtype == variable.dtype == tf.float32
        if self.amsgrad or not fits_kernel:
            super().update_step(gradient, variable, learning_rate)
            return
        settings = self.__dict__["_settings"]
        key = (variable.device, id(self.iterations))  # A variable that thawed has its own count.
        if key not in settings:
            settings[key] = self._kernel_settings(learning_rate)
        momentum, velocity = keras_private.adam_slots(self, variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            grad=gradient,
            **settings[key],
        )

    def _kernel_settings(self, learning_rate: tf.Tensor) -> dict[str, tf.Tensor]:
        steps = tf.cast(self.iterations + 1, tf.float32)
        beta_1 = tf.cast(self.beta_1, tf.float32)
        beta_2 = tf.cast(self.beta_2, tf.float32)
        return {
            "beta1": beta_1,
            "beta2": beta_2,
            "epsilon": tf.cast(self.epsilon, tf.float32),
            "lr": tf.cast(learning_rate, tf.float32),
            "beta1_power": beta_1**steps,
            "beta2_power": beta_2**steps,
        }
