"""The optimizer as a training step sees it."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from controller.cluster.replicas import UNSHARED
from controller.compat import keras_compat
from controller.compat.variables import tf_variable
from controller.errors import ConfigError
from controller.solver import sparse_updates
from controller.solver.gradient_norm import GradientNorm
from controller.solver.gradients import Gradient, GradsAndVars, scaled, times, without_repeats
from controller.solver.loss_scale import LossScale
from controller.solver.solver import UpdateRules
from controller.types import Model, Optimizer, Variable


@dataclasses.dataclass
class _TraceState:
    """What tracing has shown. An Updater shares it with all its views.

    Attributes:
      is_used: Whether the step applies gradients.
      is_scaled: Whether the step scales its loss.
      is_unscaled_by_step: Whether the step unscales its gradients itself.
      frozen: The ids of the variables that the current trace leaves alone.
      accumulated: The sum of each variable's gradients and the variable, by the variable's id.
      observer: Is shown the gradients of each update in the current trace.
    """

    is_used: bool = False
    is_scaled: bool = False
    is_unscaled_by_step: bool = False
    frozen: Collection[int] = ()
    accumulated: dict[int, tuple[tf.Variable, Variable]] = dataclasses.field(default_factory=dict)
    observer: Callable[[GradsAndVars], None] | None = None


class Updater:
    """Stands in for a Keras optimizer, so that the Solver's rules hold for any `train_step`.

    A step sees one microbatch, and hands in the gradients of that microbatch's mean loss. They are
    averaged over the replicas and the accumulation steps, and applied once. Any attribute that is
    not defined here is the Keras optimizer's.

    Args:
      backbone: Returns the variables that `UpdateRules.backbone_multiplier` applies to.
      norm: Is given each update's gradients, before they are clipped.
    """

    # This is for a step that applies the factor by hand. `_update` applies the real one.
    loss_scale_factor = 1.0

    def __init__(
        self,
        optimizer: Optimizer,
        rules: UpdateRules,
        model: Model,
        backbone: Callable[[], Sequence[Variable]],
        norm: GradientNorm | None = None,
    ) -> None:
        self.keras_optimizer = keras_compat.checked_optimizer(optimizer, model)
        was_loss_scale_optimizer = self.keras_optimizer is not optimizer
        needs_scaling = keras_compat.computes_in_float16(model) or was_loss_scale_optimizer
        self.loss_scale = LossScale() if needs_scaling else None
        self._rules = rules
        self._model = model
        self._backbone = backbone
        self._norm = norm
        self._traced = _TraceState()
        # Each view from `for_microbatch` has its own share, and its own ids of updated variables.
        self._share: tf.Tensor | float | None = None
        self._updated: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.keras_optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = name.startswith("_") or name in ("keras_optimizer", "loss_scale")
        if is_ours:
            super().__setattr__(name, value)
        else:
            setattr(self.keras_optimizer, name, value)

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Returns the loss to take the gradients of. It differs only under float16."""
        if self.loss_scale is None:
            return loss
        self._traced.is_scaled = True
        return tf.cast(loss, tf.float32) * self.loss_scale.scale

    get_scaled_loss = scale_loss  # This is tf_keras's name for it.

    def get_unscaled_gradients(self, gradients: Sequence[Gradient | None]) -> list[Gradient | None]:
        """Unscales gradients for a step to look at. `apply_gradients` does not need that."""
        if self.loss_scale is None:
            return list(gradients)
        self._traced.is_unscaled_by_step = True
        factor = 1 / self.loss_scale.scale
        return [None if gradient is None else scaled(factor, gradient) for gradient in gradients]

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Gradient | None, Variable]]) -> None:
        """Applies a microbatch's gradients, or accumulates them if a step has several."""
        given = list(grads_and_vars)
        pairs = self._unfrozen([pair for pair in given if pair[0] is not None])
        self._traced.is_used = True
        if not pairs and self._traced.frozen and not self._unfrozen(given):
            return  # This is one of several optimizers, and its whole part is frozen.
        if not pairs:
            raise ConfigError("The loss has no gradient for any of the trainable variables.")
        if self._share is not None:
            pairs = times(self._share, pairs)
        if self._rules.accumulation_steps == 1:
            self._update(pairs)
        else:
            self._accumulate(pairs)

    def apply(
        self, grads: Iterable[Gradient | None], trainable_variables: Sequence[Variable] = ()
    ) -> None:
        """Applies gradients, as Keras 3's method does. The variables default to the model's."""
        variables = trainable_variables or self._model.trainable_variables
        self.apply_gradients(zip(grads, variables, strict=True))

    def minimize(
        self,
        loss: tf.Tensor | Callable[[], tf.Tensor],
        var_list: Sequence[Variable],
        tape: tf.GradientTape | None = None,
    ) -> None:
        """Takes the gradients of a loss and applies them, as tf_keras's method does."""
        with tape or tf.GradientTape() as tape:
            target = self.scale_loss(loss() if callable(loss) else loss)
        self.apply(tape.gradient(target, var_list), var_list)

    def for_microbatch(self, share: tf.Tensor | float | None) -> "Updater":
        """Returns a view for a microbatch that is `share` of the global batch, or all if None."""
        view = copy.copy(self)
        view._share = share
        view._updated = set()
        return view

    def freeze_variables(self, variables: Iterable[tf.Variable]) -> None:
        """Drops these variables' gradients from the next trace on, so they are never computed."""
        self._traced.frozen = set(map(id, variables))

    def with_gradients_sent_to(self, function: Callable[[GradsAndVars], None]) -> "Updater":
        """Returns a view that hands its gradients to `function`, and scales no loss.

        TensorFlow never computes the gradients that `function` drops.
        """
        view = copy.copy(self)
        view.loss_scale = None
        vars(view)["apply_gradients"] = function
        return view

    @contextlib.contextmanager
    def showing_gradients_to(self, observer: Callable[[GradsAndVars], None]) -> Iterator[None]:
        """Has a step that is traced in the block show each update's gradients to `observer`.

        They are one replica's part of the loss's gradient, before weight decay and clipping.
        """
        self._traced.observer = observer
        try:
            yield
        finally:
            self._traced.observer = None

    def apply_accumulated(self) -> None:
        """Applies the gradients that a step's microbatches have added up, and zeroes the sums."""
        accumulated = self._traced.accumulated.values()
        pairs = self._unfrozen([(total.read_value(), variable) for total, variable in accumulated])
        if pairs:
            self._update(pairs)
        for total in self.accumulators:
            total.assign(tf.zeros(total.shape, total.dtype))

    @property
    def accumulators(self) -> list[tf.Variable]:
        """The sums of the gradients. They are zero between steps, so no checkpoint needs them."""
        return [total for total, _ in self._traced.accumulated.values()]

    @property
    def is_used(self) -> bool:
        """Whether a traced step has applied gradients through it."""
        return self._traced.is_used

    @property
    def lacks_scaling(self) -> bool:
        """Whether the loss needs scaling, but the traced step never called `scale_loss`."""
        return self.loss_scale is not None and not self._traced.is_scaled

    def _unfrozen(self, pairs: GradsAndVars) -> GradsAndVars:
        return [pair for pair in pairs if id(tf_variable(pair[1])) not in self._traced.frozen]

    def _accumulate(self, pairs: GradsAndVars) -> None:
        for gradient, variable in pairs:
            if id(variable) in self._updated:
                raise ConfigError(
                    f"train_step updates {variable.name} twice, which accumulation would merge "
                    "into one update. Set Solver.accumulation_steps = 1.",
                    setting="Solver.accumulation_steps",
                )
            self._updated.add(id(variable))
            self._accumulator_for(variable).assign_add(tf.convert_to_tensor(gradient))

    def _accumulator_for(self, variable: Variable) -> tf.Variable:
        accumulated = self._traced.accumulated
        if id(variable) not in accumulated:
            with tf.init_scope():
                total = tf.Variable(
                    lambda: tf.zeros(variable.shape, variable.dtype),
                    trainable=False,
                    name=UNSHARED,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.SUM,
                )
            accumulated[id(variable)] = (total, variable)
        return accumulated[id(variable)][0]

    def _update(self, pairs: GradsAndVars) -> None:
        """Makes one update, from gradients whose sum over the replicas is the whole batch's."""
        if self.loss_scale and self._traced.is_scaled and not self._traced.is_unscaled_by_step:
            pairs = times(1 / self.loss_scale.scale, pairs)
        if self._traced.observer:
            self._traced.observer(pairs)
        pairs = self._with_weight_decay(pairs)
        if self._norm:
            self._norm.add([gradient for gradient, _ in pairs])
        pairs = self._clipped(pairs)
        if factor := getattr(self.keras_optimizer, "loss_scale_factor", None):
            pairs = times(factor, pairs)  # Keras divides by it, whether or not the loss was scaled.

        gradients = [gradient for gradient, _ in pairs]
        variables = [variable for _, variable in pairs]
        keras_compat.build_optimizer(self.keras_optimizer, variables)
        rules = self._rules
        if self.loss_scale or rules.adamw_weight_decay or rules.backbone_multiplier != 1:
            norm = tf.linalg.global_norm(gradients) if self.loss_scale else None
            tf.distribute.get_replica_context().merge_call(
                lambda strategy, *merged: self._update_all_replicas(strategy, variables, *merged),
                args=(gradients, norm),
            )
        else:
            sparse_updates.apply_gradients(self.keras_optimizer, pairs)

    def _with_weight_decay(self, pairs: GradsAndVars) -> GradsAndVars:
        """Adds this replica's share of the gradient of the L2 penalty on the kernels."""
        decay = self._rules.weight_decay / tf.distribute.get_replica_context().num_replicas_in_sync
        if not decay:
            return pairs
        return [
            (gradient + decay * variable if is_kernel(variable) else gradient, variable)
            for gradient, variable in pairs
        ]

    def _clipped(self, pairs: GradsAndVars) -> GradsAndVars:
        """Sees that any clipping, ours or Keras's, acts on the gradients of the whole batch."""
        context = tf.distribute.get_replica_context()
        is_distributed = context.num_replicas_in_sync > 1
        clips_each_replica = is_distributed and keras_compat.clips_each_replica(
            self.keras_optimizer
        )
        clip_norm = self._rules.clip_norm
        if not (clip_norm or clips_each_replica):
            return pairs
        gradients = context.all_reduce("SUM", [gradient for gradient, _ in pairs])
        if clip_norm:
            gradients = [without_repeats(gradient) for gradient in gradients]
            gradients, _ = tf.clip_by_global_norm(gradients, clip_norm)
        variables = [variable for _, variable in pairs]
        pairs = list(zip(gradients, variables, strict=True))
        if is_distributed:
            # Keras clips each replica's gradients and sums them again, so only the first has any.
            pairs = times(tf.equal(context.replica_id_in_sync_group, 0), pairs)
        return pairs

    def _update_all_replicas(
        self,
        strategy: tf.distribute.Strategy,
        variables: list[Variable],
        gradients: list[Gradient],
        norm: tf.Tensor | None,
    ) -> None:
        """Makes the update from the cross-replica context, unless float16 has overflowed."""

        def apply() -> None:
            extended = strategy.extended
            backbone = self._backbone_among(variables)
            old_values = [extended.update(variable, _read_value) for variable in backbone]
            self._shrink_kernels(strategy, variables)
            extended.call_for_each_replica(self._apply_on_replica, (gradients, variables))
            for variable, old_value in zip(backbone, old_values, strict=True):
                extended.update(variable, self._scale_backbone_update, (old_value,))

        if self.loss_scale is None:
            apply()
        else:
            is_finite = tf.math.is_finite(strategy.reduce("SUM", norm, axis=None))
            tf.cond(self.loss_scale.adapt(is_finite), apply, lambda: None)

    def _shrink_kernels(self, strategy: tf.distribute.Strategy, variables: list[Variable]) -> None:
        """Applies AdamW's decoupled weight decay."""
        decay = self._rules.adamw_weight_decay
        if not decay:
            return
        fraction = decay * keras_compat.learning_rate(self.keras_optimizer)

        def shrink(kernel: tf.Variable) -> tf.Variable:
            return kernel.assign_sub(kernel * tf.cast(fraction, kernel.dtype))

        for variable in filter(is_kernel, variables):
            strategy.extended.update(tf_variable(variable), shrink)

    def _scale_backbone_update(self, variable: tf.Variable, old_value: tf.Tensor) -> tf.Variable:
        """Scales a finished update, which scales any optimizer's rate without a second one."""
        return variable.assign(old_value + self._rules.backbone_multiplier * (variable - old_value))

    def _apply_on_replica(self, gradients: list[Gradient], variables: list[Variable]) -> None:
        pairs = list(zip(gradients, variables, strict=True))
        sparse_updates.apply_gradients(self.keras_optimizer, pairs)

    def _backbone_among(self, variables: list[Variable]) -> list[tf.Variable]:
        """Returns those of the variables whose updates are to be scaled."""
        if self._rules.backbone_multiplier == 1:
            return []
        backbone = {id(tf_variable(variable)) for variable in self._backbone()}
        if not backbone:
            raise ConfigError(
                "Solver.backbone_learning_rate_multiplier needs a Task whose "
                "backbone_variables(model) returns the backbone's variables.",
                setting="Solver.backbone_learning_rate_multiplier",
            )
        return [variable for variable in map(tf_variable, variables) if id(variable) in backbone]


def _read_value(variable: tf.Variable) -> tf.Tensor:
    return variable.read_value()


def is_kernel(variable: Variable) -> bool:
    """Returns whether weight decay applies to a variable, which goes by its name."""
    return "kernel" in variable.name.rpartition("/")[2]
