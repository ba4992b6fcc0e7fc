"""Runs an Orbit action as a hook."""

from collections.abc import Callable, Mapping
from typing import Any

import gin

from controller.errors import ConfigError
from controller.hooks.base import Hook, State
from controller.records.logs.metrics import TRAIN_SPLIT

Action = Callable[[Mapping[str, float]], Any]


@gin.configurable
class ActionHook(Hook):
    """Calls an action with a split's metrics: after each evaluation, or for "train" on a cadence.

    Args:
      action: Takes a dict of metrics, named without their split.
      build_action: Or this makes the action from the first `State`, which has the model.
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
        super().__init__(**(cadence if split == TRAIN_SPLIT else {"at_steps": []}))
        self._action: Any = action
        self._build_action, self._split = build_action, split

    def on_start(self, state: State) -> None:
        if self._build_action:
            self._action = self._build_action(state)

    def __call__(self, state: State) -> None:
        self._action(dict(state.metrics))

    def on_evaluation(self, state: State) -> None:
        if self._split == TRAIN_SPLIT:
            return
        prefix = f"{self._split}/"
        own = {k.removeprefix(prefix): v for k, v in state.metrics.items() if k.startswith(prefix)}
        if not own:
            raise ConfigError(
                f"ActionHook.split is {self._split!r}, but the metrics are "
                f"{', '.join(state.metrics)}.",
                setting="ActionHook.split",
            )
        self._action(own)
