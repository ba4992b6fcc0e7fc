"""Digests of what an eager step computes, as `model.computations` has them for a traced one."""

from collections.abc import Iterable

from controller.engine.eager import counters, places
from controller.engine.model import computations
from controller.engine.model.training_state import TrainingState
from controller.engine.parts import ModelParts
from controller.engine.step.train_step import TrainStep
from controller.fingerprints.digests import of_parts
from controller.fingerprints.model_code import ModelCode
from controller.records import provenance
from controller.task import Task
from controller.types import Metric

# These are compared by themselves, or change nothing that is trained.
_OTHER_SOLVER_SETTINGS = ("ema_decay", "freeze", "log_gradient_norm", "unfreeze_at")


def of_training(step: TrainStep, state: TrainingState, logged: Iterable[str]) -> dict[str, str]:
    """Returns a digest of the loss, of the update, and of the metrics, by subject.

    Args:
      logged: The names of the scalars that the step returns.
    """
    parts = state.parts
    loss = _of_step(parts, of_task="train_step", of_model="train_step")
    metrics = computations.single_metrics(step.metrics)
    names = sorted(map(computations.plain_name, [*logged, *(metric.name for metric in metrics)]))
    return {
        provenance.LOSS: of_parts(loss, counters.first_values(parts)),
        provenance.UPDATE: _of_update(state),
        provenance.METRICS: of_parts(_of_metrics(metrics), names),
        computations.SHAPES: computations.of_shapes(parts),
    }


def of_evaluation(parts: ModelParts, metrics: Iterable[Metric]) -> str:
    """Returns a digest of the evaluation step, and of its metrics."""
    step = _of_step(parts, of_task="validation_step", of_model="test_step")
    return of_parts(step, _of_metrics(computations.single_metrics(metrics)))


def of_model(parts: ModelParts) -> str:
    """Returns a digest of what calling the model computes."""
    code = ModelCode()
    with counters.as_at_first(parts):
        code.add(parts.model)
    return code.digest()


def _of_step(parts: ModelParts, *, of_task: str, of_model: str) -> str:
    with counters.as_at_first(parts):
        return places.code_of_step(parts, of_task=of_task, of_model=of_model).digest()


def _of_update(state: TrainingState) -> str:
    task = state.parts.task
    settings = task.solver.arguments
    code = ModelCode()
    with counters.as_at_first(state.parts):
        code.add(list(state.optimizers.roots.values()))
    code.add([settings[name] for name in settings if name not in _OTHER_SOLVER_SETTINGS])
    code.add_methods(task, ["backbone_variables"], except_of=[Task])
    return of_parts(code.digest(), list(state.parts.trainable().values()))


def _of_metrics(metrics: Iterable[Metric]) -> str:
    def of_metric(metric: Metric) -> str:
        code = ModelCode()
        code.add(metric)
        return code.digest()

    return of_parts(sorted(map(of_metric, metrics)))
