"""What a sweep may try. Values are in gin's syntax, so a choice can be anything that gin binds."""

import dataclasses
import itertools
import math
import numbers
import random
import re
from collections.abc import Mapping
from typing import Any

from controller.errors import ConfigError
from controller.support import checks, secrets

SETTING = "Sweep.space"
_SHAPES = "a list of choices, or {'low': ..., 'high': ..., 'log': True}"
_MAX_GRID = 1_000_000


@dataclasses.dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]

    def examples(self) -> list[str]:
        return list(self.texts)

    def __str__(self) -> str:
        return f"[{', '.join(self.texts)}]"


@dataclasses.dataclass(frozen=True)
class Range:
    """Both ends are included. It is of whole numbers if both are."""

    low: float
    high: float
    log: bool

    def __str__(self) -> str:
        return repr(dataclasses.asdict(self))

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def examples(self) -> list[str]:
        """The ends, and a value that is not round, as most will be."""
        inner = self.low + (self.high - self.low) / math.pi
        values = self.rounded(self.low), self.rounded(self.high)
        return list(map(repr, (*values, round(inner) if self.is_whole else inner)))

    def rounded(self, value: float) -> float:
        """To what is pleasant to read, and to type again."""
        if self.is_whole:
            return round(value)
        digits = 4 + max(int(math.log10(max(abs(value) / (self.high - self.low), 1))), 0)
        return float(min(max(float(f"{value:.{digits}g}"), self.low), self.high))


Space = Mapping[str, Choices | Range]


def checked(space: Any) -> Space:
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
    """Shuffled, so that a part of it is a fair sample."""
    choices = {}
    for name, each in space.items():
        if isinstance(each, Range):
            raise _bad(name, "is a range, and the sampler 'grid' takes only lists")
        choices[name] = each.texts
    if math.prod(map(len, choices.values())) > _MAX_GRID:
        raise ConfigError(f"The grid has over {_MAX_GRID:,} points. Use 'random'.", setting=SETTING)
    points = [dict(zip(space, each, strict=True)) for each in itertools.product(*choices.values())]
    random.Random(seed).shuffle(points)
    return points


def _dimension(name: str, given: Any) -> Choices | Range:
    if isinstance(given, list | tuple):
        if not given:
            raise _bad(name, "has no choices")
        return Choices(tuple(dict.fromkeys(map(repr, given))))
    if not isinstance(given, Mapping) or {*given} - {"log"} != {"low", "high"}:
        raise _bad(name, f"must be {_SHAPES}, not {given!r}")
    low, high, log = given["low"], given["high"], given.get("log", False)
    if not (_is_number(low) and _is_number(high) and isinstance(log, bool)):
        raise _bad(name, f"needs numbers for low and high, and True or False for log: {given!r}")
    if low >= high:
        raise _bad(name, f"is an empty range: its low, {low}, is not below its high, {high}")
    if log and low <= 0:
        raise _bad(name, "is a log range, so its low must be above 0")
    if (found := Range(low, high, log)).is_whole and high - low == 1:
        raise _bad(name, f"has only two whole numbers. Write {low}.0 for a range, or list them")
    return found


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _bad(name: Any, problem: str) -> ConfigError:
    return ConfigError(f"In {SETTING}, {name!r} {problem}.", setting=SETTING)
