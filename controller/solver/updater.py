"""The optimizer as a training step sees it."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from controller.cluster.replicas import UNSHARED
from controller.compat import keras_compat
from controller.compat.variables import tf_variable
from controller.errors import ConfigError
from controller.solver import sparse_updates
from controller.solver.gradient_norm import GradientNorm
from controller.solver.gradients import Pairs, scaled, times, without_repeats
from controller.solver.loss_scale import LossScale
from controller.solver.solver import Rules


@dataclasses.dataclass
class _Traced:
    """What tracing has shown, shared by an Updater's views."""

    is_used: bool = False
    is_scaled: bool = False
    is_unscaled_by_step: bool = False
    frozen: Collection[int] = ()  # By id, in the trace that is being made.
    sums: dict[int, tuple[tf.Variable, Any]] = dataclasses.field(default_factory=dict)


class Updater:
    """Stands in for a Keras optimizer, so that the Solver's rules hold for any `train_step`.

    A step sees one piece of the batch, and hands in the gradients of that piece's mean loss. They
    are averaged over the replicas and the accumulation steps, and applied once.
    """

    def __init__(
        self,
        optimizer: Any,
        rules: Rules,
        model: Any,
        backbone: Callable[[], Sequence[Any]],
        norm: GradientNorm | None = None,
    ) -> None:
        self._norm = norm
        self.keras_optimizer = keras_compat.checked_optimizer(optimizer, model)
        scales = keras_compat.computes_in_float16(model) or self.keras_optimizer is not optimizer
        self.loss_scale = LossScale() if scales else None
        self._rules, self._model, self._backbone = rules, model, backbone
        self._traced = _Traced()
        self._share: Any = None
        self._updated: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.keras_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name.startswith("_") or name in ("keras_optimizer", "loss_scale")
        if is_ours:
            super().__setattr__(name, value)
        else:
            setattr(self.keras_optimizer, name, value)

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Take the gradients of what this returns. It changes the loss only under float16."""
        if self.loss_scale is None:
            return loss
        self._traced.is_scaled = True
        return tf.cast(loss, tf.float32) * self.loss_scale.scale

    get_scaled_loss = scale_loss  # tf_keras's name.

    loss_scale_factor = 1.0  # For a step that applies it by hand. `_update` applies the real one.

    def get_unscaled_gradients(self, gradients: Sequence[Any]) -> list[Any]:
        """Only for a step that wants to look at them: `apply_gradients` unscales by itself."""
        if self.loss_scale is None:
            return list(gradients)
        self._traced.is_unscaled_by_step = True
        factor = 1 / self.loss_scale.scale
        return [g if g is None else scaled(factor, g) for g in gradients]

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> None:
        given = list(grads_and_vars)
        pairs = self._thawed([pair for pair in given if pair[0] is not None])
        self._traced.is_used = True
        if not pairs and self._traced.frozen and not self._thawed(given):
            return  # This is one of several optimizers, and its whole part is frozen.
        if not pairs:
            raise ConfigError("The loss has no gradient for any of the trainable variables.")
        if self._share is not None:
            pairs = times(self._share, pairs)
        if self._rules.accumulation_steps == 1:
            self._update(pairs)
            return
        for gradient, variable in pairs:
            if id(variable) in self._updated:
                raise ConfigError(
                    f"train_step updates {variable.name} twice, which accumulation would merge "
                    "into one update. Set Solver.accumulation_steps = 1.",
                    setting="Solver.accumulation_steps",
                )
            self._updated.add(id(variable))
            self._sum_for(variable).assign_add(tf.convert_to_tensor(gradient))

    def apply(self, grads: Iterable[Any], trainable_variables: Sequence[Any] = ()) -> None:
        variables = trainable_variables or self._model.trainable_variables
        self.apply_gradients(zip(grads, variables, strict=True))

    def minimize(self, loss: Any, var_list: Sequence[Any], tape: Any = None) -> None:
        with tape or tf.GradientTape() as tape:
            target = self.scale_loss(loss() if callable(loss) else loss)
        self.apply(tape.gradient(target, var_list), var_list)

    def for_microbatch(self, share: Any) -> "Updater":
        """A view for a piece that holds `share` of the global batch. None is all of it."""
        view = copy.copy(self)
        view._share, view._updated = share, set()
        return view

    def leave_alone(self, variables: Iterable[tf.Variable]) -> None:
        """From the next trace on it drops their gradients, which then are never computed."""
        self._traced.frozen = set(map(id, variables))

    def only_calling(self, function: Callable[[Any], None]) -> "Updater":
        """A view that hands its gradients to `function`, and scales no loss.

        TensorFlow never computes those that it drops.
        """
        view = copy.copy(self)
        view.loss_scale = None
        vars(view)["apply_gradients"] = function
        return view

    def apply_accumulated(self) -> None:
        pairs = [(total.read_value(), variable) for total, variable in self._traced.sums.values()]
        if pairs := self._thawed(pairs):
            self._update(pairs)
        for total in self.accumulators:
            total.assign(tf.zeros(total.shape, total.dtype))

    @property
    def accumulators(self) -> list[tf.Variable]:
        """They are zero between steps, so no checkpoint needs them."""
        return [total for total, _ in self._traced.sums.values()]

    @property
    def is_used(self) -> bool:
        return self._traced.is_used

    @property
    def lacks_scaling(self) -> bool:
        return self.loss_scale is not None and not self._traced.is_scaled

    def _thawed(self, pairs: Pairs) -> Pairs:
        return [pair for pair in pairs if id(tf_variable(pair[1])) not in self._traced.frozen]

    def _sum_for(self, variable: Any) -> tf.Variable:
        if id(variable) not in self._traced.sums:
            with tf.init_scope():
                total = tf.Variable(
                    lambda: tf.zeros(variable.shape, variable.dtype),
                    trainable=False,
                    name=UNSHARED,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.SUM,
                )
            self._traced.sums[id(variable)] = (total, variable)
        return self._traced.sums[id(variable)][0]

    def _update(self, pairs: Pairs) -> None:
        """Takes gradients whose sum over the replicas is the whole batch's."""
        rules, context = self._rules, tf.distribute.get_replica_context()
        replicas = context.num_replicas_in_sync
        if self.loss_scale and self._traced.is_scaled and not self._traced.is_unscaled_by_step:
            pairs = times(1 / self.loss_scale.scale, pairs)
        if decay := rules.weight_decay / replicas:
            pairs = [(g + decay * v if is_kernel(v) else g, v) for g, v in pairs]
        if self._norm:
            self._norm.add([gradient for gradient, _ in pairs])
        if rules.clip_norm or (
            replicas > 1 and keras_compat.clips_each_replica(self.keras_optimizer)
        ):
            gradients = context.all_reduce("SUM", [gradient for gradient, _ in pairs])
            if rules.clip_norm:
                gradients = list(map(without_repeats, gradients))
                gradients, _ = tf.clip_by_global_norm(gradients, rules.clip_norm)
            pairs = [(g, v) for g, (_, v) in zip(gradients, pairs, strict=True)]
            if replicas > 1:  # The Keras optimizer clips each replica's, and sums them again.
                pairs = times(tf.equal(context.replica_id_in_sync_group, 0), pairs)
        if factor := getattr(self.keras_optimizer, "loss_scale_factor", None):
            pairs = times(factor, pairs)  # It divides by this, whether or not the loss was scaled.
        gradients, variables = (list(each) for each in zip(*pairs, strict=True))
        keras_compat.build_optimizer(self.keras_optimizer, variables)
        if self.loss_scale or rules.adamw_weight_decay or rules.backbone_multiplier != 1:
            norm = tf.linalg.global_norm(gradients) if self.loss_scale else None
            context.merge_call(
                lambda strategy, *rest: self._update_all_replicas(strategy, variables, *rest),
                args=(gradients, norm),
            )
        else:
            sparse_updates.apply_gradients(self.keras_optimizer, pairs)

    def _update_all_replicas(
        self, strategy: tf.distribute.Strategy, variables: list[Any], gradients: Any, norm: Any
    ) -> None:
        update, multiplier = strategy.extended.update, self._rules.backbone_multiplier

        def apply() -> None:
            backbone = self._backbone_among(variables)
            before = [update(each, lambda copy: copy.read_value()) for each in backbone]
            if decay := self._rules.adamw_weight_decay:
                shrink = decay * keras_compat.learning_rate(self.keras_optimizer)
                for kernel in map(tf_variable, filter(is_kernel, variables)):
                    update(kernel, lambda copy: copy.assign_sub(copy * tf.cast(shrink, copy.dtype)))
            strategy.extended.call_for_each_replica(self._apply_on_replica, (gradients, variables))
            # Scaling the finished update scales the rate, for any optimizer, with no second one.
            for variable, old in zip(backbone, before, strict=True):
                update(
                    variable, lambda new, old: new.assign(old + multiplier * (new - old)), (old,)
                )

        if self.loss_scale is None:
            apply()
        else:
            is_finite = tf.math.is_finite(strategy.reduce("SUM", norm, axis=None))
            tf.cond(self.loss_scale.adapt(is_finite), apply, lambda: None)

    def _apply_on_replica(self, gradients: list[Any], variables: list[Any]) -> None:
        pairs = list(zip(gradients, variables, strict=True))
        sparse_updates.apply_gradients(self.keras_optimizer, pairs)

    def _backbone_among(self, variables: list[Any]) -> list[tf.Variable]:
        if self._rules.backbone_multiplier == 1:
            return []
        backbone = {id(tf_variable(variable)) for variable in self._backbone()}
        if not backbone:
            raise ConfigError(
                "Solver.backbone_learning_rate_multiplier needs a Task whose "
                "backbone_variables(model) returns the backbone's variables.",
                setting="Solver.backbone_learning_rate_multiplier",
            )
        return [each for each in map(tf_variable, variables) if id(each) in backbone]


def is_kernel(variable: Any) -> bool:
    return "kernel" in variable.name.rpartition("/")[2]
