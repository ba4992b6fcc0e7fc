"""Runs a registered Model Garden experiment as a Task."""

import contextlib
import dataclasses
import io
import logging
import operator
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf
import tf_keras

from controller.engine.step.factory import StepFactory, factory_for
from controller.engine.step.ignored_settings import Ignored
from controller.errors import ConfigError
from controller.interop import garden_config
from controller.solver import steps
from controller.solver.gradients import Gradient, times
from controller.task import InputContext, Task
from controller.types import Batch, Metric, Model, Nest, Optimizer, Variable

_log = logging.getLogger("epicycle")

# Where the Garden config has each of the settings that the Experiment decides.
_OVERRULED = {
    "batch_size": "task.train_data.global_batch_size",
    "train_steps": "trainer.train_steps",
    "precision": "runtime.mixed_precision_dtype",
}


@gin.configurable
class GardenTask(Task):
    """Uses the experiment's own model, inputs, steps, optimizer and metrics.

    Args:
      experiment: Its registered name, such as "resnet_imagenet".
      defaults: Overrides that apply first, for a gin file that others build on.
      config_files: YAML files, as for Garden's --config_file.
      params_override: A nested dict, or text as for Garden's --params_override. It applies last.
      data_dir: A folder of TFRecords, in place of the config's input paths.
      train_files: A pattern for the training files' names in that folder.
      validation_files: The same for validation. None evaluates nothing.
    """

    def __init__(
        self,
        experiment: str = gin.REQUIRED,
        defaults: Mapping[str, Any] | None = None,
        config_files: Sequence[str] = (),
        params_override: Mapping[str, Any] | str | None = None,
        data_dir: str | None = None,
        train_files: str = "train*",
        validation_files: str | None = "val*",
    ) -> None:
        self.config = garden_config.default_config(experiment)
        default_annotations = self.config.task.get("annotation_file")
        garden_config.override(self.config, "GardenTask.defaults", defaults)
        self._by_default = self._overruled_values()
        garden_config.override_from_files(self.config, config_files)
        self._from_files = self._overruled_values()
        garden_config.override(self.config, "GardenTask.params_override", params_override)
        garden_config.validate(self.config)
        self._data_dir = data_dir
        self._patterns = {"train": train_files, "validation": validation_files or ""}
        self.eval_splits = ("validation",) if validation_files else ()
        self._metrics: dict[bool, Sequence[Metric]] = {}  # By whether they are for training.
        if data_dir is not None:
            garden_config.point_at(self.config, data_dir, self._patterns)
            if default_annotations and default_annotations == self.config.task.annotation_file:
                garden_config.find_annotations(self.config, data_dir)

        from official.core import task_factory

        # Garden keeps files there that it derives from the data, and never checks them again.
        self._scratch = tempfile.TemporaryDirectory(prefix="epicycle-garden-")
        self._task = task_factory.get_task(self.config.task, logging_dir=self._scratch.name)

    def build_model(self) -> Model:
        return self._task.build_model()

    def initialize(self, model: Model) -> None:
        try:
            self._task.initialize(model)
        except (tf.errors.NotFoundError, AssertionError, ValueError) as error:
            raise ConfigError(
                f"Cannot load task.init_checkpoint, {self.config.task.init_checkpoint!r}: "
                f"{str(error).strip()[:300]}\nIt must be Model Garden's. For a checkpoint that "
                "Epicycle wrote, use WarmStart.checkpoint."
            ) from error

    def build_inputs(self, split: str, context: InputContext) -> tf.data.Dataset:
        data = self.config.task.get(f"{split}_data")
        batch_size = context.batch_size * context.num_shards
        changes = {"global_batch_size": batch_size}
        if self._data_dir is not None:
            garden_config.require_files(self._data_dir, self._patterns[split])
        if context.training and data.seed is None and context.seed:
            changes["seed"] = context.seed
        shard = tf.distribute.InputContext(
            num_input_pipelines=context.num_shards,
            input_pipeline_id=context.shard_index,
            num_replicas_in_sync=context.num_shards,
        )
        try:
            return self._task.build_inputs(data.replace(**changes), shard)
        except ValueError as error:
            raise ConfigError(
                f"Model Garden cannot read the {split} data: {error}\nSet DATA_DIR, which is "
                f"GardenTask.data_dir, or override task.{split}_data.input_path."
            ) from error

    def build_metrics(self, training: bool) -> Sequence[Metric]:
        earlier_metrics = self._held_metrics()
        self._metrics[training] = self._task.build_metrics(training=training)
        if training:
            # Garden counts on building these first, so it has set those of validation to None.
            attributes = vars(self._task)
            for name, metric in earlier_metrics.items():
                if attributes[name] is None:
                    attributes[name] = metric
        return self._metrics[training]

    def build_optimizer(self, model: Model) -> Optimizer:
        privacy = self.config.task.get("differential_privacy_config")
        config = self.config.trainer.optimizer_config
        if ema := config.ema:
            self.solver.ema_decay = self.solver.ema_decay or ema.average_decay
        return self._task.create_optimizer(config.replace(ema=None), None, privacy)

    def backbone_variables(self, model: Model) -> Sequence[Variable]:
        return model.backbone.variables if hasattr(model, "backbone") else []

    def train_step(self, inputs: Batch, model: Model, optimizer: Optimizer) -> dict[str, Nest]:
        return self._task.train_step(inputs, model, _Undivided(optimizer), self._metrics[True])

    def validation_step(self, inputs: Batch, model: Model) -> dict[str, Nest]:
        logs = self._task.validation_step(inputs, model, self._metrics[False])
        # Garden logs the metrics' running results, which would tie each batch to those before.
        # They are dropped, and the metrics themselves take their place.
        running = {metric.name for metric in self._metrics[False] or ()} - {"loss"}
        return {name: value for name, value in logs.items() if name not in running}

    def aggregate_logs(self, state: Any, step_logs: dict[str, Nest]) -> Any:
        # Garden expects a tuple with each replica's value.
        per_replica_logs = tf.nest.map_structure(lambda value: (value,), step_logs)
        # Its first call resets a metric that the step has just given the first batch.
        values_before = []
        if state is None:
            for metric in self._held_metrics().values():
                values_before += [
                    (variable, variable.read_value()) for variable in metric.variables
                ]
        state = self._task.aggregate_logs(state, per_replica_logs)
        for variable, value in values_before:
            if not variable.numpy().any():
                variable.assign(value)
        return state

    def reduce_aggregated_logs(
        self, aggregated_logs: Any, global_step: int | None = None
    ) -> dict[str, Nest]:
        if not aggregated_logs:
            return {}
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints what it returns.
            scores = self._task.reduce_aggregated_logs(
                aggregated_logs, tf.constant(global_step or 0)
            )
        for metric in self._held_metrics().values():
            metric.reset_state()
        # Each pixel of its pictures would become a curve.
        return {name: value for name, value in scores.items() if not name.startswith("image/")}

    def serving_signature(self, model: Model) -> tf.types.experimental.PolymorphicFunction:
        """Serves the model on what its input pipeline yields: normalised images, or token ids."""
        if size := self.config.task.model.get("input_size"):
            specs = tf.TensorSpec([None, *size])
        else:
            specs = {
                tensor.name: tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in model.inputs
            }
        return tf.function(
            lambda inputs: steps.for_serving(self._task.inference_step(inputs, model)),
            input_signature=[specs],
        )

    def _held_metrics(self) -> dict[str, Metric]:
        """Returns the metrics that Garden's task keeps as attributes, by their names."""
        return {
            name: value
            for name, value in vars(self._task).items()
            if isinstance(value, tf_keras.metrics.Metric)
        }

    def _overruled_values(self) -> dict[str, object]:
        return {name: operator.attrgetter(path)(self.config) for name, path in _OVERRULED.items()}

    def ignored_settings(self, **of_experiment: object) -> Iterator[Ignored]:
        """Yields what the Garden config asks for, and a run with these settings would not do."""
        for name, value in self._overruled_values().items():
            if value in (None, of_experiment[name]):
                continue
            message = (
                f"The Garden config's {_OVERRULED[name]} is {value!r}, but the run uses "
                f"Experiment.{name}, which is {of_experiment[name]!r}."
            )
            if value != self._from_files[name]:
                yield Ignored(f"{message} Set only the latter.", ["GardenTask.params_override"])
            elif value != self._by_default[name]:
                # Garden's YAML files all have these, and an Experiment builds on such a file.
                _log.warning("%s", message)
        ema = self.config.trainer.optimizer_config.ema
        if ema and (ema.start_step or not ema.dynamic_decay):
            yield Ignored(
                "The moving average begins at step 0 with a decay that climbs, which is not what "
                "the Garden config asks for. In trainer.optimizer_config.ema, set start_step to 0 "
                "and dynamic_decay to true."
            )


@dataclasses.dataclass(frozen=True)
class _GardenStepFactory(StepFactory):
    task: GardenTask

    def ignored_settings(self, *, batch_size: int, precision: str) -> Iterable[Ignored]:
        return self.task.ignored_settings(
            batch_size=batch_size, precision=precision, train_steps=self.task.solver.train_steps
        )


factory_for.register(GardenTask, _GardenStepFactory)


class _Undivided:
    """Wraps our optimizer to undo Garden's division of the loss by the number of replicas.

    Our optimizer divides by that number too.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes for a LossScaleOptimizer under float16. Garden scales the loss for no other."""
        is_scaled = self._optimizer.loss_scale is not None
        return tf_keras.mixed_precision.LossScaleOptimizer if is_scaled else _Undivided

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Gradient | None, Variable]]) -> None:
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        pairs = [pair for pair in grads_and_vars if pair[0] is not None]
        if replicas > 1:
            pairs = times(replicas, pairs)
        self._optimizer.apply_gradients(pairs)
