"""Decides when something is due, by the step or by the time that the caller passes in."""

import bisect
import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction

from controller.policy import durations
from controller.policy.durations import Duration, StepConverter, Steps
from controller.support import checks

Clock = Callable[[], float]

DEFAULT_EVERY_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class CadenceSettings:
    """A cadence as the user wrote it."""

    every_steps: Steps | None = None
    every_secs: float | None = None
    at_steps: tuple[Steps, ...] = ()

    @classmethod
    def checked(
        cls, owner: str, every_steps: object, every_secs: object, at_steps: object
    ) -> "CadenceSettings":
        """Checks the settings of the hook named `owner`. If it has none, returns UNSET."""
        if every_steps is None and every_secs is None and at_steps is None:
            return UNSET
        named = checks.as_list(at_steps)
        hint = "For never, write at_steps = []."
        return cls(
            every_steps=durations.optional(f"{owner}.every_steps", every_steps, hint=hint),
            every_secs=checks.optional_positive(f"{owner}.every_secs", every_secs),
            at_steps=tuple(durations.checked(f"{owner}.at_steps", at, minimum=0) for at in named),
        )

    def in_steps(self, scale: StepConverter) -> "Cadence":
        """Returns the cadence with its epochs and percentages turned into steps."""
        every = self.every_steps
        return Cadence(
            every_steps=None if every is None else scale.period(every),
            every_secs=self.every_secs,
            at_steps=tuple(sorted({scale.steps(count) for count in self.at_steps})),
            period_as_written=every.text if isinstance(every, Duration) else None,
        )


# The default. Compare with `is`, since a user may write an equal cadence.
UNSET = CadenceSettings(every_steps=DEFAULT_EVERY_STEPS)


@dataclasses.dataclass(frozen=True)
class Cadence:
    """Says when something is due, in steps and seconds.

    Attributes:
      every_steps: It is due on each multiple of this, rounded up.
      every_secs: It is due this long after it was last done.
      at_steps: It is due on these steps, which are sorted.
      period_as_written: The user's words for `every_steps`, such as "2 epochs".
      start: The step that the multiples count from.
    """

    every_steps: int | Fraction | None = None
    every_secs: float | None = None
    at_steps: tuple[int, ...] = ()
    period_as_written: str | None = dataclasses.field(default=None, compare=False)
    start: int = 0

    def includes(self, step: int) -> bool:
        """Returns whether it is due at `step`. Step 0 is included only if `at_steps` names it."""
        return self.next_after(step - 1) == step

    def next_after(self, step: int) -> int | None:
        """Returns the first step after `step` at which it is due, if there is one."""
        position = bisect.bisect_right(self.at_steps, step)
        candidates = list(self.at_steps[position : position + 1])
        if self.every_steps:
            periods_passed = max(step - self.start, 0) // self.every_steps
            candidates.append(self.start + math.ceil((periods_passed + 1) * self.every_steps))
        return min(candidates, default=None)

    def __str__(self) -> str:
        parts = []
        if self.every_steps:
            steps = f"{round(float(self.every_steps), 2):,}".removesuffix(".0") + " steps"
            written = self.period_as_written
            parts.append(f"every {written} ({steps})" if written else f"every {steps}")
        if self.every_secs:
            parts.append(f"every {self.every_secs:g} s")
        if self.at_steps:
            parts.append(f"at {len(self.at_steps)} named steps")
        return " and ".join(parts) or "on no cadence"


class StepRate:
    """Turns seconds into steps, at the rate of the latest loop."""

    # Early steps can be deceptively quick (a full prefetch buffer), so trust grows gradually.
    _GROWTH = 8

    def __init__(self) -> None:
        self._secs_per_step = 0.0
        self._trusted_steps = 1

    def measure(self, steps: int, secs: float) -> None:
        """Notes that a loop of `steps` took `secs`."""
        self._secs_per_step = secs / steps
        self._trusted_steps = max(self._trusted_steps, steps * self._GROWTH)

    def steps_in(self, secs: float) -> int:
        """Returns the fewest steps that take `secs`, as far as the measurement can be trusted."""
        if secs <= 0:
            return 1
        if secs >= self._trusted_steps * self._secs_per_step:
            return self._trusted_steps
        return math.ceil(secs / self._secs_per_step)


class Throttle:
    """Limits how often evaluations start, and their share of wall time."""

    def __init__(self, throttle_secs: float, max_time_share: float | None, now: float) -> None:
        self._throttle_secs = throttle_secs
        self._max_time_share = max_time_share
        self._created_at = now
        self._last_start: float | None = None
        self._last_secs = 0.0
        self._total_secs = 0.0

    def record(self, start: float, end: float) -> None:
        """Notes when an evaluation started and ended."""
        self._last_start = start
        self._last_secs = end - start
        self._total_secs += end - start

    def why_not_now(self, now: float) -> str | None:
        """Returns why an evaluation must wait, or None if it may start."""
        if self._last_start is None:
            return None
        waited = now - self._last_start
        if waited < self._throttle_secs:
            return (
                f"the last one started {waited:.1f} s ago, "
                f"and EvalHook.throttle_secs is {self._throttle_secs:g}"
            )
        # Judge by where one more evaluation would leave the share.
        spent = self._total_secs + self._last_secs
        elapsed = now - self._created_at + self._last_secs
        if self._max_time_share is not None and spent > self._max_time_share * elapsed:
            return (
                f"it would bring evaluation to {spent / elapsed:.0%} of wall time, "
                f"and EvalHook.max_time_share is {self._max_time_share:g}"
            )
        return None
