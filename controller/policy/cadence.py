"""When something is due. Plain values: no TensorFlow, and time is passed in."""

import bisect
import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from controller.policy import durations
from controller.policy.durations import Duration, Scale, Steps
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
        cls, owner: str, every_steps: Any, every_secs: Any, at_steps: Any
    ) -> "CadenceSettings":
        """Takes the settings of the hook named `owner`."""
        if every_steps is None and every_secs is None and at_steps is None:
            return UNSET
        named = checks.as_list(at_steps)
        return cls(
            durations.optional(
                f"{owner}.every_steps", every_steps, hint="For never, write at_steps = []."
            ),
            checks.optional_positive(f"{owner}.every_secs", every_secs),
            tuple(durations.checked(f"{owner}.at_steps", each, minimum=0) for each in named),
        )

    def in_steps(self, scale: Scale) -> "Cadence":
        every = self.every_steps
        return Cadence(
            None if every is None else scale.period(every),
            self.every_secs,
            tuple(sorted(set(map(scale.steps, self.at_steps)))),
            every.text if isinstance(every, Duration) else None,
        )


UNSET = CadenceSettings(DEFAULT_EVERY_STEPS)  # Known by its identity.


@dataclasses.dataclass(frozen=True)
class Cadence:
    """Due on multiples of `every_steps`, rounded up, on `at_steps`, and after `every_secs`.

    The multiples count from step `start`.
    """

    every_steps: int | Fraction | None = None
    every_secs: float | None = None
    at_steps: tuple[int, ...] = ()
    period_as_written: str | None = dataclasses.field(default=None, compare=False)
    start: int = 0

    def includes(self, step: int) -> bool:
        """Step 0 is included only by name."""
        return self.next_after(step - 1) == step

    def next_after(self, step: int) -> int | None:
        position = bisect.bisect_right(self.at_steps, step)
        candidates = list(self.at_steps[position : position + 1])
        if self.every_steps:
            passed = max(step - self.start, 0) // self.every_steps
            candidates.append(self.start + math.ceil((passed + 1) * self.every_steps))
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
        self._secs_per_step = secs / steps
        self._trusted_steps = max(self._trusted_steps, steps * self._GROWTH)

    def steps_in(self, secs: float) -> int:
        """The fewest steps that take `secs`, as far as the measurement can be trusted."""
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
        self._last_start = start
        self._last_secs = end - start
        self._total_secs += end - start

    def why_not_now(self, now: float) -> str | None:
        """None if an evaluation may start."""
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
