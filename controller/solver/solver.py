"""The Solver, which holds the user's settings for how losses become updates."""

import copy
import dataclasses
import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import gin
import keras
import tensorflow as tf

from controller.errors import ConfigError
from controller.policy import durations
from controller.policy.durations import StepConverter
from controller.solver import optimizers, schedules
from controller.solver.losses import LossTable, TaskLoss
from controller.solver.optimizers import OptimizerChoice
from controller.support import checks
from controller.types import Layer, Model, Nest, Optimizer

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class UpdateRules:
    """What the `Updater` does around every optimizer's own update."""

    weight_decay: float
    adamw_weight_decay: float
    clip_norm: float | None
    backbone_multiplier: float
    accumulation_steps: int
    logs_norm: bool = False


NO_RULES = UpdateRules(
    weight_decay=0.0,
    adamw_weight_decay=0.0,
    clip_norm=None,
    backbone_multiplier=1.0,
    accumulation_steps=1,
)


@gin.configurable(denylist=["train_steps"])
class Solver(checks.FixedSettings):
    """Builds optimizers and batch norm, and weighs losses. docs/parameters.md has the formulas.

    Attributes:
      arguments: The arguments that it was made with, by name.
      rules: What happens around each update.
      losses: The options of each named loss.
      has_built_optimizer, has_made_batch_norm: Whether the Task has asked it for one.
    """

    def __init__(
        self,
        train_steps: int | None = None,
        *,
        optimizer: OptimizerChoice = "adam",
        learning_policy: str | schedules.Schedule | type = "poly",
        base_learning_rate: float = 1e-3,
        poly_learning_power: float = 0.9,
        poly_end_learning_rate: float = 0.0,
        warmup_steps: int | str = 0,
        weight_decay: float = 0.0,
        adamw_weight_decay: float = 0.0,
        use_gradient_clipping: bool = False,
        clip_gradient_norm: float = 10.0,
        backbone_learning_rate_multiplier: float = 1.0,
        accumulation_steps: int = 1,
        use_sync_batchnorm: bool = True,
        batchnorm_momentum: float = 0.99,
        batchnorm_epsilon: float = 0.001,
        decay_steps: int | str = "20%",
        ema_decay: float | None = None,
        freeze: Sequence[str] | None = None,
        unfreeze_at: int | str | None = None,
        log_gradient_norm: bool = False,
    ) -> None:
        self.arguments = checks.arguments(locals())
        self._scale = StepConverter(train_steps)
        self._optimizer = optimizers.checked(optimizer)

        if isinstance(learning_policy, type):  # `@Schedule` is an easy slip for `@Schedule()`.
            learning_policy = learning_policy()
        self._decay: schedules.Schedule
        if callable(learning_policy):
            self._decay = learning_policy
        else:
            self._decay = schedules.Decay(
                policy=checks.choice("Solver.learning_policy", learning_policy, schedules.POLICIES),
                base=checks.number("Solver.base_learning_rate", base_learning_rate),
                total_steps=0,  # `_schedule` fills in the steps for each optimizer.
                power=checks.number("Solver.poly_learning_power", poly_learning_power),
                end=checks.number("Solver.poly_end_learning_rate", poly_end_learning_rate),
            )
        self._decay_steps = durations.checked("Solver.decay_steps", decay_steps)
        self._warmup_steps = durations.checked("Solver.warmup_steps", warmup_steps, minimum=0)

        clips = checks.boolean("Solver.use_gradient_clipping", use_gradient_clipping)
        clip_norm = checks.number("Solver.clip_gradient_norm", clip_gradient_norm, positive=True)
        self.rules = UpdateRules(
            weight_decay=checks.number("Solver.weight_decay", weight_decay),
            adamw_weight_decay=checks.number("Solver.adamw_weight_decay", adamw_weight_decay),
            clip_norm=clip_norm if clips else None,
            backbone_multiplier=checks.number(
                "Solver.backbone_learning_rate_multiplier", backbone_learning_rate_multiplier
            ),
            accumulation_steps=checks.integer("Solver.accumulation_steps", accumulation_steps),
            logs_norm=checks.boolean("Solver.log_gradient_norm", log_gradient_norm),
        )

        self.ema_decay = checks.optional_positive("Solver.ema_decay", ema_decay)
        if self.ema_decay and self.ema_decay >= 1:
            raise checks.reject("Solver.ema_decay", ema_decay, "less than 1, such as 0.999")
        self.freeze = [checks.text("Solver.freeze", pattern) for pattern in checks.as_list(freeze)]
        self._unfreeze_at = durations.optional("Solver.unfreeze_at", unfreeze_at, minimum=0)
        if unfreeze_at is not None and not self.freeze:
            raise ConfigError(
                "Solver.unfreeze_at thaws what Solver.freeze names, which is nothing. Freeze "
                "there, and not in the Task.",
                setting="Solver.unfreeze_at",
            )
        if adamw_weight_decay and optimizer != "adamw":
            raise ConfigError(
                "Solver.adamw_weight_decay needs Solver.optimizer = 'adamw'. For a penalty in "
                "the loss, use Solver.weight_decay.",
                setting="Solver.adamw_weight_decay",
            )

        self._warn_of_idle_settings()
        self.has_built_optimizer = False

        self._batch_norm = {
            "synchronized": checks.boolean("Solver.use_sync_batchnorm", use_sync_batchnorm),
            "momentum": checks.number("Solver.batchnorm_momentum", batchnorm_momentum, at_most=1),
            "epsilon": checks.number("Solver.batchnorm_epsilon", batchnorm_epsilon, positive=True),
        }
        self.has_made_batch_norm = False
        self.losses = LossTable()
        self._fix_settings()

    def changed(self, names: Iterable[str]) -> dict[str, object]:
        """Returns the defaults of those of these arguments that have another value, by name."""
        parameters = inspect.signature(Solver.__init__).parameters
        defaults = {name: parameters[name].default for name in names}
        return {name: value for name, value in defaults.items() if self.arguments[name] != value}

    def _warn_of_idle_settings(self) -> None:
        """Warns of the changed parameters of what is switched off, or is not the chosen policy."""

        def warn(*names: str, needs: str) -> None:
            for name in self.changed(names):
                _log.warning("Solver.%s has no effect without %s.", name, needs)

        policy = self.arguments["learning_policy"]
        if self.rules.clip_norm is None:
            warn("clip_gradient_norm", needs="Solver.use_gradient_clipping = True")
        if policy != "poly":
            warn("poly_learning_power", "poly_end_learning_rate", needs="the 'poly' policy")
        if policy != "wsd":
            warn("decay_steps", needs="the 'wsd' policy")
        if callable(policy):
            warn("base_learning_rate", needs="a named policy, since a schedule has its own rate")

    @property
    def train_steps(self) -> int | None:
        return self._scale.train_steps

    @train_steps.setter
    def train_steps(self, steps: int | None) -> None:
        self._scale = dataclasses.replace(self._scale, length=steps)

    @property
    def unfreeze_at(self) -> int | None:
        """The step after which the variables that `freeze` names train too, if they ever do."""
        return None if self._unfreeze_at is None else self._scale.steps(self._unfreeze_at)

    def for_run(self, scale: StepConverter) -> "Solver":
        """Returns a copy whose schedule spans the run, so that experiments can share a Solver."""
        if self._scale.length not in (None, scale.length):
            raise ConfigError(
                f"The Solver was made for {self.train_steps} steps, which is not the "
                "Experiment's length. Leave train_steps to the Experiment."
            )
        solver = copy.copy(self)
        solver._scale = scale
        return solver

    def milestones(self) -> dict[str, int]:
        """Returns the steps at which the schedule or the set of trained variables changes."""
        steps = {"warm-up ends": self._scale.steps(self._warmup_steps) or None}
        decay = self._schedule().decay
        if isinstance(decay, schedules.Decay) and decay.policy == "wsd":
            steps["decay begins"] = decay.total_steps - decay.decay_steps
        steps["unfreeze"] = self.unfreeze_at
        return {name: step for name, step in steps.items() if step is not None}

    def _schedule(self) -> schedules.WarmedUp:
        """Returns the learning rate schedule, with its durations worked out in steps."""
        total_steps = self.train_steps
        if total_steps is None:
            raise ConfigError("Outside an Experiment, a schedule needs Solver(train_steps).")
        warmup_steps = self._scale.steps(self._warmup_steps)
        decay = self._decay
        if isinstance(decay, schedules.Decay):
            decay_steps = self._scale.steps(self._decay_steps) if decay.policy == "wsd" else 0
            if decay_steps and warmup_steps + decay_steps > total_steps:
                raise ConfigError(
                    f"Solver.warmup_steps ({warmup_steps:,}) and decay_steps ({decay_steps:,}) do "
                    f"not fit in a run of {total_steps:,} steps. Shorten one, or write it as a "
                    "percentage.",
                    setting="Solver.decay_steps",
                )
            decay = dataclasses.replace(decay, total_steps=total_steps, decay_steps=decay_steps)
        return schedules.WarmedUp(decay, warmup_steps)

    def build_optimizer(self, model: Model) -> Optimizer:
        """Returns a new optimizer for `model`, or for one part of a model with several."""
        self.has_built_optimizer = True
        return optimizers.build(self._optimizer, self._schedule(), model)

    def batch_norm(self, library: ModuleType = keras, **options: Any) -> Layer:
        """Returns a new batch norm layer from `library`: `keras` or `tf_keras`."""
        self.has_made_batch_norm = True
        settings = dict(self._batch_norm)
        if tf.distribute.get_strategy().num_replicas_in_sync == 1:
            # On one replica, synchronising would only give up the library's faster path.
            settings["synchronized"] = False
        return library.layers.BatchNormalization(**(settings | options))

    @tf.autograph.experimental.do_not_convert
    def weigh_losses(
        self, losses: Mapping[str, TaskLoss], weights: Nest = None, outputs: Nest = None
    ) -> dict[str, tf.Tensor]:
        """Returns each loss as a weighted scalar, and their sum as "loss".

        Call it from a step of your own.

        Args:
          losses: By name, as from `build_losses`.
          weights: The batch's, or a dict of them by the losses' names.
          outputs: The model's, for their Keras masks.
        """
        return self.losses.weigh(losses, weights, outputs)
