"""The Predictor of a model that runs eagerly."""

import dataclasses

import numpy as np
import tensorflow as tf

from controller.compat import keras_private
from controller.engine.eager.function import EagerFunction
from controller.engine.eager.tracer import EagerTracer
from controller.engine.evaluation.predictor import Predictor
from controller.engine.inputs.reader import Reader
from controller.engine.parts import ModelParts
from controller.engine.tracer import Argument, Surroundings
from controller.task import Task
from controller.types import Batch, BatchSpec, ConcreteFunction, Model, Nest


class EagerPredictor(Predictor):
    """Calls the Task's code for each batch, and for each example's loss.

    Args:
      batches: Those to predict for.
      usual: A reader of a labelled split.
    """

    def __init__(
        self, *, task: Task, model: Model, batches: Reader, usual: Reader, tracer: EagerTracer
    ) -> None:
        self._batches = batches
        self._usual = usual
        self._tracer = tracer
        self._calls = 0
        super().__init__(task, model, batches.spec, usual.spec)

    def _make_function(self, spec: BatchSpec) -> EagerFunction:
        function = self._tracer.trace(self._trace, Argument.batch_of(self._batches))
        surroundings = Surroundings(
            settings=lambda: tf.summary.record_if(False),
            draws=tf.random.Generator.from_seed(0),
            seed=0,
            position=self._count_call,
            may_write=ModelParts(self._model, self._task).variables.values,
        )
        function = self._tracer.within(function, surroundings)
        input_specs = [leaf for leaf in tf.nest.flatten(spec) if leaf is not None]
        if all(leaf.shape[1:].is_fully_defined() for leaf in input_specs if leaf.shape.rank):
            return function
        # One batch cannot show which sizes of the outputs follow those of the inputs.
        outputs = tf.nest.map_structure(_of_any_size, function.structured_outputs)
        return dataclasses.replace(function, structured_outputs=outputs)

    def _count_call(self) -> int:
        self._calls += 1
        return self._calls

    def _trace_loss_of(self, example: Batch) -> ConcreteFunction:
        return self._tracer.trace(self._own_loss, Argument.like(example))

    def _step_changes_features(self) -> bool:
        batch = self._usual.sample
        with keras_private.recording_inputs(self._model) as calls:
            self._tracer.try_out(lambda: self._own_step(batch))
        return bool(calls) and not any(_is_plain_call(batch, *call) for call in calls)


def _of_any_size(spec: tf.TypeSpec | None) -> tf.TypeSpec | None:
    return None if spec is None else tf.TensorSpec([None] * spec.shape.rank, spec.dtype)


def _is_plain_call(batch: Batch, features: Nest, *others: Nest) -> bool:
    """Returns whether the only tensors are features as they are given, but for type and shape."""
    if any(map(tf.is_tensor, tf.nest.flatten(others))):
        return False
    given = _tensors_in(batch)
    return all(any(_is_cast_of(leaf, tensor) for leaf in given) for tensor in _tensors_in(features))


def _tensors_in(nest: Nest) -> list[tf.Tensor]:
    return list(filter(tf.is_tensor, tf.nest.flatten(nest, expand_composites=True)))


def _is_cast_of(original: tf.Tensor, tensor: tf.Tensor) -> bool:
    if tf.string not in (original.dtype, tensor.dtype):
        original = tf.cast(original, tensor.dtype)
    return np.asarray(original).ravel().tolist() == np.asarray(tensor).ravel().tolist()
