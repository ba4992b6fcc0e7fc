"""Builds a model's evaluators: beside a trainer, or around one checkpoint after another."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.compat import keras_compat
from controller.compat.variables import handles_of
from controller.engine.evaluation.distributed import ScoringDevices
from controller.engine.evaluation.evaluator import TaskEvaluator
from controller.engine.inputs.reader import PassReader
from controller.engine.model import computations
from controller.engine.model.loader import ModelLoader
from controller.engine.model.training_state import TrainingState
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError
from controller.policy.objective import Objective
from controller.runners.listener import LoopListener
from controller.runners.summaries import SummaryGate
from controller.solver import steps
from controller.support import files
from controller.types import BatchSpec


class Scorer:
    """Builds an evaluator for each of some splits, and loads the checkpoints that they score.

    Args:
      objective: It must be among the metrics that they report.

    Attributes:
      evaluators: By split. They are traced again if a load changes their constants.
      writers: The summary writers, by split. They outlast the evaluators.
      reported: The names of the evaluators' metrics.
      title: Names the checkpoints that it last loaded, in a message.
    """

    def __init__(
        self,
        loader: ModelLoader,
        splits: Sequence[str],
        eval_steps: int | None,
        objective: Objective | None,
    ) -> None:
        self.loader = loader
        self._built = loader.built
        self._builder = loader.built.builder
        self._eval_steps = eval_steps
        self._objective = objective
        self._gates = {split: SummaryGate() for split in splits}
        self.writers = {split: gate.writer for split, gate in self._gates.items()}
        self.evaluators: dict[str, TaskEvaluator] = {}
        self.reported: list[str] = []
        self.title = ""
        self._traced_with: object = None  # The model's constants when `evaluators` were traced.
        self._held_step: int | None = None
        self._devices = ScoringDevices(
            devices=self._builder.devices,
            replicas=self._builder.replicas,
            held_step=lambda: self._held_step,
        )

    def try_out(self) -> None:
        """Shows a mistake before there is a checkpoint, if the model can run without one."""
        if not self._built.parts().blank_layers():
            with self._built.building():
                self._built.make_all_variables()
            self._trace_evaluators(self._built.constants())

    @contextlib.contextmanager
    def holding(self, checkpoint: Checkpoint) -> Iterator[dict[str, TaskEvaluator]]:
        """Yields the evaluators, with a checkpoint's scored weights in the model.

        Afterwards the model has its own weights again, for a hook's `on_end`.
        """
        if self._builder.replicas.workers.count > 1:  # The others read it from the run's bucket.
            files.wait_for_upload(checkpoint.directory)
        with keras_compat.variables_restored(self._built.parts().variables.values()):
            self.load([checkpoint])
            self._held_step = checkpoint.step
            yield self.evaluators

    def load(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Puts a checkpoint's scored weights, or the mean of several, in the model."""
        self.title = self.loader.load_as_scored(checkpoints).title
        constants = self._built.constants()
        if constants != self._traced_with:
            self._trace_evaluators(constants)
        platform = computations.describe_platform(self._built.parts())
        self._builder.data.check_for_scoring(self._gates, platform)

    def build(
        self, trainer: TaskTrainer | None = None, listener: LoopListener | None = None
    ) -> dict[str, TaskEvaluator]:
        """Traces each split's step, and tries it on a batch."""
        evaluators = {}
        self.reported = []
        with self._built.building():
            for split in self._gates:
                evaluators[split] = self._build_evaluator(split, trainer, listener)
                if self._builder.replicas.workers.is_chief:
                    metrics = evaluators[split].try_one_batch(self._eval_steps)
                    if self._lacks_objective(split, metrics):
                        metrics = evaluators[split].try_whole_evaluation()
                    self.reported += [f"{split}/{name}" for name in metrics]
        if self._objective:
            self._objective.require_among(self.reported)
        if trainer:
            shared = [split for split, evaluator in evaluators.items() if evaluator.is_distributed]
            trainer.share_evaluation(shared)
        return evaluators

    def _lacks_objective(self, split: str, names: Collection[str]) -> bool:
        """Returns whether the objective is one of this split's, and is not among these metrics."""
        if not self._objective:
            return False
        of_split, _, name = self._objective.metric.partition("/")
        return of_split == split and name not in names

    def _trace_evaluators(self, constants: object) -> None:
        self.evaluators = self.build()
        self._traced_with = constants

    def _build_evaluator(
        self, split: str, trainer: TaskTrainer | None, listener: LoopListener | None
    ) -> TaskEvaluator:
        training = trainer.state if trainer else None
        batches = self._builder.one_pass(split, self._builder.inputs(split))
        try:
            return TaskEvaluator(
                builder=self._builder,
                model=self._built.model,
                batches=batches,
                summaries=self._gates[split],
                spared=self._spared(training),
                as_scored=trainer.as_scored if trainer else contextlib.nullcontext,
                listener=listener,
                devices=self._devices,
                began_with=self._built.first_kernels if trainer else None,
            )
        except ValueError as error:
            if training and not isinstance(error, ConfigError):
                _explain_other_shapes(batches, self._built.reader.spec, error)
            raise

    def _spared(self, training: TrainingState | None) -> set[int]:
        """Returns the handles of the variables that keep what an evaluation does to them.

        A metric on the Task keeps its result, for a hook to read, unless training uses it.
        """
        of_task = []
        for path, metric in self._built.parts().namer.metrics.items():
            if path.startswith("task/"):
                of_task.extend(metric.variables)
        in_use = [variable for metric in self._built.model.metrics for variable in metric.variables]
        if training:
            in_use.extend(training.used)
        return handles_of(of_task) - handles_of(in_use)


def _explain_other_shapes(batches: PassReader, training_spec: BatchSpec, error: ValueError) -> None:
    """Raises a ConfigError if a split's features have other shapes than those of training."""
    if not (steps.has_labels(training_spec) and steps.has_labels(batches.spec)):
        return
    in_training = tf.nest.flatten(training_spec[0])
    in_split = tf.nest.flatten(batches.spec[0])
    if len(in_split) != len(in_training):
        return
    pairs = zip(in_split, in_training, strict=True)
    if not all(own.shape[1:].is_compatible_with(usual.shape[1:]) for own, usual in pairs):
        raise ConfigError(
            f"The model does not take the features of the {batches.split!r} split. They have "
            f"shape {steps.shapes_of(batches.spec[0])}, and those of training have "
            f"{steps.shapes_of(training_spec[0])}."
        ) from error
