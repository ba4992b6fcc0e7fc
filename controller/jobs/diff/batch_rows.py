"""Finds the examples in which two batches differ, and names them without showing their values."""

import dataclasses

import numpy as np

from controller.jobs.diff import closeness
from controller.jobs.measuring.record import StepRecord
from controller.support.messages import some


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchDifference:
    """How two batches differ.

    Attributes:
      examples, other_examples: The names that each run has for the rows which differ.
    """

    message: str
    examples: list[str] = dataclasses.field(default_factory=list)
    other_examples: list[str] = dataclasses.field(default_factory=list)
    is_rounding: bool = False


def compare(this: StepRecord, other: StepRecord) -> BatchDifference | None:
    """Returns how the batches of two steps differ, or None if they do not."""
    if message := _describe_other_form(this, other):
        return BatchDifference(message=message)
    pairs = {
        name: (ours, theirs)
        for (name, ours), theirs in zip(this.batch.items(), other.batch.values(), strict=True)
        if not closeness.are_same(ours, theirs)
    }
    if not pairs:
        return None
    rows = sorted({row for pair in pairs.values() for row in _differing_rows(*pair)})
    ours = _names(this, rows)
    theirs = _names(other, rows)
    if ours != theirs:
        message = f"This run had {some(ours, 'example', 4)}, where the other had {_list(theirs)}."
    else:
        message = f"The {' and '.join(pairs)} differ in {some(ours, 'example', 4)}."
    is_rounding = all(_differ_by_rounding(*pair) for pair in pairs.values())
    return BatchDifference(
        message=message, examples=ours, other_examples=theirs, is_rounding=is_rounding
    )


def _describe_other_form(this: StepRecord, other: StepRecord) -> str | None:
    """Says how the batches differ, if they cannot be compared row by row."""
    if len(this.batch) != len(other.batch):
        return f"It has {', '.join(this.batch)} in this run, and {', '.join(other.batch)} in the other."
    for (name, ours), theirs in zip(this.batch.items(), other.batch.values(), strict=True):
        if ours.ndim and theirs.ndim and len(ours) != len(theirs):
            return f"It has {len(ours):,} examples in this run, and {len(theirs):,} in the other."
        if ours.shape != theirs.shape:
            return (
                f"Its {name} are {ours.shape} in this run, and {theirs.shape} in the other."
            )
    return None


def _differing_rows(first: np.ndarray, second: np.ndarray) -> list[int]:
    if not first.ndim:
        return []
    return [
        row
        for row in range(len(first))
        if not closeness.are_same(first[row : row + 1], second[row : row + 1])
    ]


def _differ_by_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    are_floats = first.dtype.kind == second.dtype.kind == "f"
    return are_floats and bool(closeness.differ_in_last_bits(first, second).all())


def _names(record: StepRecord, rows: list[int]) -> list[str]:
    if record.examples is None:
        return [f"row {row} of the batch" for row in rows]
    return [record.examples[row] for row in rows]


def _list(names: list[str]) -> str:
    return ", ".join([*names[:4], "..."] if len(names) > 4 else names)
