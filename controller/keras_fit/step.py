"""A KerasTask's step: the model applies its own optimizers, and reports as it does in `fit`."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.compat import graphs, keras_compat, keras_private, optimizers_private, tf_private
from controller.compat.variables import VariableNamer, handles_of, tf_variable
from controller.engine import microbatches
from controller.engine.inputs.reader import PassReader, TrainingReader
from controller.engine.kernels.choice import Kernels
from controller.engine.step import merging, model_metrics
from controller.engine.step.factory import StepFactory
from controller.engine.step.first_steps import FreezeHistory
from controller.engine.step.metric_accumulator import MetricAccumulator, require_logs
from controller.engine.step.train_step import (
    GivenOptimizer,
    StepOptimizers,
    TaskFunction,
    TrainStep,
)
from controller.engine.step.validation_step import ValidationStep
from controller.engine.tracer import Tracer
from controller.errors import ConfigError
from controller.runners.base import MAX_CELLS
from controller.solver import steps, weighted
from controller.solver.solver import NO_RULES
from controller.solver.weighted import Ratio
from controller.types import Batch, ConcreteFunction, Logs, Metric, Model, Nest, Optimizer

_MIN_WEIGHTS_FOR_SPEED = 1 << 15


class KerasMetricAccumulator(MetricAccumulator):
    """Reports the model's metrics if the step's logs are those, and else the last step's logs.

    Its totals are the steps, the examples, and the last value of each of `names`.

    Args:
      sees_one_loss: Whether the step is to return one batch's loss, and not the running mean.
    """

    def __init__(self, model: Model, *, sees_one_loss: bool = False) -> None:
        super().__init__([])
        self._model = model
        self._sees_one_loss = sees_one_loss
        self._logs_are_metrics = False
        self._hidden_metrics: list[Metric] = []  # The step sees only one batch's share of these.

    def add(
        self,
        logs: Logs,
        ratios: Sequence[Ratio],
        examples: tf.Tensor,
        opens_step: tf.Tensor | bool = True,
        **_: object,
    ) -> dict[str, tf.Tensor]:
        """Keeps a step's logs, and returns as "loss" all its losses, which are checked for NaN."""
        require_logs(logs)
        self._logs_are_metrics = set(logs) == set(self._model.get_metrics_result())
        values = {
            name: value
            for name, value in _numbers_in(logs)
            if "loss" in name or not self._logs_are_metrics
        }
        self.names = [cell for name, value in values.items() for cell in _cell_names(name, value)]
        if not self._is_sized:
            self._is_sized = True
            with tf.init_scope():
                self._totals.assign(tf.zeros(2 + len(self.names), tf.float64))
        counts = self._totals[:2]
        counts += [tf.cast(opens_step, tf.float64), tf.cast(examples, tf.float64)]
        cells = [tf.reshape(value, [-1]) for value in values.values()]
        self._totals.assign(tf.concat([counts, *cells], 0))

        if "loss" in values:
            losses = [values["loss"]]
        else:
            losses = [value for name, value in values.items() if "loss" in name]
        return {"loss": tf.add_n([tf.constant(0, tf.float64), *map(tf.reduce_sum, losses)])}

    def around(self, step: ConcreteFunction, model: Model, *, is_replicated: bool = False) -> Any:
        if is_replicated:  # Keras 3 would add each replica's copy of the total to the others.
            hiding = super().around(step, model, is_replicated=True)
            self._hidden_metrics = list(self.of_model)
            return hiding
        self.of_model = model_metrics.updated_by(step, model)
        if self._sees_one_loss:
            # Keras's own step only adds to its running loss, so that may be hidden from it.
            self._hidden_metrics = [metric for metric in self.of_model if metric.name == "loss"]
        return model_metrics.seeing_one_batch(step, self._hidden_metrics)

    def why_unmergeable(self, step: ConcreteFunction, whole_variable: Any) -> str | None:
        if not self._logs_are_metrics:
            return "test_step's logs are not the model's metrics, so they are the last batch's"
        return merging.why_unmergeable(step, whole_variable, unread=[self._totals])

    def reset(self) -> None:
        self._totals.assign(tf.zeros_like(self._totals))
        self._model.reset_metrics()

    def means(self) -> dict[str, float]:
        _, examples, *last_values = self._totals.numpy().tolist()
        if not examples:
            return {}
        means = dict(zip(self.names, last_values, strict=True))
        running = self.flattened({metric.name: metric.result() for metric in self._hidden_metrics})
        return means | {name: value for name, value in running.items() if name in means}

    def results(self) -> dict[str, float]:
        if self._logs_are_metrics:
            return self.flattened(self._model.get_metrics_result())
        return self.means()


def _is_traced_for_first_size(model: Model) -> bool:
    """Returns whether Keras would trace a step for the first batch's size, and again for any size.

    It does where it takes each batch in Python, which before 3.16 it never did.
    """
    release = tuple(map(int, keras.__version__.split(".")[:2]))
    return keras_compat.is_keras3(model) and release >= (3, 16) and model.steps_per_execution == 1


def _call_as_fit_does(
    step: Callable[[Batch], Logs], batch: Batch, first_batch: Batch, model: Model
) -> Logs:
    """Calls `step` so that it knows a batch's size whenever it would in Keras's `fit`.

    Keras 3 weighs the loss of each of several outputs by the size that the trace knows, or else
    by 1.
    """
    has_several_outputs = steps.has_labels(batch) and len(tf.nest.flatten(batch[1])) > 1
    is_one_replica = tf.distribute.get_strategy().num_replicas_in_sync == 1
    size_matters = has_several_outputs and is_one_replica and _is_traced_for_first_size(model)
    if microbatches.static_size(batch) or not size_matters:
        return step(batch)
    with tf.init_scope():
        size = int(steps.count_examples(first_batch))

    def with_static_size(leaf: Nest) -> Nest:
        if not isinstance(leaf, tf.Tensor | tf.SparseTensor) or not leaf.shape.rank:
            return leaf
        if isinstance(leaf, tf.Tensor):
            return tf.gather(leaf, list(range(size)))  # ensure_shape would bind both branches.
        copy = tf.SparseTensor(leaf.indices, leaf.values, leaf.dense_shape)
        copy.set_shape([size, *leaf.shape[1:]])
        return copy

    return tf.cond(
        tf.equal(steps.count_examples(batch), size),
        lambda: step(tf.nest.map_structure(with_static_size, batch)),
        lambda: step(batch),
    )


class KerasStep(TrainStep):
    """A step in which the model's own `train_step` applies its own optimizers."""

    @property
    def metrics(self) -> Sequence[Metric]:
        return self._model.metrics

    @functools.cached_property
    def is_stock(self) -> bool:
        """It is first read before the trace, during which the model's methods are wrapped."""
        return keras_compat.has_stock_train_step(self._model)

    @property
    def gives_own_loss(self) -> bool:
        """Returns False for a `train_step` of the user's, which gives a metric's running mean."""
        return self.is_stock

    def ema_decay(self) -> float | None:
        """Returns the Solver's decay. An optimizer's `use_ema` is left to Keras."""
        return self._task.solver.ema_decay

    def why_not_compiled_on_gpu(self) -> str | None:
        return "the model was compiled without it" if self._model.jit_compile is False else None

    def _task_function(self) -> TaskFunction:
        train_step = super()._task_function()

        def as_fit_does(batch: Batch, model: Model, optimizer: GivenOptimizer) -> Logs:
            def step(inputs: Batch) -> Logs:
                # Keras reports the losses itself, so any weighted ones are kept within the branch.
                with weighted.collecting():
                    return train_step(inputs, model, optimizer)

            return _call_as_fit_does(
                step=step,
                batch=batch,
                first_batch=self._reader.sample,
                model=model,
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
        if self.is_stock and keras_compat.is_keras3(self._model):
            self._require_slots(keras_compat.parts_of(optimizer)[0])
        if self._task.solver.unfreeze_at is not None:  # It needs slots for what is frozen too.
            with self._replicas.scope():
                keras_compat.build_optimizer(optimizer, self._model.trainable_variables)
        return StepOptimizers(for_hooks=optimizer, for_task={}, updaters={}, norms={})

    def _require_slots(self, optimizer: Optimizer) -> None:
        """Refuses an optimizer that was built before some of the variables became trainable."""
        trained = handles_of(self._model.trainable_variables)
        known = optimizers_private.slot_order(optimizer, self.parts.variables)
        thawed = [
            key
            for key, variable in self.parts.variables.items()
            if key not in known and not trained.isdisjoint(handles_of([variable]))
        ]
        if known and thawed:
            raise ConfigError(
                f"The optimizer was built without {thawed[0]}, which is now trainable. To train "
                "it, compile the model again with a new optimizer."
            )

    @contextlib.contextmanager
    def _settings(self, frozen: Collection[str]) -> Iterator[None]:
        with _trainable_as_compiled(self._model), super()._settings(frozen):
            yield

    def _charted_optimizers(self) -> dict[str, Optimizer]:
        used = handles_of(tf_private.variables_used_by(self.function))
        # An optimizer that the model holds under several names is charted once, under the last.
        by_id = {}
        for path, optimizer in self.parts.optimizers.items():
            if not used.isdisjoint(handles_of(optimizers_private.optimizer_variables(optimizer))):
                suffix = "/" + path.rpartition("/")[2]
                by_id[id(optimizer)] = (suffix, keras_compat.parts_of(optimizer)[0])
        by_suffix = dict(by_id.values())
        if len(by_suffix) == 1:  # A lone optimizer's charts need no suffix.
            return {"": next(iter(by_suffix.values()))}
        return by_suffix


class KerasStepFactory(StepFactory):
    """Makes the steps of a KerasTask."""

    def make_train_step(
        self,
        *,
        model: Model,
        reader: TrainingReader,
        replicas: Replicas,
        frozen: Collection[str],
        history: FreezeHistory,
        seed: int,
        tracer: Tracer,
        kernels: Kernels,
    ) -> TrainStep:
        # It has no history, since a script that thaws a layer compiles a new optimizer.
        return self._step_class(replicas)(
            task=self.task,
            model=model,
            reader=reader,
            replicas=replicas,
            frozen=frozen,
            history=FreezeHistory(),
            seed=seed,
            tracer=tracer,
            kernels=kernels,
        )

    def _step_class(self, replicas: Replicas) -> type[KerasStep]:
        return KerasStep

    def suits_fast_kernels(self, model: Model) -> bool:
        """Returns False for a small model, which gains little, so that it rounds as in Keras."""
        variables = VariableNamer().name_model(model)  # An unbuilt model may refuse to list them.
        return graphs.count_elements(*variables.values()) >= _MIN_WEIGHTS_FOR_SPEED

    def runs_eagerly(self, model: Model) -> bool:
        return bool(model.run_eagerly)

    def validation_step(self, model: Model, reader: PassReader) -> ValidationStep:
        first_batch = reader.sample

        def score(batch: Batch) -> Logs:
            return tf_private.with_autograph(self.task.validation_step)(batch, model)

        return ValidationStep(
            call=lambda batch: (_call_as_fit_does(score, batch, first_batch, model), []),
            accumulator=KerasMetricAccumulator(model),
            list_metrics=lambda: model.metrics,
            list_reset_variables=lambda: [
                tf_variable(variable) for metric in model.metrics for variable in metric.variables
            ],
        )


@contextlib.contextmanager
def _trainable_as_compiled(model: Model) -> Iterator[None]:
    """Makes each layer as trainable as it was when the model was compiled, for a while."""
    with contextlib.ExitStack() as cleanup:
        for layer, was_trainable in keras_private.trainable_as_compiled(model):
            cleanup.callback(keras_private.set_trainable_alone, layer, layer.trainable)
            keras_private.set_trainable_alone(layer, was_trainable)
        yield


def _cell_names(name: str, value: tf.Tensor) -> list[str]:
    """Returns a name for each number in a tensor, such as "confusion/0/1"."""
    return ["/".join(map(str, [name, *index])) for index in np.ndindex(*value.shape)]


def _numbers_in(logs: Logs) -> Iterator[tuple[str, tf.Tensor]]:
    """Yields by name, as float64, the numeric logs that are small enough to record."""
    for name, value in sorted(logs.items()):
        if isinstance(value, Mapping):
            yield from _numbers_in(value)
            continue
        tensor = tf.convert_to_tensor("" if value is None else tf_variable(value))
        cells = tensor.shape.num_elements() or 0
        if tensor.dtype != tf.string and 0 < cells <= MAX_CELLS:
            yield name, tf.cast(tensor, tf.float64)
