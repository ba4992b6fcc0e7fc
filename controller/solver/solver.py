"""How gradients become updates."""

from typing import Any

import gin

from controller import checks
from controller.solver import optimizers, schedules


@gin.configurable(denylist=["train_steps"])
class Solver:
    """Builds the optimizer and its schedule. docs/parameters.md has the formulas."""

    def __init__(
        self,
        train_steps: int,
        *,
        optimizer: str = "adam",
        learning_policy: str = "poly",
        base_learning_rate: float = 1e-3,
        poly_learning_power: float = 0.9,
        poly_end_learning_rate: float = 0.0,
    ) -> None:
        self._optimizer = checks.choice("Solver.optimizer", optimizer, optimizers.NAMES)
        self._schedule = schedules.Schedule(
            policy=checks.choice("Solver.learning_policy", learning_policy, schedules.POLICIES),
            base=checks.number("Solver.base_learning_rate", base_learning_rate),
            total_steps=train_steps,
            power=checks.number("Solver.poly_learning_power", poly_learning_power),
            end=checks.number("Solver.poly_end_learning_rate", poly_end_learning_rate),
        )

    def build_optimizer(self, model: Any) -> Any:
        """Returns a new optimizer for `model`, or for one part of a model with several."""
        return optimizers.build(self._optimizer, self._schedule, model)
