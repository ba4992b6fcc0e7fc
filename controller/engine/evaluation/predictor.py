"""Computes a model's outputs for each example of a split, and that example's own loss."""

import logging
from collections.abc import Callable, Mapping

import tensorflow as tf

from controller.cluster import devices
from controller.compat import keras_compat, keras_private, lookups, tf_private
from controller.compat.variables import tf_variable
from controller.engine import microbatches
from controller.engine.parts import ModelParts
from controller.engine.rollback import Rollback
from controller.errors import ConfigError
from controller.solver import steps, weighted
from controller.support.messages import describe_failure
from controller.task import Task, overrides
from controller.types import Batch, BatchSpec, ConcreteFunction, Logs, Model, Nest

_log = logging.getLogger("epicycle")

_KEEPING_VALUES = ("Identity", "Cast", "EnsureShape", "ExpandDims")

_LossOf = Callable[[Batch], tf.Tensor]


class Predictor:
    """Traces the function that predicts for a batch.

    Args:
      spec: That of the batches to predict for.
      usual_spec: That of a labelled split, to tell labels from a second feature.

    Attributes:
      function: Takes a batch, and returns a dict of "outputs" and, with labels, "loss".
      rollback: Undoes what `function` writes.
    """

    def __init__(self, task: Task, model: Model, spec: BatchSpec, usual_spec: BatchSpec) -> None:
        self._task = task
        self._model = model
        self._usual_spec = usual_spec
        self._has_labels = steps.has_labels(spec) and not _is_features_alone(spec, usual_spec)
        needs_no_labels = not steps.has_labels(usual_spec) and _is_alike(spec, usual_spec)
        self._has_own_step = overrides(task, "validation_step")
        self._runs_own_step = self._has_own_step and (self._has_labels or needs_no_labels)
        self._has_checked_features = False
        self._has_tried_one_example = False
        self._loss_of_example: _LossOf | None = None
        with tf.summary.record_if(False):
            self.function = self._make_function(spec)
        self.rollback = Rollback(self.function, zeroed=keras_compat.recurrent_states(model))

    def _make_function(self, spec: BatchSpec) -> ConcreteFunction:
        return tf.function(self._trace, autograph=False).get_concrete_function(spec)

    def _trace(self, batch: Batch) -> dict[str, Nest]:
        logs = self._own_step(batch) if self._runs_own_step else {}
        if "outputs" in logs:
            outputs = logs["outputs"]
        else:
            self._require_plain_features()
            outputs = self._call_model(batch)
        results = {"outputs": steps.for_serving(outputs)}
        if "loss" in logs:
            results |= self._losses_from_own_step(batch)
        elif self._has_labels and not self._has_own_step:
            results["loss"] = self._losses_from_outputs(batch, outputs)
        if not devices.is_on_cpu():
            lookups.refuse_out_of_range(results)
        return results

    def _require_plain_features(self) -> None:
        """Refuses to call the model directly, if it was scored on what the step made of a batch."""
        # What a model's own test_step does to a batch is not for predicting, as in Keras.
        if not (self._has_own_step and keras_compat.has_stock_test_step(self._model)):
            return
        if not self._has_checked_features and self._step_changes_features():
            raise ConfigError(
                f"{type(self._task).__name__}.validation_step changes the features, or gives "
                "the model more. To predict, have it return 'outputs', and give a split "
                "without labels made-up ones."
            )
        self._has_checked_features = True

    def _step_changes_features(self) -> bool:
        """Returns whether the Task's step calls the model, and never on the features alone."""

        def step(batch: Batch) -> None:
            self._own_step(batch)

        with keras_private.recording_inputs(self._model) as calls, tf.init_scope():
            tf.function(step, autograph=False).get_concrete_function(self._usual_spec)
        return bool(calls) and not any(_is_plain_call(*call) for call in calls)

    def _own_step(self, batch: Batch) -> Logs:
        return tf_private.with_autograph(self._task.validation_step)(batch, self._model)

    def _own_loss(self, batch: Batch) -> tf.Tensor:
        return self._own_step(batch)["loss"]

    def _losses_from_own_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Returns each example's "loss". If the step cannot take one example, it only warns."""
        if not self._has_tried_one_example:
            self._has_tried_one_example = True
            self._loss_of_example = self._make_loss_of_example(batch)
        if self._loss_of_example is None:
            return {}
        return {"loss": _for_each_example(batch, self._loss_of_example)}

    def _make_loss_of_example(self, batch: Batch) -> _LossOf | None:
        """Returns a function of a batch of one, or warns why there is none."""
        if keras_compat.recurrent_states(self._model):
            _warn_of_no_loss("a stateful RNN cannot take an example apart from its batch")
            return None
        if size := keras_compat.fixed_batch_size(self._model):
            _warn_of_no_loss(
                f"the model was built for batches of {size}. If it can take any size, begin it "
                "with an Input that has no batch_size"
            )
            return None
        example = microbatches.rows(batch, 0, 1)
        try:
            step = self._trace_loss_of(example)
        except Exception as error:
            _warn_of_no_loss(f"the step fails on a batch of one: {describe_failure(error)}")
            return None
        # Keras's test_step, and any written like it, returns a metric's mean of the losses so far.
        sums = [tf_variable(total) for metric in self._model.metrics for total in metric.variables]
        sums += ModelParts(self._model, self._task).of_metrics().values()
        rollback = Rollback(step, zeroed=sums)

        def loss_from_zeroed_sums(example: Batch) -> tf.Tensor:
            with rollback.undoing():
                return step(example)

        return loss_from_zeroed_sums

    def _trace_loss_of(self, example: Batch) -> ConcreteFunction:
        spec = microbatches.spec_of(example)
        with tf.init_scope():
            return tf.function(self._own_loss, autograph=False).get_concrete_function(spec)

    def _call_model(self, batch: Batch) -> Nest:
        name = type(self._task).__name__
        is_wrapped = self._has_labels or (isinstance(batch, tuple) and len(batch) == 1)
        features = batch[0] if is_wrapped else batch
        try:
            outputs = steps.call_model(self._model, features, training=False)
        except NotImplementedError as error:
            raise ConfigError(
                f"The model has no call. To predict, return 'outputs' from {name}.validation_step."
            ) from error
        return steps.in_full_precision(outputs)

    def _losses_from_outputs(self, batch: Batch, outputs: Nest) -> tf.Tensor:
        """Returns each example's loss, without the model's penalties or the example's weight."""
        _, labels, weights = steps.split_inputs(batch)
        labels = weighted.with_absent_labels_cleared(labels, weights)
        weights = tf.nest.map_structure(_without_example_weight, weights)

        def loss_of(example: Batch) -> tf.Tensor:
            labels, outputs, weights, masks = example
            for output, mask in zip(tf.nest.flatten(outputs), masks, strict=True):
                keras_private.set_mask(output, mask)
            losses = tf_private.with_autograph(self._task.build_losses)(labels, outputs)
            if not isinstance(losses, Mapping):
                losses = {"loss": losses}
            return self._task.solver.weigh_losses(losses, weights, outputs)["loss"]

        masks = list(map(keras_private.mask_of, tf.nest.flatten(outputs)))
        return _for_each_example((labels, outputs, weights, masks), loss_of)


def _is_plain_call(features: Nest, *others: Nest) -> bool:
    """Returns whether the only tensors are features as they are given, but for type and shape."""
    if any(map(tf.is_symbolic_tensor, tf.nest.flatten(others))):
        return False
    for tensor in filter(tf.is_symbolic_tensor, tf.nest.flatten(features, expand_composites=True)):
        op = tensor.op
        while op.type in _KEEPING_VALUES:
            op = op.inputs[0].op
        if op.type != "Placeholder":
            return False
    return True


def _warn_of_no_loss(why: str) -> None:
    _log.warning("The predictions have no loss, since %s.", why)


def _without_example_weight(weights: tf.Tensor | None) -> tf.Tensor | None:
    """Keeps only the sign of a weight that is a whole example's. Finer weights stay as they are."""
    if weights is None or weights.shape.rank != 1:
        return weights
    return tf.sign(weights)


def _for_each_example(batch: Batch, loss_of: _LossOf) -> tf.Tensor:
    """Calls `loss_of` on batches of one, so that any reduction gives that example's loss."""
    return tf.map_fn(
        lambda row: tf.cast(loss_of(microbatches.rows(batch, row, 1)), tf.float32),
        tf.range(steps.count_examples(batch)),
        fn_output_signature=tf.TensorSpec([], tf.float32),
        parallel_iterations=1,
    )


def _is_features_alone(spec: BatchSpec, usual_spec: BatchSpec) -> bool:
    """Returns whether a batch that seems to have labels is only several features."""
    return steps.has_labels(usual_spec) and _is_alike(spec, usual_spec[0])


def _is_alike(first: BatchSpec, second: BatchSpec) -> bool:
    """Returns whether two specs have as many tensors."""
    return len(tf.nest.flatten(first)) == len(tf.nest.flatten(second))
