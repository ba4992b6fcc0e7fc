"""What a hook is, and what it is told."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gin

from controller.policy.cadence import DEFAULT_EVERY_STEPS, Cadence

if TYPE_CHECKING:
    from controller.run import Run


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
      checkpoint: In `on_checkpoint`, the prefix of the checkpoint that was committed.
      request_stop: Called with a reason, ends the run at this boundary.
    """

    step: int
    train_steps: int
    model: Any
    metrics: Mapping[str, float]
    model_dir: str
    status: str
    checkpoint: str | None = None
    request_stop: Callable[[str], None]


class Stage(enum.IntEnum):
    """The order at a loop boundary: a checkpoint holds its step's hook state, and is safe first."""

    SETUP = enum.auto()
    SUMMARY = enum.auto()
    USER = enum.auto()
    CHECKPOINT = enum.auto()
    EVALUATION = enum.auto()
    BEST = enum.auto()
    EARLY_STOPPING = enum.auto()
    RETENTION = enum.auto()


class Hook:
    """Code that runs between inner loops. Subclass it, and override what you need.

    Args:
      every_steps: Call the hook on each multiple of this.
      every_secs: Call it once this long has passed since its last call.
      at_steps: Call it on these steps. With none of the three, it is called every 1000 steps.
    """

    # For subclasses whose __init__ does not call ours.
    _cadence = Cadence(DEFAULT_EVERY_STEPS)
    _scope = ""

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        at_steps: Sequence[int] | None = None,
    ) -> None:
        self._cadence = Cadence.checked(type(self).__name__, every_steps, every_secs, at_steps)
        self._scope = gin.current_scope_str()

    def __call__(self, state: State) -> None:
        """Called on the hook's cadence."""

    def on_start(self, state: State) -> None:
        """Called once a launch, after any checkpoint and `load_state_dict`."""

    def on_checkpoint(self, state: State) -> None:
        """Called once a checkpoint is committed. Training may have moved on by then."""

    def on_evaluation(self, state: State) -> None:
        """Called after each evaluation in this process."""

    def on_end(self, state: State) -> None:
        """Called once a launch, however it ends."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in each checkpoint: a small nest of dicts, lists, arrays and scalars."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned."""


class BuiltinHook(Hook):
    """One of the framework's own hooks, which see the whole run and every boundary."""

    stage = Stage.USER
    run: "Run"
    _cadence = Cadence()

    def __init__(self, **cadence: Any) -> None:
        """One that passes no cadence has none, and so never cuts a loop."""
        if cadence:
            super().__init__(**cadence)

    def before_loop(self, end_step: int) -> None:
        """Called before an inner loop that is to end at `end_step`."""

    def at_boundary(self, due: bool) -> None:
        """Must be safe to repeat at one step: a restart and the end of a run both do so."""

    def stop_settings(self) -> str:
        """Settings that, once changed, let a run that stopped early go on."""
        return ""
