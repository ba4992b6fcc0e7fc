"""Reads counts of steps that are written '3 epochs' or '10%', and turns them into steps."""

import dataclasses
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from controller.errors import ConfigError
from controller.support import checks

# It stands for a number of steps that only the end of the data will tell.
OPEN_ENDED = 10**12

_WRITTEN = re.compile(
    r"\s*([0-9][0-9_]{0,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(epochs?|%)\s*", re.I
)
_HINT = "It also takes '3 epochs' or '10%'."


@dataclasses.dataclass(frozen=True)
class Duration:
    """A number of epochs, or a percentage of the run.

    Attributes:
      text: What the user wrote, for messages.
      setting: The name of the setting that it was written for.
    """

    amount: Fraction
    is_percentage: bool
    text: str = dataclasses.field(compare=False)
    setting: str = dataclasses.field(compare=False)


Steps = int | Duration


def checked(setting: str, value: object, *, minimum: int = 1, hint: str = "") -> Steps:
    """Checks a setting that is a number of steps, a number of epochs or a percentage."""
    if not isinstance(value, str):
        return checks.integer(setting, value, minimum=minimum, hint=hint)
    match = _WRITTEN.fullmatch(value)
    if not match:
        raise checks.reject(setting, value, f"a whole number of at least {minimum}", _HINT)
    amount = Fraction(match[1].replace("_", ""))
    is_percentage = match[2] == "%"
    if minimum and not amount:
        raise checks.reject(setting, value, "more than 0", hint)
    if is_percentage and amount > 100:
        raise checks.reject(setting, value, "at most 100% of the run")
    return Duration(amount=amount, is_percentage=is_percentage, text=value.strip(), setting=setting)


def optional(setting: str, value: object, *, minimum: int = 1, hint: str = "") -> Steps | None:
    """Checks a setting as `checked` does, but also takes None."""
    return None if value is None else checked(setting, value, minimum=minimum, hint=hint)


def checked_length(setting: str, value: object) -> Steps:
    """Checks the length of a run, which cannot be a percentage."""
    length = checked(setting, value)
    if isinstance(length, Duration) and length.is_percentage:
        raise checks.reject(setting, value, "steps or epochs", "A percentage is of this length.")
    return length


def checked_epoch(setting: str, value: Any) -> Fraction | None:
    """Checks the length of an epoch, in steps.

    It need not be whole: 50 examples in batches of 8 are 6.25 steps.
    """
    if checks.optional_positive(setting, value) is None:
        return None
    return Fraction(value).limit_denominator(10**6)


class UnknownEpoch(Exception):
    """The length of an epoch is not known. The message says why."""


def unknown_epoch(why: str) -> Callable[[], Fraction]:
    """Returns a `steps_per_epoch` for a StepConverter, which raises UnknownEpoch."""

    def refuse() -> Fraction:
        raise UnknownEpoch(why)

    return refuse


_WITHOUT_DATA = unknown_epoch("there is no Experiment")


@dataclasses.dataclass(frozen=True)
class StepConverter:
    """Turns durations into steps.

    Attributes:
      length: The run's length, if it is known.
      steps_per_epoch: It may read data, so it is called only when it is needed.
    """

    length: Steps | None
    steps_per_epoch: Callable[[], Fraction] = _WITHOUT_DATA

    @property
    def train_steps(self) -> int | None:
        return None if self.length is None else self.steps(self.length)

    def steps(self, count: Steps) -> int:
        """Returns whole steps, rounded up, so an epoch ends on the step with its last example."""
        if not isinstance(count, Duration):
            return count
        return checks.integer(count.setting, math.ceil(self._exact(count)), minimum=0)

    def period(self, count: Steps | Fraction) -> int | Fraction:
        """Returns a period in steps. It is not rounded, so that its multiples do not drift."""
        exact = max(self._exact(count), Fraction(1)) if isinstance(count, Duration) else count
        return exact.numerator if exact.denominator == 1 else exact

    def _exact(self, count: Duration) -> Fraction:
        named = f"{count.setting} is {count.text!r}"
        if count.is_percentage:
            total = self.train_steps
            if total is None:
                raise ConfigError(f"{named}, but the run's length is not known. Give it in steps.")
            return count.amount * total / 100
        try:
            return count.amount * self.steps_per_epoch()
        except UnknownEpoch as why:
            raise ConfigError(
                f"{named}, but the length of an epoch is not known: {why}. Set "
                "Experiment.steps_per_epoch, or count in steps.",
                setting=count.setting,
            ) from None
