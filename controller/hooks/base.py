"""What a hook is, and what it is told."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin

from controller.policy.cadence import UNSET, Cadence, CadenceSettings
from controller.policy.durations import StepConverter
from controller.runners.base import refuse_multiplier
from controller.types import MetricValues, Model, Optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class State:
    """The run at a loop boundary.

    Attributes:
      step: The number of steps taken. In `on_checkpoint`, the checkpoint's step.
      train_steps: The step at which the run completes.
      model: The Task's model; None for a hand-written trainer.
      metrics: The training averages ("loss") and the latest evaluation ("validation/loss").
      model_dir: The run directory.
      status: "running", or in `on_end` "complete", "stopped early", "interrupted" or "failed".
      checkpoint: In `on_checkpoint`, the prefix of the checkpoint that was saved. For a run in a
        bucket it is that of the local copy, since the upload may not have ended.
      config: Each setting's value, by its name in gin: `config["Solver.base_learning_rate"]`.
      optimizer: The Keras optimizer, or the dict of them that `build_optimizer` returned.
      request_stop: Called with a reason, ends the run at this boundary.
      set_rate_multiplier: Called with a number, scales the learning rate from the next step on.
    """

    step: int
    train_steps: int
    model: Model
    metrics: MetricValues
    model_dir: str
    status: str
    checkpoint: str | None = None
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    optimizer: Optimizer = None
    request_stop: Callable[[str], None]
    set_rate_multiplier: Callable[[float], None] = refuse_multiplier


class Hook:
    """Code that runs between inner loops. Subclass it, and override what you need.

    Args:
      every_steps: Call the hook on each multiple of this: steps, '2 epochs' or '10%'.
      every_secs: Call it once the run has gone on for this long since its last call.
      at_steps: Call it on these steps. With none of the three, it is called every 1000 steps.
    """

    # These two defaults serve subclasses whose __init__ does not call ours.
    _cadence = UNSET
    _scope = ""  # The gin scope that it was made in, which is part of its name.
    # Whether adding or removing the hook lets a run go on that has stopped early.
    _is_a_setting = True
    # Whether the arrays of its state go among a checkpoint's tensors, and not into the manifest.
    _has_large_arrays = False

    def __init__(
        self,
        *,
        every_steps: int | str | None = None,
        every_secs: float | None = None,
        at_steps: Sequence[int | str] | None = None,
    ) -> None:
        self._cadence = CadenceSettings.checked(
            type(self).__name__, every_steps, every_secs, at_steps
        )
        self._scope = gin.current_scope_str()

    def _count_steps(self, scale: StepConverter) -> Cadence:
        """Returns the cadence in steps. A launch calls this before any other method."""
        return self._cadence.in_steps(scale)

    def __call__(self, state: State) -> None:
        """Called on the hook's cadence."""

    def on_start(self, state: State) -> None:
        """Called once a launch, after any checkpoint and `load_state_dict`."""

    def on_summary(self, state: State) -> None:
        """Called after each summary is written. `state.metrics` has all that was in it."""

    def on_checkpoint(self, state: State) -> None:
        """Called once a checkpoint is committed. Training may have moved on by then."""

    def on_evaluation(self, state: State) -> None:
        """Called after each evaluation in this process."""

    def on_end(self, state: State) -> None:
        """Called once a launch, however it ends."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what each checkpoint keeps: a small nest of dicts, lists, arrays and scalars."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned."""

    def _private_state(self) -> dict[str, Any]:
        """Returns state that may hold examples. It is kept apart, and only until the run ends."""
        return {}

    def _load_private_state(self, state: dict[str, Any]) -> None:
        """Takes back what `_private_state` returned, after `load_state_dict`."""
