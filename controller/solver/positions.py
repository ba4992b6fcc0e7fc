"""Reads from a traced loss what has become of the positions of a sequence's outputs.

Their shapes cannot tell, since a loss may have as many classes as the sequence has positions.
"""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_REDUCTIONS = ("Max", "Mean", "Min", "Prod", "Sum")
_READING_ONLY_SHAPES = ("Rank", "Shape", "Size")
_POSITIONS = 1  # The axis.


class Fate(enum.IntEnum):
    KEPT = 0
    SLICED = 1
    REDUCED = 2


def fate(losses: tf.Tensor, outputs: Sequence[Any]) -> Fate:
    """Returns the fate on the path from the outputs that keeps the most of their positions."""
    sources = [each for each in outputs if tf.is_symbolic_tensor(each)]
    if not (sources and tf.is_symbolic_tensor(losses)):
        return Fate.KEPT
    fates = {id(each): Fate.KEPT for each in sources}
    for op in losses.graph.get_operations():  # In the order in which they were made.
        reaching = [fates[id(each)] for each in op.inputs if id(each) in fates]
        if reaching and op.type not in _READING_ONLY_SHAPES:
            after = max(min(reaching), _effect_of(op, sources[0].shape.rank))
            for each in op.outputs:
                fates.setdefault(id(each), after)
    return fates.get(id(losses), Fate.KEPT)


def _effect_of(op: tf.Operation, rank: int) -> Fate:
    if op.type in _REDUCTIONS and op.inputs[0].shape.rank == rank:
        axes = tf.get_static_value(op.inputs[1])
        return (
            Fate.REDUCED if axes is not None and _POSITIONS in np.ravel(axes) % rank else Fate.KEPT
        )
    if op.type != "StridedSlice" or op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        return Fate.KEPT
    bit = 1 << _POSITIONS
    if op.get_attr("shrink_axis_mask") & bit:
        return Fate.REDUCED
    is_named = (op.inputs[1].shape[0] or 0) > _POSITIONS
    is_whole = op.get_attr("begin_mask") & op.get_attr("end_mask") & bit
    return Fate.SLICED if is_named and not is_whole else Fate.KEPT
