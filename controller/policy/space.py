"""Describes what a sweep may try. Values are in gin's syntax, so a choice can be any gin value."""

import dataclasses
import itertools
import math
import numbers
import random
import re
from collections.abc import Mapping

from controller.errors import ConfigError
from controller.support import checks, secrets

SETTING = "Sweep.space"
_SHAPES = "a list of choices, or {'low': ..., 'high': ..., 'log': True}"
_MAX_GRID = 1_000_000


@dataclasses.dataclass(frozen=True)
class Choices:
    """A list of values to choose from."""

    texts: tuple[str, ...]

    def examples(self) -> list[str]:
        """Returns every choice."""
        return list(self.texts)

    def __str__(self) -> str:
        return f"[{', '.join(self.texts)}]"


@dataclasses.dataclass(frozen=True)
class Range:
    """A range of numbers that includes both ends. If both are whole, so is every value."""

    low: float
    high: float
    log: bool

    def __str__(self) -> str:
        return repr(dataclasses.asdict(self))

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def examples(self) -> list[str]:
        """Returns the ends, and a value between them that is not round, as most will not be."""
        inner = self.low + (self.high - self.low) / math.pi
        if self.is_whole:
            inner = round(inner)
        return [repr(self.rounded(self.low)), repr(self.rounded(self.high)), repr(inner)]

    def rounded(self, value: float) -> float:
        """Rounds a value within the range, to one that is pleasant to read and to type again."""
        if self.is_whole:
            return round(value)
        # A range that is narrow for the size of its values needs more digits.
        narrowness = max(abs(value) / (self.high - self.low), 1)
        digits = 4 + int(math.log10(narrowness))
        short = float(f"{value:.{digits}g}")
        return float(min(max(short, self.low), self.high))


Space = Mapping[str, Choices | Range]


def checked(space: object) -> Space:
    """Checks the user's `Sweep.space`, and returns its dimensions, sorted by name."""
    if not isinstance(space, Mapping) or not space:
        raise checks.reject(SETTING, space, f"a dict from gin names to {_SHAPES}")
    for name in space:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w./]*", name)):
            raise _bad(name, "is no gin name, such as 'Solver.base_learning_rate'")
    for name, choices in space.items():
        if secrets.MASK in repr(secrets.masked(name, choices)):
            raise ConfigError(
                f"{SETTING} has a secret for {name}, and a sweep stores its space. Bind the secret "
                "by itself, and sweep over the rest of the value.",
                setting=SETTING,
            )
    return {name: _dimension(name, space[name]) for name in sorted(space)}


def grid(space: Space, seed: int) -> list[dict[str, str]]:
    """Returns every combination of choices, shuffled so that a part of them is a fair sample."""
    choices = []
    for name, dimension in space.items():
        if isinstance(dimension, Range):
            raise _bad(name, "is a range, and the sampler 'grid' takes only lists")
        choices.append(dimension.texts)
    if math.prod(map(len, choices)) > _MAX_GRID:
        raise ConfigError(f"The grid has over {_MAX_GRID:,} points. Use 'random'.", setting=SETTING)
    points = [dict(zip(space, values, strict=True)) for values in itertools.product(*choices)]
    random.Random(seed).shuffle(points)
    return points


def _dimension(name: str, given: object) -> Choices | Range:
    if isinstance(given, list | tuple):
        if not given:
            raise _bad(name, "has no choices")
        distinct = dict.fromkeys(map(repr, given))
        return Choices(tuple(distinct))
    if not isinstance(given, Mapping) or set(given) - {"log"} != {"low", "high"}:
        raise _bad(name, f"must be {_SHAPES}, not {given!r}")
    low = given["low"]
    high = given["high"]
    log = given.get("log", False)
    if not (_is_number(low) and _is_number(high) and isinstance(log, bool)):
        raise _bad(name, f"needs numbers for low and high, and True or False for log: {given!r}")
    if low >= high:
        raise _bad(name, f"is an empty range: its low, {low}, is not below its high, {high}")
    if log and low <= 0:
        raise _bad(name, "is a log range, so its low must be above 0")
    dimension = Range(low, high, log)
    if dimension.is_whole and high - low == 1:
        raise _bad(name, f"has only two whole numbers. Write {low}.0 for a range, or list them")
    return dimension


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _bad(name: object, problem: str) -> ConfigError:
    return ConfigError(f"In {SETTING}, {name!r} {problem}.", setting=SETTING)
