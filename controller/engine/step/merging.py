"""Tells from a step's graph whether batches that were scored apart can be added up.

They can if all that it writes is a sum, and no running sum goes into another or into its logs.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf

from controller.compat import graphs, tf_private
from controller.compat.variables import handles_of

_ADDING_OPS = (
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceScatterAdd",
    "ResourceScatterSub",
    "ResourceScatterNdAdd",
    "ResourceScatterNdSub",
)
_OTHER_STATE = {
    "PyFunc": "calls a numpy_function without stateful=False",
    "EagerPyFunc": "calls a py_function",
    "LookupTableInsertV2": "writes to a lookup table",
} | dict.fromkeys(graphs.STATEFUL_RANDOM_OPS, "draws random numbers")


def why_unmergeable(
    step: Any,
    whole_variable: Callable[[tf.Variable], tf.Variable],
    *,
    zeroed: Collection[tf.Variable] = (),
    unread: Collection[tf.Variable] = (),
) -> str | None:
    """Takes a concrete function.

    Args:
      whole_variable: Gives the one that a replica's copy belongs to.
      zeroed: Sums that are at zero whenever the step begins, so that it may read them.
      unread: Variables that no score comes from.
    """
    if ops := sorted(graphs.ops_in(step) & _OTHER_STATE.keys()):
        return f"its step {_OTHER_STATE[ops[0]]}"
    written = {id(v.handle): v for v in tf_private.variables_used_by(step, written=True)}
    owners = {
        id(placeholder): whole_variable(written[id(handle)])
        for handle, placeholder in step.graph.captures
        if id(handle) in written
    }
    flow = _Flow(owners, handles_of(zeroed), handles_of(unread))
    culprit = flow.first_culprit(step.graph)
    if culprit is None:
        return None
    return f"{culprit.name.partition(':')[0]!r} is not just a sum over the examples"


class _Flow:
    """Follows the values of the written variables through a graph."""

    def __init__(self, owners: dict[int, Any], zeroed: set[int], unread: set[int]) -> None:
        self._owners, self._zeroed, self._unread = owners, zeroed, unread
        self._running: dict[tf.Operation, Any] = {}  # A running sum that each op depends on.

    def first_culprit(self, graph: Any) -> Any:
        for op in graph.get_operations():  # Each comes after its inputs.
            touched = [self._owners[id(each)] for each in op.inputs if id(each) in self._owners]
            self._running[op] = self._behind(op.inputs)
            for variable in touched:
                if op.type.startswith(graphs.READING_OPS):
                    if self._zeroed.isdisjoint(handles_of([variable])):
                        self._running[op] = variable
                elif self._unread.isdisjoint(handles_of([variable])):
                    if (amounts := self._amounts_added(op, variable)) is None:
                        return variable
                    if (running := self._behind(amounts)) is not None:
                        return running
        return self._behind(graph.outputs)

    def _behind(self, tensors: Iterable[tf.Tensor]) -> Any:
        found = (self._running[each.op] for each in tensors)
        return next((each for each in found if each is not None), None)

    def _amounts_added(self, op: tf.Operation, variable: Any) -> list[tf.Tensor] | None:
        """None if `op` does anything else to it. Keras 3 assigns the old value plus an amount."""
        if op.type in _ADDING_OPS:
            return list(op.inputs[1:])
        if op.type != "AssignVariableOp":
            return None
        value = graphs.without_identities(op.inputs[1]).op
        for place in {"AddV2": (0, 1), "Sub": (0,)}.get(value.type, ()):
            old = graphs.without_identities(value.inputs[place]).op
            if old.type == "ReadVariableOp" and self._owners.get(id(old.inputs[0])) is variable:
                return [value.inputs[1 - place]]
        return None
