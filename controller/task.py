"""What a user writes: a model, its data and its losses."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import tensorflow as tf

from controller.solver import steps
from controller.solver.losses import TaskLoss
from controller.solver.solver import Solver
from controller.types import Batch, Metric, Model, Nest, Optimizer, PyDataset, Variable

if TYPE_CHECKING:
    from controller.data.source import Source

_TfFunction: TypeAlias = tf.types.experimental.PolymorphicFunction


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputContext:
    """What `build_inputs` needs to know.

    Attributes:
      batch_size: The batch size for this pipeline.
      seed: For shuffling and augmentation. The same in every launch of a run.
      shard_index: Which of the `num_shards` disjoint parts of the data this pipeline reads.
      num_shards: How many pipelines read the split.
      training: Whether the split is "train".
    """

    batch_size: int
    seed: int = 0
    shard_index: int = 0
    num_shards: int = 1
    training: bool = False


class Task:
    """Describes what to train: a model, its data and its losses.

    Subclass it, decorate the subclass with `@gin.configurable`, and write `build_model`,
    `build_inputs` and `build_losses`. The other methods are optional.

    Attributes:
      eval_splits: The names of the splits to evaluate on.
      test_splits: Those to score once, on the best checkpoint, when the run ends.
      loss_keys: Optional. The keys of `build_losses`, for `--mode=plan`, which builds no model.
      solver: The experiment's Solver, set before any method is called.
    """

    eval_splits: Sequence[str] = ("validation",)
    test_splits: Sequence[str] = ()
    loss_keys: Sequence[str] | None = None
    solver: Solver

    def build_model(self) -> Model:
        """Returns a Keras 3 or tf_keras model, built or not."""
        raise NotImplementedError

    def build_inputs(
        self, split: str, context: InputContext
    ) -> "Source | tf.data.Dataset | PyDataset":
        """Returns a `controller.data` source, a batched `tf.data.Dataset`, or a `PyDataset`.

        It yields (features, labels), or (features, labels, weights).
        """
        raise NotImplementedError

    def build_losses(self, labels: Nest, outputs: Nest) -> TaskLoss | Mapping[str, TaskLoss]:
        """Returns losses of shape [batch, ...], `Weighted` ones, a `Comparison`, or a dict."""
        raise NotImplementedError

    def initialize(self, model: Model) -> None:
        """Loads weights, adapts or freezes. It is called only when a run starts from step 0."""

    def build_metrics(self, training: bool) -> Sequence[Metric]:
        """Returns new Keras metrics, which are updated with (labels, outputs)."""
        return []

    def build_optimizer(self, model: Model) -> Optimizer | Mapping[str, Optimizer]:
        """Returns an optimizer, or a dict of them for a `train_step` of your own."""
        return self.solver.build_optimizer(model)

    def backbone_variables(self, model: Model) -> Sequence[Variable]:
        """Returns the variables that `Solver.backbone_learning_rate_multiplier` applies to."""
        return []

    @tf.autograph.experimental.do_not_convert
    def train_step(self, inputs: Batch, model: Model, optimizer: Optimizer) -> dict[str, Nest]:
        """Updates the model on one batch, and returns logs that include a scalar "loss".

        Write it as for one device, with a loss that is the mean over `inputs`: `optimizer`
        averages the gradients over replicas and accumulation steps.
        Scalars in the logs are averaged. "labels" and "outputs", if there, update the metrics,
        with any "sample_weight".
        """
        return steps.train_step(self, inputs, model, optimizer)

    @tf.autograph.experimental.do_not_convert
    def validation_step(self, inputs: Batch, model: Model) -> dict[str, Nest]:
        """Returns logs for one batch, as `train_step` does."""
        return steps.forward(self, inputs, model, training=False)

    def aggregate_logs(self, state: Any, step_logs: dict[str, Nest]) -> Any:
        """Folds one validation batch's logs into `state`, which starts as None. Runs eagerly."""
        return state

    def reduce_aggregated_logs(
        self, aggregated_logs: Any, global_step: int | None = None
    ) -> Mapping[str, Nest]:
        """Turns the last state from `aggregate_logs` into a dict of metrics."""
        return {}

    def build_predictions(self, outputs: Nest) -> Nest:
        """Returns what `predict` writes for a batch of outputs, such as the classes' names.

        It is made of TensorFlow ops. Scores and exports do not use it.
        """
        return outputs

    def serving_signature(self, model: Model) -> _TfFunction | Mapping[str, _TfFunction] | None:
        """Returns a `tf.function` with an input signature, or a dict of them, to export.

        None exports the model itself, on the features that `build_inputs` yields.
        """
        return None


def overrides(task: Task, method: str) -> bool:
    """Returns whether the task's class has its own version of one of `Task`'s methods."""
    return getattr(type(task), method) is not getattr(Task, method)
