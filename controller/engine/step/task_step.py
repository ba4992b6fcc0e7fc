"""The training step of an ordinary Task, whose optimizers follow the Solver."""

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence

from controller.compat import keras_compat
from controller.engine.parts import ModelParts
from controller.engine.step.metric_accumulator import MetricAccumulator
from controller.engine.step.train_step import GivenOptimizer, StepOptimizers, TrainStep
from controller.errors import ConfigError
from controller.solver.gradient_norm import GradientNorm
from controller.solver.updater import Updater
from controller.task import overrides
from controller.types import Metric, Optimizer

_log = logging.getLogger("epicycle")


class TaskStep(TrainStep):
    """Gives the Task's `train_step` an Updater for each optimizer that `build_optimizer` makes."""

    @property
    def metrics(self) -> Sequence[Metric]:
        return self.accumulator.metrics

    @property
    def is_stock(self) -> bool:
        return not overrides(self._task, "train_step")

    @property
    def gives_own_loss(self) -> bool:
        return True

    def ema_decay(self) -> float | None:
        """Returns the Solver's decay, or else that of an optimizer with `use_ema`."""
        parts = (part for optimizer in self.optimizers for part in keras_compat.parts_of(optimizer))
        asked = (part.ema_momentum for part in parts if getattr(part, "use_ema", False))
        return self._task.solver.ema_decay or next(asked, None)

    def check_updates(self) -> None:
        """Refuses a float16 step that does not scale its loss. Warns of one with no optimizer."""
        updaters = self.updaters.values()
        if not self._followed_optimizers:
            _log.warning(
                "train_step never applies the optimizer that it is given, so there is no "
                "learning_rate curve. If it has another, return that from build_optimizer."
            )
        elif self._is_applied and any(updater.lacks_scaling for updater in updaters):
            raise ConfigError(
                "In float16 small gradients vanish unless the loss is scaled. In train_step, take "
                "the gradients of optimizer.scale_loss(loss)."
            )

    @property
    def _is_applied(self) -> bool:
        return any(updater.is_used for updater in self.updaters.values())

    def _make_accumulator(self) -> MetricAccumulator:
        # Other than on a TPU, metrics are updated between the replicas' runs, so one copy will do.
        is_tpu = self._replicas.kind == "TPU"
        with self._replicas.scope() if is_tpu else contextlib.nullcontext():
            return MetricAccumulator(self._task.build_metrics(training=True))

    def _build_optimizers(self) -> StepOptimizers:
        with self._replicas.scope():
            optimizer = self._task.build_optimizer(self._model)
        is_several = isinstance(optimizer, Mapping)
        if is_several:
            by_suffix = {f"/{name}": named for name, named in optimizer.items()}
        else:
            by_suffix = {"": optimizer}
        norms = {suffix: GradientNorm() for suffix in by_suffix if self._rules.logs_norm}
        backbone = functools.partial(self._task.backbone_variables, self._model)
        with self._replicas.scope():
            updaters = {
                suffix: Updater(each, self._rules, self._model, backbone, norms.get(suffix))
                for suffix, each in by_suffix.items()
            }
            if not is_several and self._model.built:
                self._make_slots(updaters[""].keras_optimizer)
        for_task: GivenOptimizer
        if is_several:
            for_task = dict(zip(optimizer, updaters.values(), strict=True))
        else:
            for_task = updaters[""]
        return StepOptimizers(
            for_hooks=optimizer, for_task=for_task, updaters=updaters, norms=norms
        )

    def _make_slots(self, optimizer: Optimizer) -> None:
        """Builds a lone optimizer for the model's variables, and for those that the Task holds."""
        outside = [
            variable
            for key, variable in self.parts.variables.items()
            if (key.startswith("task/") or key in self.parts.on_helpers) and variable.trainable
        ]
        keras_compat.build_optimizer(optimizer, [*self._model.trainable_variables, *outside])

    def _charted_optimizers(self) -> dict[str, Optimizer]:
        return self._followed_optimizers

    @functools.cached_property
    def _followed_optimizers(self) -> dict[str, Optimizer]:
        """Those from `build_optimizer`, unless the traced step trains without them."""
        ours = {suffix: updater.keras_optimizer for suffix, updater in self.updaters.items()}
        if self._is_applied:
            return ours
        # The step may apply the same optimizers as it finds them on the model or the Task.
        held = ModelParts(self._model, self._task).optimizers.values()
        parts = [part for optimizer in held for part in keras_compat.parts_of(optimizer)]
        return {
            suffix: optimizer
            for suffix, optimizer in ours.items()
            if keras_compat.parts_of(optimizer)[0] in parts
        }
