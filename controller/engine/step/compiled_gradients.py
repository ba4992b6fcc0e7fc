"""The default training step, with each replica's forward pass and gradients compiled by XLA.

The update stays outside, since XLA cannot compile the meeting of replicas.
"""

import math
from typing import Any

import tensorflow as tf

from controller.compat import graphs, keras_private, lookups, tf_private
from controller.compat.variables import handles_of
from controller.engine import microbatches
from controller.engine.parts import ModelParts
from controller.engine.step import compilation
from controller.solver import steps

REPLICAS_MEET = "the replicas meet within the forward pass, as in synchronised batch norm"


class CompiledGradients:
    """Stands in for `Task.train_step` while a step is traced."""

    def __init__(self, parts: ModelParts) -> None:
        self._task = parts.task
        # Such as batch norm's statistics. Each replica updates its own, and they are pooled after.
        self._pooled = [
            each
            for each in parts.variables.values()
            if isinstance(each, tf.distribute.DistributedValues) and not each.trainable
            if each.aggregation == tf.VariableAggregation.MEAN
        ]
        self._first_trace: Any = None

    def __call__(self, piece: Any, model: Any, optimizer: Any) -> dict[str, Any]:
        def compute(piece: Any) -> tuple[Any, ...]:
            logs, gradients = steps.logs_and_gradients(self._task, piece, model, optimizer)
            if compilation.is_on_cpu():
                is_in_range = lookups.ids_are_in_range(logs["loss"])
                logs["loss"] = tf.where(is_in_range, logs["loss"], math.nan)
            masks = list(map(keras_private.mask_of, tf.nest.flatten(logs["outputs"])))
            return logs, gradients, masks

        with tf_private.updated_apart(self._pooled):
            function = compilation.compiled(compute).get_concrete_function(
                microbatches.spec_of(piece)
            )
        self._first_trace = self._first_trace or function
        logs, gradients, masks = function(piece)
        for output, mask in zip(tf.nest.flatten(logs["outputs"]), masks, strict=True):
            keras_private.set_mask(output, mask)
        written = handles_of(tf_private.variables_used_by(function, written=True))
        for each in self._pooled:
            if written & handles_of([each]):
                each.assign(each.read_value())
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return logs

    def why_uncompilable(self, piece: Any) -> str | None:
        if any(op.startswith("Collective") for op in graphs.ops_in(self._first_trace)):
            return REPLICAS_MEET
        return compilation.why_uncompilable(self._first_trace, piece)
