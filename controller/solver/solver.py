"""How losses become updates."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import gin
import keras
import tensorflow as tf

from controller.errors import ConfigError
from controller.policy import durations
from controller.policy.durations import Scale
from controller.solver import optimizers, schedules
from controller.solver.losses import LossTable
from controller.support import checks

_log = logging.getLogger("epicycle")

_USUAL_OPTIMIZER = ("adam", "poly", 1e-3, 0)
_USUAL_DECAY = "20%"
_USUAL_BATCH_NORM = {"synchronized": True, "momentum": 0.99, "epsilon": 0.001}


@dataclasses.dataclass(frozen=True)
class Rules:
    """What happens around every optimizer's own update."""

    weight_decay: float
    adamw_weight_decay: float
    clip_norm: float | None
    backbone_multiplier: float
    accumulation_steps: int
    logs_norm: bool = False


NO_RULES = Rules(0.0, 0.0, None, 1.0, 1)


@gin.configurable(denylist=["train_steps"])
class Solver:
    """Builds optimizers and batch norm, and weighs losses. docs/parameters.md has the formulas."""

    def __init__(
        self,
        train_steps: int | None = None,
        *,
        optimizer: Any = "adam",
        learning_policy: Any = "poly",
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
        decay_steps: int | str = _USUAL_DECAY,
        ema_decay: float | None = None,
        freeze: Sequence[str] | None = None,
        unfreeze_at: int | str | None = None,
        log_gradient_norm: bool = False,
    ) -> None:
        self.arguments = checks.arguments(locals())
        self._scale = Scale(train_steps)
        self._optimizer = optimizers.checked(optimizer)
        if isinstance(learning_policy, type):  # `@Schedule` is an easy slip for `@Schedule()`.
            learning_policy = learning_policy()
        decay = learning_policy
        if not callable(learning_policy):
            decay = schedules.Decay(
                checks.choice("Solver.learning_policy", learning_policy, schedules.POLICIES),
                checks.number("Solver.base_learning_rate", base_learning_rate),
                0,
                checks.number("Solver.poly_learning_power", poly_learning_power),
                checks.number("Solver.poly_end_learning_rate", poly_end_learning_rate),
                0,
            )
        self._decay = decay  # Its steps are filled in for each optimizer.
        self._decay_steps = durations.checked("Solver.decay_steps", decay_steps)
        self._warmup_steps = durations.checked("Solver.warmup_steps", warmup_steps, minimum=0)
        clips = checks.boolean("Solver.use_gradient_clipping", use_gradient_clipping)
        clip_norm = checks.number("Solver.clip_gradient_norm", clip_gradient_norm, positive=True)
        self.rules = Rules(
            checks.number("Solver.weight_decay", weight_decay),
            checks.number("Solver.adamw_weight_decay", adamw_weight_decay),
            clip_norm if clips else None,
            checks.number(
                "Solver.backbone_learning_rate_multiplier", backbone_learning_rate_multiplier
            ),
            checks.integer("Solver.accumulation_steps", accumulation_steps),
            checks.boolean("Solver.log_gradient_norm", log_gradient_norm),
        )
        self.ema_decay = checks.optional_positive("Solver.ema_decay", ema_decay)
        if self.ema_decay and self.ema_decay >= 1:
            raise checks.reject("Solver.ema_decay", ema_decay, "less than 1, such as 0.999")
        self.freeze = [checks.text("Solver.freeze", each) for each in checks.as_list(freeze)]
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
        has_own_rate = hasattr(optimizer, "apply_gradients") and not callable(optimizer)
        for is_idle, message in (
            (clip_norm != 10 and not clips, "clip_gradient_norm without use_gradient_clipping"),
            (
                learning_policy != "poly"
                and (poly_learning_power, poly_end_learning_rate) != (0.9, 0),
                "poly_* with another learning_policy",
            ),
            (learning_policy != "wsd" and decay_steps != _USUAL_DECAY, "decay_steps without 'wsd'"),
            (
                callable(learning_policy) and base_learning_rate != 1e-3,
                "base_learning_rate beside a bound schedule",
            ),
            (
                has_own_rate
                and (learning_policy, base_learning_rate, warmup_steps) != _USUAL_OPTIMIZER[1:],
                "learning rate beside an optimizer that is bound with ()",
            ),
        ):
            if is_idle:
                _log.warning("The Solver's %s has no effect.", message)
        self._batch_norm = {
            "synchronized": checks.boolean("Solver.use_sync_batchnorm", use_sync_batchnorm),
            "momentum": checks.number("Solver.batchnorm_momentum", batchnorm_momentum, at_most=1),
            "epsilon": checks.number("Solver.batchnorm_epsilon", batchnorm_epsilon, positive=True),
        }
        self._has_made_batch_norm = False
        self._awaits_optimizer = (
            optimizer,
            learning_policy,
            base_learning_rate,
            warmup_steps,
        ) != _USUAL_OPTIMIZER
        self.losses = LossTable()

    @property
    def train_steps(self) -> int | None:
        return self._scale.train_steps

    @train_steps.setter
    def train_steps(self, steps: int | None) -> None:
        self._scale = dataclasses.replace(self._scale, length=steps)

    @property
    def unfreeze_at(self) -> int | None:
        return None if self._unfreeze_at is None else self._scale.steps(self._unfreeze_at)

    def for_run(self, scale: Scale) -> "Solver":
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
        """The steps after which training changes its ways."""
        steps = {"warm-up ends": self._scale.steps(self._warmup_steps) or None}
        if isinstance(decay := self._schedule().decay, schedules.Decay) and decay.policy == "wsd":
            steps["decay begins"] = decay.total_steps - decay.decay_steps
        steps["unfreeze"] = self.unfreeze_at
        return {name: step for name, step in steps.items() if step is not None}

    def _schedule(self) -> schedules.WarmedUp:
        if (total := self.train_steps) is None:
            raise ConfigError("Outside an Experiment, a schedule needs Solver(train_steps).")
        decay, warmup_steps = self._decay, self._scale.steps(self._warmup_steps)
        if isinstance(decay, schedules.Decay):
            last = self._scale.steps(self._decay_steps) if decay.policy == "wsd" else 0
            if last and warmup_steps + last > total:
                raise ConfigError(
                    f"Solver.warmup_steps ({warmup_steps:,}) and decay_steps ({last:,}) do not fit "
                    f"in a run of {total:,} steps. Shorten one, or write it as a percentage.",
                    setting="Solver.decay_steps",
                )
            decay = dataclasses.replace(decay, total_steps=total, decay_steps=last)
        return schedules.WarmedUp(decay, warmup_steps)

    def build_optimizer(self, model: Any) -> Any:
        """Returns a new optimizer for `model`, or for one part of a model with several."""
        self._awaits_optimizer = False
        return optimizers.build(self._optimizer, self._schedule(), model)

    def batch_norm(self, library: ModuleType = keras, **options: Any) -> Any:
        """Returns a new batch norm layer from `library`: `keras` or `tf_keras`."""
        self._has_made_batch_norm = True
        # On one replica, synchronising would only give up the library's faster path.
        is_shared = tf.distribute.get_strategy().num_replicas_in_sync > 1
        settings = self._batch_norm if is_shared else {**self._batch_norm, "synchronized": False}
        return library.layers.BatchNormalization(**{**settings, **options})

    @tf.autograph.experimental.do_not_convert
    def weigh_losses(
        self, losses: Mapping[str, Any], weights: Any = None, outputs: Any = None
    ) -> dict[str, tf.Tensor]:
        """Returns each loss as a weighted scalar, and their sum as "loss". For your own steps.

        Args:
          losses: By name, as from `build_losses`.
          weights: The batch's, or a dict of them by the losses' names.
          outputs: The model's, for their Keras masks.
        """
        return self.losses.weigh(losses, weights, outputs)

    def require_settings_used(self, task_name: str) -> None:
        """Call it once the training step is traced."""
        self.losses.require_produced(task_name)
        if self._awaits_optimizer:
            _log.warning(
                "The Solver's optimizer and learning rate have no effect, since %s builds its own.",
                task_name,
            )
        if self._batch_norm != _USUAL_BATCH_NORM and not self._has_made_batch_norm:
            _log.warning(
                "The Solver's batch norm settings have no effect, since %s never calls "
                "self.solver.batch_norm().",
                task_name,
            )
