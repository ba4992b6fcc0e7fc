"""Runs an Orbit action as a hook."""

from collections.abc import Callable
from typing import Any

import gin

from controller.errors import ConfigError
from controller.hooks.base import Hook, State
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.types import MetricValues

Action = Callable[[MetricValues], object]


@gin.configurable
class ActionHook(Hook):
    """Calls an action with a split's metrics: after each evaluation, or for "train" on a cadence.

    Args:
      action: Takes a dict of metrics, named without their split.
      build_action: In place of `action`, makes it from the first `State`, which has the model.
      split: Whose metrics to pass.
    """

    def __init__(
        self,
        action: Action | None = None,
        build_action: Callable[[State], Action] | None = None,
        split: str = "validation",
        **cadence: Any,
    ) -> None:
        if callable(action) == callable(build_action):
            raise ConfigError("ActionHook needs either an action or a build_action.")
        if split != TRAIN_SPLIT and any(value is not None for value in cadence.values()):
            raise ConfigError(
                f"ActionHook follows each evaluation of {split!r}. A cadence needs split = 'train'."
            )
        if split == TRAIN_SPLIT:
            super().__init__(**cadence)
        else:
            super().__init__(at_steps=[])  # It is never due, since it follows the evaluations.
        self._action: Any = action  # With `build_action`, it is None until `on_start`.
        self._build_action = build_action
        self._split = split

    def on_start(self, state: State) -> None:
        if self._build_action:
            self._action = self._build_action(state)

    def __call__(self, state: State) -> None:
        self._action(dict(state.metrics))

    def on_evaluation(self, state: State) -> None:
        if self._split == TRAIN_SPLIT:
            return
        prefix = f"{self._split}/"
        of_split = {
            name.removeprefix(prefix): value
            for name, value in state.metrics.items()
            if name.startswith(prefix)
        }
        if not of_split:
            raise ConfigError(
                f"ActionHook.split is {self._split!r}, but the metrics are "
                f"{', '.join(state.metrics)}.",
                setting="ActionHook.split",
            )
        self._action(of_split)
