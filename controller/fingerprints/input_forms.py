"""Follows a graph's inputs through the ops that change only their type or their form.

Labels may come as a vector or as a matrix of one column, and in any type of integer. That is no
change if the graph first brings them to one form, as Keras's losses do. It is a change if the graph
computes with them as they come, since a vector and a column broadcast differently.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from controller.fingerprints.digests import of_parts

_SECOND_AXIS = ([1], [-1])  # Of a column.


@dataclasses.dataclass(frozen=True)
class _Input:
    """An input of the graph, or what has been made of it by casts and changes of its form.

    Attributes:
      values: A digest of its values.
      is_column: True for a matrix of one column, False for a vector, and None for any other shape.
      is_cast: Whether a cast may have changed its values.
    """

    values: str
    is_column: bool | None
    is_cast: bool = False

    @property
    def digest(self) -> str:
        return f"{self.values} as a column" if self.is_column else self.values


class InputForms:
    """Gives one digest to an input's values in one form, whatever form they came in."""

    def __init__(self) -> None:
        self._inputs: dict[str, _Input] = {}  # By digest.
        self._small_integers: dict[str, list[int]] = {}  # The constants that may be axes or shapes.
        self._column_shapes: set[str] = set()  # The digests of shapes that are [rows, 1].
        self._matches: set[str] = set()  # The digests of what Equal gives, also after a cast.
        self._before_reshape: dict[str, str] = {}  # For each of those that was given such a shape.

    def add_input(self, name: str, shape: tf.TensorShape) -> str:
        """Returns the digest of one of the graph's inputs."""
        if shape.rank == 1:
            return self._add(_Input(name, is_column=False))
        if shape.rank == 2 and shape[1] == 1:
            return self._add(_Input(name, is_column=True))
        return self._add(_Input(name, is_column=None))

    def note_constant(self, digest: str, array: np.ndarray) -> None:
        """Remembers a constant that may be an axis or a shape."""
        if array.dtype.kind == "i" and array.size <= 2:
            self._small_integers[digest] = array.ravel().tolist()

    def note_result(self, digest: str, op: str, operands: Sequence[str]) -> None:
        """Remembers matches that are made into a column, as Keras's accuracy does for a moment."""
        if op == "Pack" and len(operands) == 2 and self._small_integers.get(operands[1]) == [1]:
            self._column_shapes.add(digest)
        elif op == "Equal" or (op == "Cast" and operands[0] in self._matches):
            self._matches.add(digest)
        elif (
            op == "Reshape" and operands[0] in self._matches and operands[1] in self._column_shapes
        ):
            self._before_reshape[digest] = operands[0]

    def result_of(self, node: tf.compat.v1.NodeDef, operands: Sequence[str]) -> str | None:
        """Returns the digest of an op that casts or reshapes an input, and None for any other."""
        if node.op == "Squeeze" and operands[0] in self._before_reshape:
            return self._before_reshape[operands[0]]
        given = self._inputs.get(operands[0]) if operands else None
        if given is None:
            return None
        if node.op == "Cast":
            return self._add(_cast(given, node))
        if given.is_column is None:
            return None
        if node.op == "Shape":  # Code reads the number of rows from it.
            return of_parts(node.op, given.values)
        is_column = self._gives_column(node, operands, given)
        if is_column is None:
            return None
        return self._add(dataclasses.replace(given, is_column=is_column))

    def _gives_column(
        self, node: tf.compat.v1.NodeDef, operands: Sequence[str], given: _Input
    ) -> bool | None:
        """Returns whether the op makes a column or a vector of an input, or None if neither."""
        argument = self._small_integers.get(operands[-1])
        if node.op == "Reshape" and argument in ([-1], [-1, 1]):
            return argument == [-1, 1]
        if not given.is_column:
            return True if node.op == "ExpandDims" and argument in _SECOND_AXIS else None
        if node.op == "Squeeze" and list(node.attr["squeeze_dims"].list.i) in _SECOND_AXIS:
            return False
        if node.op == "StridedSlice" and argument == [1, 1] and _takes_one_column(node):
            return False
        return None

    def _add(self, found: _Input) -> str:
        self._inputs[found.digest] = found
        return found.digest


def _cast(given: _Input, node: tf.compat.v1.NodeDef) -> _Input:
    """Returns what a Cast makes of an input."""
    source = tf.as_dtype(node.attr["SrcT"].type)
    target = tf.as_dtype(node.attr["DstT"].type)
    if source.is_integer and target == tf.int64:
        return given
    # The first cast's result depends only on the input's values, which the data records.
    values = of_parts(given.values, source.name if given.is_cast else None, target.name)
    return _Input(values, given.is_column, is_cast=True)


def _takes_one_column(node: tf.compat.v1.NodeDef) -> bool:
    """Returns whether a StridedSlice is written `[:, index]` or `[..., index]`."""
    is_unbounded = node.attr["begin_mask"].i == node.attr["end_mask"].i == 1
    takes_all_rows = is_unbounded or node.attr["ellipsis_mask"].i == 1
    return bool(takes_all_rows and node.attr["shrink_axis_mask"].i == 2)
