"""A KerasTask's step: the model applies its own optimizers, and reports as it does in `fit`."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import handles_of, tf_variable
from controller.engine import microbatches
from controller.engine.inputs.reader import PassReader, TrainingReader
from controller.engine.step import merging, model_metrics
from controller.engine.step.factory import StepFactory
from controller.engine.step.first_steps import History
from controller.engine.step.metric_accumulator import MetricAccumulator, require_logs
from controller.engine.step.train_step import (
    GivenOptimizer,
    StepOptimizers,
    TaskFunction,
    TrainStep,
)
from controller.engine.step.validation_step import ValidationStep
from controller.errors import ConfigError
from controller.runners.base import MAX_CELLS
from controller.solver import steps
from controller.solver.solver import NO_RULES
from controller.types import Batch, ConcreteFunction, Logs, Metric, Model, Optimizer


class KerasMetricAccumulator(MetricAccumulator):
    """Reports the model's metrics if the step's logs are those, and else the last step's logs.

    Its totals are the steps, the examples, and the last value of each of `names`.
    """

    def __init__(self, model: Any, *, sees_one_loss: bool = False) -> None:
        super().__init__([])
        self._model, self._are_metrics, self._sees_one_loss = model, False, sees_one_loss
        self._hidden: list[Any] = []

    def add(
        self, logs: Any, ratios: Sequence[Any], examples: Any, opens_step: Any = True, **_: Any
    ) -> dict[str, tf.Tensor]:
        """Returns as "loss" the sum of all losses, which the trainer checks for NaN."""
        require_logs(logs)
        self._are_metrics = set(logs) == set(self._model.get_metrics_result())
        values = {k: v for k, v in _numbers_in(logs) if "loss" in k or not self._are_metrics}
        self.names = [
            "/".join(map(str, [name, *index]))
            for name, value in values.items()
            for index in np.ndindex(*value.shape)
        ]
        if not self._is_sized:
            self._is_sized = True
            with tf.init_scope():
                self._totals.assign(tf.zeros(2 + len(self.names), tf.float64))
        counts = self._totals[:2] + [tf.cast(each, tf.float64) for each in (opens_step, examples)]
        self._totals.assign(tf.concat([counts, *(tf.reshape(v, [-1]) for v in values.values())], 0))
        losses = [
            v for k, v in values.items() if k == "loss" or ("loss" in k and "loss" not in values)
        ]
        return {"loss": tf.add_n([tf.constant(0, tf.float64), *map(tf.reduce_sum, losses)])}

    def around(self, step: Any, model: Any, *, is_replicated: bool = False) -> Any:
        if is_replicated:  # Keras 3 would add each replica's copy of the total to the others.
            return super().around(step, model, is_replicated=True)
        self.of_model = model_metrics.updated_by(step, model)
        # Keras's own step only adds to its running loss, so that may be hidden from it.
        self._hidden = [
            each for each in self.of_model if each.name == "loss" and self._sees_one_loss
        ]
        return model_metrics.seeing_one_batch(step, self._hidden)

    def why_unmergeable(self, step: Any, whole_variable: Any) -> str | None:
        if not self._are_metrics:
            return "test_step's logs are not the model's metrics, so they are the last batch's"
        return merging.why_unmergeable(step, whole_variable, unread=[self._totals])

    def reset(self) -> None:
        self._totals.assign(tf.zeros_like(self._totals))
        self._model.reset_metrics()

    def means(self) -> dict[str, float]:
        _, examples, *last = self._totals.numpy().tolist()
        means = dict(zip(self.names, last, strict=True)) if examples else {}
        return means | {each.name: float(each.result()) for each in self._hidden if examples}

    def results(self) -> dict[str, float]:
        return (
            self.flattened(self._model.get_metrics_result()) if self._are_metrics else self.means()
        )


def call_as_fit_does(step: Callable[[Any], Any], batch: Any, first_batch: Any, model: Any) -> Any:
    """Keras 3 traces a step for the first batch's size, and again for any size.

    It weighs the loss of each of several outputs by the size that the trace knows, or else by 1.
    """
    has_several = steps.has_labels(batch) and len(tf.nest.flatten(batch[1])) > 1
    is_alone = tf.distribute.get_strategy().num_replicas_in_sync == 1
    if microbatches.static_size(batch) or not (
        has_several and is_alone and keras_compat.is_keras3(model)
    ):
        return step(batch)
    with tf.init_scope():
        size = int(steps.count_examples(first_batch))

    def sized(leaf: Any) -> Any:
        if not isinstance(leaf, tf.Tensor | tf.SparseTensor) or not leaf.shape.rank:
            return leaf
        if isinstance(leaf, tf.Tensor):
            return tf.gather(leaf, list(range(size)))  # ensure_shape would bind both branches.
        copy = tf.SparseTensor(leaf.indices, leaf.values, leaf.dense_shape)
        copy.set_shape([size, *leaf.shape[1:]])
        return copy

    return tf.cond(
        tf.equal(steps.count_examples(batch), size),
        lambda: step(tf.nest.map_structure(sized, batch)),
        lambda: step(batch),
    )


class KerasStep(TrainStep):
    """A step in which the model's own `train_step` applies its own optimizers."""

    @property
    def metrics(self) -> Sequence[Metric]:
        return self._model.metrics

    @property
    def is_stock(self) -> bool:
        return keras_compat.has_stock_train_step(self._model)

    @property
    def gives_own_loss(self) -> bool:
        """A `train_step` of the user's returns a metric's running mean."""
        return self.is_stock

    def ema_decay(self) -> float | None:
        """Returns the Solver's decay. An optimizer's `use_ema` is left to Keras."""
        return self._task.solver.ema_decay

    def why_not_compiled_on_gpu(self) -> str | None:
        return "the model was compiled without it" if self._model.jit_compile is False else None

    def _task_function(self) -> TaskFunction:
        train_step = super()._task_function()

        def as_fit_does(batch: Batch, model: Model, optimizer: GivenOptimizer) -> Logs:
            return call_as_fit_does(
                lambda each: train_step(each, model, optimizer), batch, self._reader.sample, model
            )

        return as_fit_does

    def _make_accumulator(self) -> MetricAccumulator:
        return KerasMetricAccumulator(self._model, sees_one_loss=self.gives_own_loss)

    def _build_optimizers(self) -> StepOptimizers:
        if self._rules != NO_RULES:
            raise ConfigError(
                "The model applies its own optimizer, so the Solver's clipping, weight decay, "
                "backbone rate, accumulation and gradient norm cannot be used. Set the optimizer's."
            )
        optimizer = self._model.optimizer
        if self._task.solver.unfreeze_at is not None:  # It needs slots for what is frozen too.
            with self._replicas.scope():
                keras_compat.build_optimizer(optimizer, self._model.trainable_variables)
        return StepOptimizers(for_hooks=optimizer, for_task={}, updaters={}, norms={})

    def _traced_without(
        self, frozen: Collection[str], trace: Callable[..., ConcreteFunction]
    ) -> ConcreteFunction:
        with _trainable_as_compiled(self._model):
            return super()._traced_without(frozen, trace)

    def _charted_optimizers(self) -> dict[str, Optimizer]:
        used = handles_of(tf_private.variables_used_by(self.function))
        active = {
            id(each): (f"/{path.rpartition('/')[2]}", keras_compat.parts_of(each)[0])
            for path, each in self.parts.optimizers.items()
            if not used.isdisjoint(handles_of(keras_private.optimizer_variables(each)))
        }
        named = dict(active.values())
        return named if len(named) != 1 else {"": named.popitem()[1]}


class KerasStepFactory(StepFactory):
    """Makes the steps of a KerasTask."""

    def train_step(
        self,
        *,
        model: Model,
        reader: TrainingReader,
        replicas: Replicas,
        frozen: Collection[str],
        history: History,
    ) -> TrainStep:
        # It has no history, since a script that thaws a layer compiles a new optimizer.
        return KerasStep(
            task=self.task,
            model=model,
            reader=reader,
            replicas=replicas,
            frozen=frozen,
            history=History(),
        )

    def validation_step(self, model: Model, reader: PassReader) -> ValidationStep:
        first_batch = reader.sample

        def score(batch: Batch) -> Logs:
            return tf_private.with_autograph(self.task.validation_step)(batch, model)

        return ValidationStep(
            call=lambda batch: (call_as_fit_does(score, batch, first_batch, model), []),
            accumulator=KerasMetricAccumulator(model),
            list_metrics=lambda: model.metrics,
            list_reset_variables=lambda: [
                tf_variable(each) for metric in model.metrics for each in metric.variables
            ],
        )


@contextlib.contextmanager
def _trainable_as_compiled(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        for layer, was_trainable in keras_private.trainable_as_compiled(model):
            cleanup.callback(keras_private.set_trainable_alone, layer, layer.trainable)
            keras_private.set_trainable_alone(layer, was_trainable)
        yield


def _numbers_in(logs: Mapping[str, Any]) -> Iterator[tuple[str, tf.Tensor]]:
    for name, value in sorted(logs.items()):
        if isinstance(value, Mapping):
            yield from _numbers_in(value)
            continue
        tensor = tf.convert_to_tensor("" if value is None else tf_variable(value))
        if tensor.dtype != tf.string and 0 < (tensor.shape.num_elements() or 0) <= MAX_CELLS:
            yield name, tf.cast(tensor, tf.float64)
