"""Builds a model's evaluators: beside a trainer, or around one checkpoint after another."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.compat import keras_compat
from controller.compat.variables import handles_of
from controller.engine.evaluation.distributed import ScoringDevices
from controller.engine.evaluation.evaluator import TaskEvaluator
from controller.engine.inputs.reader import PassReader
from controller.engine.model.loader import ModelLoader
from controller.engine.model.training_state import TrainingState
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError
from controller.policy.objective import Objective
from controller.runners.listener import LoopListener
from controller.runners.summaries import SummaryGate
from controller.solver import steps


class Scorer:
    """`writers` outlast `evaluators`, which are traced again if a load changes their constants."""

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
        self._eval_steps, self._objective = eval_steps, objective
        self._gates = {split: SummaryGate() for split in splits}
        self.writers = {split: gate.writer for split, gate in self._gates.items()}
        self.evaluators: dict[str, TaskEvaluator] = {}
        self.reported: list[str] = []  # The names of their metrics.
        self.title = ""  # Names the checkpoints that it last loaded, in a message.
        self._traced_with: Any = None
        self._held_step: int | None = None
        self._devices = ScoringDevices(
            self._builder.devices, self._builder.replicas, lambda: self._held_step
        )

    def try_out(self) -> None:
        """Shows a mistake before there is a checkpoint, if the model can run without one."""
        if not self._built.parts().blank_layers():
            with self._built.building():
                self._built.make_all_variables()
            self._traced_with, self.evaluators = self._built.constants(), self.build()

    @contextlib.contextmanager
    def holding(self, checkpoint: Checkpoint) -> Iterator[dict[str, TaskEvaluator]]:
        """Afterwards the model has its own weights again, for a hook's `on_end`."""
        with keras_compat.variables_restored(self._built.parts().variables.values()):
            self.load([checkpoint])
            self._held_step = checkpoint.step
            yield self.evaluators

    def load(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Puts a checkpoint's scored weights, or the mean of several, in the model."""
        self.title = self.loader.load_as_scored(checkpoints).title
        if (constants := self._built.constants()) != self._traced_with:
            self._traced_with, self.evaluators = constants, self.build()
        self._builder.data.check_for_scoring(self._gates)

    def build(
        self, trainer: TaskTrainer | None = None, listener: LoopListener | None = None
    ) -> dict[str, TaskEvaluator]:
        """Traces each split's step, and tries it on a batch."""
        evaluators, self.reported, training = {}, [], trainer.state if trainer else None
        with self._built.building():
            for split, summaries in self._gates.items():
                batches = self._builder.one_pass(split, self._builder.inputs(split))
                try:
                    evaluators[split] = TaskEvaluator(
                        builder=self._builder,
                        model=self._built.model,
                        batches=batches,
                        summaries=summaries,
                        spared=self._spared(training),
                        as_scored=trainer.as_scored if trainer else contextlib.nullcontext,
                        listener=listener,
                        devices=self._devices,
                    )
                except ValueError as error:
                    if training and not isinstance(error, ConfigError):
                        _require_alike(batches, self._built.reader.spec, error)
                    raise
                if self._builder.replicas.workers.is_chief:
                    metrics = evaluators[split].try_one_batch(self._eval_steps)
                    self.reported += [f"{split}/{name}" for name in metrics]
        if self._objective:
            self._objective.require_among(self.reported)
        if trainer:
            trainer.share_evaluation(
                [name for name, each in evaluators.items() if each.is_distributed]
            )
        return evaluators

    def _spared(self, training: TrainingState | None) -> set[int]:
        """A metric on the Task keeps its result, for a hook to read, unless training uses it."""
        metrics = self._built.parts().namer.metrics
        of_task = [
            v for key, each in metrics.items() if key.startswith("task/") for v in each.variables
        ]
        of_model = [v for each in self._built.model.metrics for v in each.variables]
        return handles_of(of_task) - handles_of([*of_model, *(training.used if training else ())])


def _require_alike(batches: PassReader, training_spec: Any, error: ValueError) -> None:
    if not (steps.has_labels(training_spec) and steps.has_labels(batches.spec)):
        return
    theirs, ours = tf.nest.flatten(training_spec[0]), tf.nest.flatten(batches.spec[0])
    if len(ours) == len(theirs) and any(
        not a.shape[1:].is_compatible_with(b.shape[1:]) for a, b in zip(ours, theirs, strict=True)
    ):
        raise ConfigError(
            f"The model does not take the features of the {batches.split!r} split. They have "
            f"shape {steps.shapes_of(batches.spec[0])}, and those of training have "
            f"{steps.shapes_of(training_spec[0])}."
        ) from error
