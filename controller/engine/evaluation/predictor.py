"""A model's outputs for each example of a split, and that example's own loss."""

import logging
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import tf_variable
from controller.engine import microbatches
from controller.engine.parts import ModelParts
from controller.engine.rollback import Rollback
from controller.errors import ConfigError
from controller.solver import steps, weighted
from controller.support.messages import describe_failure
from controller.task import Task, overrides

_log = logging.getLogger("epicycle")


class Predictor:
    """`function` takes a batch, and returns a dict of "outputs" and, with labels, "loss".

    Args:
      usual_spec: That of a labelled split, to tell labels from a second feature.
    """

    def __init__(self, task: Task, model: Any, spec: Any, usual_spec: Any) -> None:
        self._task, self._model = task, model
        self._has_labels = steps.has_labels(spec) and not _is_features_alone(spec, usual_spec)
        self._is_whole = not steps.has_labels(usual_spec) and _is_alike(spec, usual_spec)
        self._has_own_step = overrides(task, "validation_step")
        with tf.summary.record_if(False):
            self.function = tf.function(self._trace, autograph=False).get_concrete_function(spec)
        self.rollback = Rollback(self.function, zeroed=keras_compat.recurrent_states(model))

    def _trace(self, batch: Any) -> dict[str, Any]:
        logs: Mapping[str, Any] = {}
        runs_own_step = self._has_own_step and (self._has_labels or self._is_whole)
        if runs_own_step:
            logs = self._own_step(batch)
        outputs = logs["outputs"] if "outputs" in logs else self._call_model(batch)
        found = {"outputs": steps.for_serving(outputs)}
        if runs_own_step and "loss" in logs:
            found |= self._own_losses(batch)
        elif self._has_labels and not self._has_own_step:
            found["loss"] = self._losses(batch, outputs)
        return found

    def _own_step(self, batch: Any) -> Mapping[str, Any]:
        return tf_private.with_autograph(self._task.validation_step)(batch, self._model)

    def _own_losses(self, batch: Any) -> dict[str, tf.Tensor]:
        """Empty, with a warning, if the step cannot take one example."""
        if keras_compat.recurrent_states(self._model):
            return _no_loss("a stateful RNN cannot take an example apart from its batch")
        if size := keras_compat.fixed_batch_size(self._model):
            return _no_loss(
                f"the model was built for batches of {size}. If it can take any size, begin it "
                "with an Input that has no batch_size"
            )
        spec = microbatches.spec_of(microbatches.rows(batch, 0, 1))
        loss_of = tf.function(lambda one: self._own_step(one)["loss"], autograph=False)
        try:
            with tf.init_scope():
                step = loss_of.get_concrete_function(spec)
        except Exception as error:
            return _no_loss(f"the step fails on a batch of one: {describe_failure(error)}")
        # Keras's test_step, and any written like it, returns a metric's mean of the losses so far.
        sums = [tf_variable(each) for metric in self._model.metrics for each in metric.variables]
        sums += ModelParts(self._model, self._task).of_metrics().values()
        rollback = Rollback(step, zeroed=sums)

        def afresh(one: Any) -> tf.Tensor:
            with rollback.undoing():
                return step(one)

        return {"loss": _for_each_example(batch, afresh)}

    def _call_model(self, batch: Any) -> Any:
        name = type(self._task).__name__
        if self._has_own_step:
            _log.warning(
                "%s.validation_step gives no 'outputs' for this split, so the model is called on "
                "the features as build_inputs yields them.",
                name,
            )
        is_wrapped = self._has_labels or (isinstance(batch, tuple) and len(batch) == 1)
        try:
            outputs = steps.call_model(
                self._model, batch[0] if is_wrapped else batch, training=False
            )
        except NotImplementedError as error:
            raise ConfigError(
                f"The model has no call. To predict, return 'outputs' from {name}.validation_step."
            ) from error
        return steps.in_full_precision(outputs)

    def _losses(self, batch: Any, outputs: Any) -> tf.Tensor:
        """Without the model's penalties, and without a weight that is the whole example's."""
        _, labels, weights = steps.split_inputs(batch)
        labels = weighted.with_absent_labels_cleared(labels, weights)
        weights = tf.nest.map_structure(
            lambda each: each if each is None or each.shape.rank != 1 else tf.sign(each), weights
        )

        def loss_of(example: Any) -> tf.Tensor:
            labels, outputs, weights, masks = example
            for output, mask in zip(tf.nest.flatten(outputs), masks, strict=True):
                keras_private.set_mask(output, mask)
            losses = tf_private.with_autograph(self._task.build_losses)(labels, outputs)
            losses = losses if isinstance(losses, Mapping) else {"loss": losses}
            return self._task.solver.weigh_losses(losses, weights, outputs)["loss"]

        masks = list(map(keras_private.mask_of, tf.nest.flatten(outputs)))
        return _for_each_example((labels, outputs, weights, masks), loss_of)


def _no_loss(why: str) -> dict[str, tf.Tensor]:
    _log.warning("The predictions have no loss, since %s.", why)
    return {}


def _for_each_example(batch: Any, loss_of: Any) -> tf.Tensor:
    """A batch of one at a time, so that any reduction of the Task's gives that example's loss."""
    return tf.map_fn(
        lambda row: tf.cast(loss_of(microbatches.rows(batch, row, 1)), tf.float32),
        tf.range(steps.count_examples(batch)),
        fn_output_signature=tf.TensorSpec([], tf.float32),
        parallel_iterations=1,
    )


def _is_features_alone(spec: Any, usual_spec: Any) -> bool:
    return steps.has_labels(usual_spec) and _is_alike(spec, usual_spec[0])


def _is_alike(first: Any, second: Any) -> bool:
    return len(tf.nest.flatten(first)) == len(tf.nest.flatten(second))
