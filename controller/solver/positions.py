"""Reads from a loss's ops what has become of the positions of a sequence's outputs.

Their shapes cannot tell, since a loss may have as many classes as the sequence has positions.
"""

import enum
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from controller.compat import eager_private

_REDUCTIONS = ("Max", "Mean", "Min", "Prod", "Sum")
_READING_ONLY_SHAPES = ("Rank", "Shape", "Size")
_POSITION_AXIS = 1


class Fate(enum.IntEnum):
    """What has become of the positions. A higher value keeps less of them."""

    KEPT = 0
    SLICED = 1
    REDUCED = 2


def fate(losses: tf.Tensor, outputs: Sequence[tf.Tensor]) -> Fate:
    """Returns the fate on the path from the outputs that keeps the most of their positions."""
    identify: Callable[[tf.Tensor], int]
    if tf.is_symbolic_tensor(losses):
        identify = id
        sources = [output for output in outputs if tf.is_symbolic_tensor(output)]
        ops = [
            (op, list(map(id, op.inputs)), list(map(id, op.outputs)))
            for op in losses.graph.get_operations()
        ]
    else:
        identify = eager_private.tensor_id
        sources = [output for output in outputs if isinstance(output, tf.Tensor)]
        ops = [(op, op.input_ids, op.output_ids) for op in eager_private.logged_ops()]
    fates = {identify(source): Fate.KEPT for source in sources}
    for op, input_ids, output_ids in ops:  # They come in the order in which they were made.
        input_fates = [fates[tensor] for tensor in input_ids if tensor in fates]
        if input_fates and op.type not in _READING_ONLY_SHAPES:
            output_fate = max(min(input_fates), _effect_of(op, sources[0].shape.rank))
            for tensor in output_ids:
                fates.setdefault(tensor, output_fate)
    return fates.get(identify(losses), Fate.KEPT)


def _effect_of(op: tf.Operation | eager_private.LoggedOp, rank: int) -> Fate:
    """Returns what one op does to the positions of outputs of this rank."""
    if op.type in _REDUCTIONS and op.inputs[0].shape.rank == rank:
        axes = tf.get_static_value(op.inputs[1])
        reduces_positions = axes is not None and _POSITION_AXIS in np.ravel(axes) % rank
        return Fate.REDUCED if reduces_positions else Fate.KEPT
    if op.type == "StridedSlice":
        return _effect_of_slice(op)
    return Fate.KEPT


def _effect_of_slice(op: tf.Operation | eager_private.LoggedOp) -> Fate:
    if op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        return Fate.KEPT
    axis_bit = 1 << _POSITION_AXIS
    if op.get_attr("shrink_axis_mask") & axis_bit:
        return Fate.REDUCED
    indexes_positions = (op.inputs[1].shape[0] or 0) > _POSITION_AXIS
    takes_them_all = op.get_attr("begin_mask") & op.get_attr("end_mask") & axis_bit
    return Fate.SLICED if indexes_positions and not takes_them_all else Fate.KEPT
