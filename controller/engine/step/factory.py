"""Makes a Task's steps. A kind of Task that trains in another way registers its own factory."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable

from controller.cluster.replicas import Replicas
from controller.engine.inputs.reader import PassReader, TrainingReader
from controller.engine.kernels.choice import Kernels
from controller.engine.step import validation_step
from controller.engine.step.first_steps import FreezeHistory
from controller.engine.step.ignored_settings import Ignored
from controller.engine.step.task_step import TaskStep
from controller.engine.step.train_step import TrainStep
from controller.engine.step.validation_step import ValidationStep
from controller.engine.tracer import Tracer
from controller.runners.listener import LoopListener
from controller.task import Task
from controller.types import Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A pass over a split that is about to be made.

    Attributes:
      score: Makes the pass, shows it to `listener`, and returns its metrics.
      num_steps: How many batches it takes, if not all.
      step: The step whose weights it scores. It is None for a trial.
    """

    score: Callable[[], dict[str, float]]
    split: str
    batch_size: int
    num_steps: int | None
    step: int | None
    listener: LoopListener


@dataclasses.dataclass(frozen=True)
class StepFactory:
    """Makes the steps of an ordinary Task."""

    task: Task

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
        """Returns the traced training step. `TrainStep` describes the arguments."""
        step = TaskStep(
            task=self.task,
            model=model,
            reader=reader,
            replicas=replicas,
            frozen=frozen,
            history=history,
            seed=seed,
            tracer=tracer,
            kernels=kernels,
        )
        step.check_updates()
        return step

    def validation_step(self, model: Model, reader: PassReader) -> ValidationStep:
        """Returns the step that scores a batch of `reader`."""
        return validation_step.of_task(self.task, model)

    def evaluate(self, model: Model, evaluation: Evaluation) -> dict[str, float]:
        """Returns a split's scores. A subclass may run code of the model's around the pass."""
        return evaluation.score()

    def describe_evaluation(self, model: Model) -> str:
        """Returns a digest of the code that `evaluate` runs around a pass, if there is any."""
        return ""

    def suits_fast_kernels(self, model: Model) -> bool:
        """Returns whether the model gets fused ops and oneDNN without the user's asking."""
        return True

    def runs_eagerly(self, model: Model) -> bool:
        """Returns whether the model itself asks for its steps to run without a graph."""
        return False

    def ignored_settings(self, *, batch_size: int, precision: str) -> Iterable[Ignored]:
        """Returns what the Task's own settings ask for, and a run with these would not do."""
        return ()


@functools.singledispatch
def factory_for(task: Task) -> StepFactory:
    """Returns the factory that is registered for the Task's class."""
    return StepFactory(task)
