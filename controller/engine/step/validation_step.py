"""One evaluation step: it calls a Task's `validation_step` on a batch, and adds up the logs."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from controller.compat import tf_private
from controller.engine.step.metric_accumulator import MetricAccumulator
from controller.solver import weighted
from controller.task import Task
from controller.types import Batch, Logs, Metric, Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidationStep:
    """What an evaluator traces.

    Attributes:
      call: Returns a batch's logs, and the sums behind its weighted losses.
      accumulator: Adds up those logs, and updates the metrics.
      list_metrics: Returns the metrics that it reports. Tracing may make some of them.
      list_reset_variables: Returns the variables that an evaluation begins by resetting, and that
        training also uses.
    """

    call: Callable[[Batch], tuple[Logs, Sequence[weighted.Ratio]]]
    accumulator: MetricAccumulator
    list_metrics: Callable[[], Sequence[Metric]]
    list_reset_variables: Callable[[], Sequence[tf.Variable]] = tuple


def of_task(task: Task, model: Model) -> ValidationStep:
    """Returns the step of an ordinary Task, which has new metrics of its own."""
    accumulator = MetricAccumulator(task.build_metrics(training=False))

    def call(batch: Batch) -> tuple[Logs, Sequence[weighted.Ratio]]:
        with weighted.collecting() as ratios:
            logs = tf_private.with_autograph(task.validation_step)(batch, model)
        return logs, ratios

    return ValidationStep(
        call=call, accumulator=accumulator, list_metrics=lambda: accumulator.metrics
    )
