"""Traces the update of a weight by Adam, AdamW or SGD as one fused op, in place of dozens.

The ops have Keras's formulas and use its variables. tf_keras's legacy optimizers fuse their own.
"""

import abc
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from controller.compat import keras_compat, keras_private, optimizers_private
from controller.compat.variables import tf_variable
from controller.solver.gradients import Gradient
from controller.types import Optimizer

_Settings = dict[str, tf.Tensor]


@contextlib.contextmanager
def fusing(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Fuses the updates that any stock optimizers among these make within the block."""
    with contextlib.ExitStack() as patches:
        for optimizer in keras_compat.distinct_parts(optimizers):
            kind = _KINDS.get(type(optimizer))  # A subclass may have a formula of its own.
            is_compiled_by_itself = getattr(optimizer, "jit_compile", False)
            if kind and not is_compiled_by_itself and "update_step" not in vars(optimizer):
                patches.enter_context(kind(optimizer).patching())
        yield


class _FusedUpdate(abc.ABC):
    """Stands in for an optimizer's `update_step`, which it falls back on where no op suits."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._apply_name = "apply" if keras_compat.is_keras3(optimizer) else "apply_gradients"
        self._usual_apply = getattr(optimizer, self._apply_name)
        self._usual_update = optimizer.update_step
        self._settings: dict[tuple[str, int], _Settings] = {}
        self._counts: list[object] = []  # Holding them keeps their ids apart.

    def patching(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which the optimizer's updates are this object's."""
        methods = {self._apply_name: self._apply, "update_step": self._update_step}
        return keras_private.with_attributes(self._optimizer, methods)

    @abc.abstractmethod
    def _suits(self, gradient: Gradient) -> bool:
        """Returns whether the op has the formula of the optimizer's settings, for this gradient."""

    @abc.abstractmethod
    def _make_settings(self) -> _Settings:
        """Returns the op's scalar inputs, apart from the learning rate."""

    @abc.abstractmethod
    def _update(self, gradient: Gradient, variable: tf.Variable, settings: _Settings) -> None:
        """Adds the op that updates one variable."""

    @tf.autograph.experimental.do_not_convert
    def _apply(self, *arguments: Any, **options: Any) -> Any:
        try:
            return self._usual_apply(*arguments, **options)
        finally:
            self._settings.clear()
            self._counts.clear()

    def _update_step(self, gradient: Gradient, variable: tf.Variable, *rate: tf.Tensor) -> None:
        """Updates one variable. Keras 3 passes the learning rate, and tf_keras does not."""
        if not (gradient.dtype == variable.dtype == tf.float32 and self._suits(gradient)):
            self._usual_update(gradient, variable, *rate)
            return
        # The settings are worked out once an update, but a variable that thawed has its own count.
        count = self._optimizer.iterations
        key = (variable.device, id(count))
        if key not in self._settings:
            self._counts.append(count)
            learning_rate = rate[0] if rate else self._optimizer.learning_rate
            self._settings[key] = {"lr": _as_float(learning_rate), **self._make_settings()}
        self._update(gradient, variable, self._settings[key])


class _Adam(_FusedUpdate):
    """Adam, and AdamW, whose weight decay Keras applies before the update."""

    def _suits(self, gradient: Gradient) -> bool:
        optimizer = self._optimizer
        if optimizer.amsgrad or getattr(optimizer, "adaptive_epsilon", False):
            return False
        betas = (optimizer.beta_1, optimizer.beta_2)
        can_divide_by_betas = all(isinstance(beta, float) and beta >= 0.5 for beta in betas)
        return isinstance(gradient, tf.Tensor) or can_divide_by_betas

    def _make_settings(self) -> _Settings:
        steps = _as_float(self._optimizer.iterations + 1)
        beta_1 = _as_float(self._optimizer.beta_1)
        beta_2 = _as_float(self._optimizer.beta_2)
        return {
            "beta1": beta_1,
            "beta2": beta_2,
            "epsilon": _as_float(self._optimizer.epsilon),
            "beta1_power": beta_1**steps,
            "beta2_power": beta_2**steps,
        }

    def _update(self, gradient: Gradient, variable: tf.Variable, settings: _Settings) -> None:
        momentum, velocity = map(
            tf_variable, optimizers_private.adam_slots(self._optimizer, variable)
        )
        if isinstance(gradient, tf.IndexedSlices):
            # Keras squares each lookup of a row by itself, where the op would square their sum.
            # So the lookups go into the averages first, and the op then only decays those.
            _add_before_decay(momentum, gradient.values, gradient.indices, settings["beta1"])
            squares = tf.square(gradient.values)
            _add_before_decay(velocity, squares, gradient.indices, settings["beta2"])
            gradient = tf.zeros(variable.shape)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle, m=momentum.handle, v=velocity.handle, grad=gradient, **settings
        )


class _Momentum(_FusedUpdate):
    """SGD with momentum."""

    def _suits(self, gradient: Gradient) -> bool:
        momentum = self._optimizer.momentum
        return isinstance(gradient, tf.Tensor) and isinstance(momentum, float) and momentum > 0

    def _make_settings(self) -> _Settings:
        return {"momentum": _as_float(self._optimizer.momentum)}

    def _update(self, gradient: Gradient, variable: tf.Variable, settings: _Settings) -> None:
        momentum = tf_variable(optimizers_private.momentum_slot(self._optimizer, variable))
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=momentum.handle,
            grad=gradient,
            use_nesterov=self._optimizer.nesterov,
            **settings,
        )


def _add_before_decay(
    average: tf.Variable, values: tf.Tensor, rows: tf.Tensor, decay: tf.Tensor
) -> None:
    """Adds to rows of a moving average as much as will be their share once it has decayed."""
    shares = values * ((1 - decay) / decay)
    # A scatter would add the repeats of a row in whatever order its threads came to them.
    sums = tf.math.unsorted_segment_sum(shares, rows, average.shape[0])
    average.assign_add(sums, read_value=False)


def _as_float(value: object) -> tf.Tensor:
    return tf.cast(value, tf.float32)


_KINDS: dict[type, type[_FusedUpdate]] = {
    keras.optimizers.Adam: _Adam,
    keras.optimizers.AdamW: _Adam,
    keras.optimizers.SGD: _Momentum,
    tf_keras.optimizers.Adam: _Adam,
    tf_keras.optimizers.AdamW: _Adam,
    tf_keras.optimizers.SGD: _Momentum,
}
