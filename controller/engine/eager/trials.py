"""Calls eager code to see what it does, and undoes that."""

import dataclasses
import gc
from collections.abc import Callable

import tensorflow as tf

from controller.compat import eager_private, graphs
from controller.compat.eager_private import VariableUse
from controller.support import generators
from controller.types import Nest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """What one call did.

    Attributes:
      used: The variables that it used and that outlive it, in order of first use.
      written: Those of them that it wrote.
      eager_ops: The types of the ops that it ran eagerly.
      traced_ops: The types of the ops in the traced functions that it called.
    """

    result: Nest
    used: list[tf.Variable]
    written: list[tf.Variable]
    eager_ops: set[str]
    traced_ops: set[str]


def run(function: Callable[[], Nest]) -> Trial:
    """Calls `function`, and puts back the variables and the generators of NumPy and Python."""
    watch = eager_private.VariableWatch()
    with generators.in_turn(), generators.preserved():
        try:
            with watch.watching():
                result = function()
        finally:
            for use in watch.uses.values():
                _undo(use)
    if any(use.is_new for use in watch.uses.values()):
        gc.collect()  # A variable that was made for this call alone belongs in no checkpoint.
    uses = [(use.variable(), use.is_written) for use in watch.uses.values()]
    lasting = [(variable, is_written) for variable, is_written in uses if variable is not None]
    return Trial(
        result=result,
        used=[variable for variable, _ in lasting],
        written=[variable for variable, is_written in lasting if is_written],
        eager_ops=watch.op_types,
        traced_ops=graphs.ops_in(*watch.functions),
    )


def _undo(use: VariableUse) -> None:
    variable = use.variable()
    if variable is None or not use.is_written:
        return
    was_empty = use.before.shape.num_elements() == 0  # Then the call has given it its size.
    variable.assign(tf.zeros_like(variable) if was_empty else use.before)
