"""Finds the examples in which two batches differ, and names them without showing their values."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from controller.jobs.diff import closeness

_MAX_ROWS_NAMED = 512  # To name a row, a reader works out its whole batch's order again.
_MAX_NAMES_SHOWN = 4

_Arrays = Mapping[str, np.ndarray]  # A batch's tensors by name.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchDifference:
    """How two batches differ.

    Attributes:
      examples, other_examples: The names that each run has for the first rows which differ.
    """

    message: str
    examples: list[str] = dataclasses.field(default_factory=list)
    other_examples: list[str] = dataclasses.field(default_factory=list)
    is_rounding: bool = False


def worth_naming(batch: _Arrays, rival: _Arrays | None) -> list[int]:
    """Returns the first rows that differ from the other run's, or any first rows if it has none."""
    if rival is None:
        size = next((len(array) for array in batch.values() if array.ndim), 0)
        return list(range(min(size, _MAX_ROWS_NAMED)))
    if _describe_other_form(batch, rival):
        return []
    return _differing_rows(batch, rival)[:_MAX_ROWS_NAMED]


def compare(
    this: _Arrays, other: _Arrays, *, names: Mapping[int, str], other_names: Mapping[int, str]
) -> BatchDifference | None:
    """Returns how two batches differ, or None if they do not.

    Args:
      names, other_names: Each run's names for some of its rows.
    """
    if message := _describe_other_form(this, other):
        return BatchDifference(message=message)
    pairs = {
        name: (ours, theirs)
        for (name, ours), theirs in zip(this.items(), other.values(), strict=True)
        if not closeness.are_same(ours, theirs)
    }
    if not pairs:
        return None
    rows = _differing_rows(this, other)
    ours = [names[row] for row in rows if row in names]
    theirs = [other_names[row] for row in rows if row in other_names]
    count = f"{len(rows):,} example{'' if len(rows) == 1 else 's'}"
    named_by_both = [row for row in rows if row in names and row in other_names]
    if any(names[row] != other_names[row] for row in named_by_both):
        message = f"This run had {count} ({_list(ours)}), where the other had {_list(theirs)}."
    else:
        message = (
            f"The {' and '.join(pairs)} differ in {count} ({_list(max(ours, theirs, key=len))})."
        )
    is_rounding = all(_differ_by_rounding(*pair) for pair in pairs.values())
    return BatchDifference(
        message=message, examples=ours, other_examples=theirs, is_rounding=is_rounding
    )


def _describe_other_form(this: _Arrays, other: _Arrays) -> str | None:
    """Says how the batches differ, if they cannot be compared row by row."""
    if len(this) != len(other):
        return f"It has {', '.join(this)} in this run, and {', '.join(other)} in the other."
    for (name, ours), theirs in zip(this.items(), other.values(), strict=True):
        if ours.ndim and theirs.ndim and len(ours) != len(theirs):
            return f"It has {len(ours):,} examples in this run, and {len(theirs):,} in the other."
        if ours.shape != theirs.shape:
            return f"Its {name} are {ours.shape} in this run, and {theirs.shape} in the other."
    return None


def _differing_rows(this: _Arrays, other: _Arrays) -> list[int]:
    rows: set[int] = set()
    for ours, theirs in zip(this.values(), other.values(), strict=True):
        if not ours.ndim:
            continue
        differs = ours != theirs
        if ours.dtype.kind == theirs.dtype.kind == "f":
            differs &= ~(np.isnan(ours) & np.isnan(theirs))
        rows.update(np.nonzero(differs)[0].tolist())
    return sorted(rows)


def _differ_by_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    are_floats = first.dtype.kind == second.dtype.kind == "f"
    return are_floats and bool(closeness.differ_in_last_bits(first, second).all())


def _list(names: list[str]) -> str:
    is_long = len(names) > _MAX_NAMES_SHOWN
    return ", ".join([*names[:_MAX_NAMES_SHOWN], "..."] if is_long else names)
