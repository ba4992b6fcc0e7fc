"""The default training step, with each replica's forward pass and gradients compiled by XLA.

The update stays outside, since XLA cannot compile the all-reduce across replicas.
"""

import math
from typing import cast

import tensorflow as tf

from controller.cluster import devices
from controller.compat import graphs, keras_private, lookups, tf_private
from controller.compat.variables import handles_of
from controller.engine import microbatches
from controller.engine.parts import ModelParts
from controller.engine.step import compilation
from controller.engine.step.train_step import GivenOptimizer
from controller.solver import steps
from controller.solver.updater import Updater
from controller.types import Batch, ConcreteFunction, Logs, Model, Nest

REPLICAS_MEET = "the replicas meet within the forward pass, as in synchronised batch norm"


class CompiledGradients:
    """Stands in for `Task.train_step` while a step is traced."""

    def __init__(self, parts: ModelParts) -> None:
        self._task = parts.task
        self._pooled = [variable for variable in parts.variables.values() if _is_pooled(variable)]
        self._first_trace: ConcreteFunction | None = None
        self._unmirrored: list[tf.Variable] = []

    def __call__(self, microbatch: Batch, model: Model, optimizer: GivenOptimizer) -> Logs:
        def compute(microbatch: Batch) -> tuple[Logs, Nest, Nest]:
            logs, gradients = steps.logs_and_gradients(self._task, microbatch, model, optimizer)
            if devices.is_on_cpu():  # On a GPU, the step's own check sees into this function.
                is_in_range = lookups.ids_are_in_range(logs["loss"])
                logs["loss"] = tf.where(is_in_range, logs["loss"], math.nan)
            # A mask is an attribute of its tensor, which the function's results would not have.
            masks = list(map(keras_private.mask_of, tf.nest.flatten(logs["outputs"])))
            return logs, gradients, masks

        with tf_private.updated_apart(self._pooled):
            spec = microbatches.spec_of(microbatch)
            function = compilation.compiled(compute).get_concrete_function(spec)
        if self._first_trace is None:
            self._first_trace = function
        self._unmirrored += _variables_elsewhere(function)
        logs, gradients, masks = function(microbatch)
        for output, mask in zip(tf.nest.flatten(logs["outputs"]), masks, strict=True):
            keras_private.set_mask(output, mask)
        self._pool_variables_written_by(function)
        updater = cast(Updater, optimizer)  # The default step takes a lone optimizer.
        updater.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return logs

    def why_uncompilable(self, microbatch: Batch) -> str | None:
        """Returns why XLA cannot compile what has been traced, or None if it can."""
        if any(op.startswith("Collective") for op in graphs.ops_in(self._first_trace)):
            return REPLICAS_MEET
        if self._unmirrored:
            name = self._unmirrored[0].name.partition(":")[0]
            return f"the variable {name!r} is not mirrored, and it cannot reach another device's"
        return compilation.why_uncompilable(self._first_trace, microbatch)

    def _pool_variables_written_by(self, function: ConcreteFunction) -> None:
        written = handles_of(tf_private.variables_used_by(function, written=True))
        for variable in self._pooled:
            if written & handles_of([variable]):
                variable.assign(variable.read_value())  # An assignment averages the replicas.


def _variables_elsewhere(function: ConcreteFunction) -> list[tf.Variable]:
    """Returns a function's variables that are not on the device of the replica being traced."""
    here = devices.short_name(tf.constant(0).device)
    used = tf_private.variables_used_by(function)
    return [variable for variable in used if devices.short_name(variable.handle.device) != here]


def _is_pooled(variable: tf.Variable) -> bool:
    """Returns whether each replica updates its own copy, to be averaged after, as in batch norm."""
    return (
        isinstance(variable, tf.distribute.DistributedValues)
        and not variable.trainable
        and variable.aggregation == tf.VariableAggregation.MEAN
    )
