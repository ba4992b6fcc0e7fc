"""Tells a variable that was added or removed from one whose saved value a load would lose."""

import logging
from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.migration import format_1_tensors
from controller.records.acceptance import Acceptance
from controller.support.messages import some

_log = logging.getLogger("epicycle")

# Variables that no attribute leads to are numbered.
_NUMBERED = ("other/", format_1_tensors.UNPLACED)


def require_none_lost(
    saved: TensorReader,
    variables: Mapping[str, tf.Variable],
    unknown: Collection[str],
    acceptance: Acceptance,
) -> None:
    """Refuses to go on if a variable seems to have been renamed, renumbered or reshaped.

    Args:
      variables: All that are to be loaded, by key.
      unknown: The checkpoint's keys for the Task that have no place now.
    """
    fresh = [key for key, variable in variables.items() if saved.misfit(key, variable)]
    numbered = [key for key in saved.shapes if key.startswith(_NUMBERED)]
    left_over = [*sorted(unknown), *(key for key in numbered if key not in variables)]
    pairs = [(old, new) for old in left_over for new in fresh]
    # One variable more or less moves the numbers of all that come after it.
    numbered_now = [key for key in variables if key.startswith(_NUMBERED)]
    if len(numbered) != len(numbered_now):
        pairs += [(old, new) for old in numbered for new in numbered_now if old != new]

    heirs: dict[str, list[str]] = {}
    for old, new in pairs:
        if not saved.misfit(old, variables[new]):
            heirs.setdefault(old, []).append(new)
    lost = [key for key in fresh if key in saved.shapes]
    for old, candidates in heirs.items():
        value = saved.read(old)
        # A constant, such as a teacher's weight, has its value again under the new name.
        if not any(new in fresh and np.array_equal(value, variables[new]) for new in candidates):
            lost.append(old)
    if lost:
        acceptance.require(
            f"The values of {some(sorted(set(lost)))} in {saved.prefix} would be lost, or go to "
            "other variables, since their names, shapes or order have changed.",
            "Give them the names and shapes that they had, and keep any new variable in an "
            "attribute of the Task.",
        )
    if left_over:
        _log.info("Nothing uses %s of %s any more.", some(left_over, "tensor"), saved.prefix)
    if fresh:
        _log.info("%s has no value for %s, which start afresh.", saved.prefix, some(fresh))
