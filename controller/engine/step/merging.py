"""Tells from a step's graph whether batches that were scored apart can be added up.

They can if all that it writes is a sum, and no running sum goes into another or into its logs.
"""

from collections.abc import Callable, Collection, Iterable

import tensorflow as tf

from controller.compat import graphs, tf_private
from controller.compat.variables import handles_of
from controller.engine.eager.function import EagerFunction
from controller.types import ConcreteFunction

# Returns the variable that a replica's copy belongs to.
WholeVariable = Callable[[tf.Variable], tf.Variable]

_ADDING_OPS = (
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceScatterAdd",
    "ResourceScatterSub",
    "ResourceScatterNdAdd",
    "ResourceScatterNdSub",
)
# For an op whose result is assigned to a sum, which of its inputs may be the old value.
_OLD_VALUE_INPUTS = {"AddV2": (0, 1), "Sub": (0,)}
# What each op does that has state outside the variables.
_OTHER_STATE = {
    "PyFunc": "calls a numpy_function without stateful=False",
    "EagerPyFunc": "calls a py_function",
    "LookupTableInsertV2": "writes to a lookup table",
} | dict.fromkeys(graphs.STATEFUL_RANDOM_OPS, "draws random numbers")


def why_unmergeable(
    step: ConcreteFunction,
    whole_variable: WholeVariable,
    *,
    zeroed: Collection[tf.Variable] = (),
    unread: Collection[tf.Variable] = (),
) -> str | None:
    """Returns why the batches that `step` scores apart do not add up, or None if they do.

    Args:
      zeroed: Sums that are at zero whenever the step begins, so that it may read them.
      unread: Variables that no score comes from.
    """
    if isinstance(step, EagerFunction):
        return "its step runs eagerly"
    if ops := sorted(graphs.ops_in(step) & _OTHER_STATE.keys()):
        return f"its step {_OTHER_STATE[ops[0]]}"
    written = {
        id(variable.handle): variable
        for variable in tf_private.variables_used_by(step, written=True)
    }
    owners = {
        id(placeholder): whole_variable(written[id(handle)])
        for handle, placeholder in step.graph.captures
        if id(handle) in written
    }
    flow = _SumFlow(owners, zeroed=handles_of(zeroed), unread=handles_of(unread))
    culprit = flow.first_culprit(step.graph)
    if culprit is None:
        return None
    name = culprit.name.partition(":")[0]
    return f"{name!r} is not just a sum over the examples"


class _SumFlow:
    """Follows the values of the written variables through a graph.

    Args:
      owners: The written variables, by the id of the placeholder that stands for each one's handle.
    """

    def __init__(
        self, owners: dict[int, tf.Variable], *, zeroed: set[int], unread: set[int]
    ) -> None:
        self._owners = owners
        self._zeroed = zeroed
        self._unread = unread
        # For each op so far, a running sum that it depends on.
        self._running: dict[tf.Operation, tf.Variable | None] = {}

    def first_culprit(self, graph: tf.Graph) -> tf.Variable | None:
        """Returns a variable that is no sum, or whose value goes into a sum or an output."""
        for op in graph.get_operations():  # Each comes after its inputs.
            self._running[op] = self._sum_behind(op.inputs)
            for variable in self._variables_of(op):
                handles = handles_of([variable])
                if op.type.startswith(graphs.READING_OPS):
                    if self._zeroed.isdisjoint(handles):
                        self._running[op] = variable
                elif self._unread.isdisjoint(handles):
                    amounts = self._amounts_added(op, variable)
                    culprit = variable if amounts is None else self._sum_behind(amounts)
                    if culprit is not None:
                        return culprit
        return self._sum_behind(graph.outputs)

    def _variables_of(self, op: tf.Operation) -> list[tf.Variable]:
        return [self._owners[id(tensor)] for tensor in op.inputs if id(tensor) in self._owners]

    def _sum_behind(self, tensors: Iterable[tf.Tensor]) -> tf.Variable | None:
        """Returns the first running sum that any of the tensors depends on."""
        sums = (self._running[tensor.op] for tensor in tensors)
        return next((variable for variable in sums if variable is not None), None)

    def _amounts_added(self, op: tf.Operation, variable: tf.Variable) -> list[tf.Tensor] | None:
        """Returns what `op` adds to the variable, or None if it does anything else to it."""
        if op.type in _ADDING_OPS:
            return list(op.inputs[1:])
        if op.type != "AssignVariableOp":
            return None
        # Keras 3 assigns the old value plus an amount.
        new = graphs.without_identities(op.inputs[1]).op
        for index in _OLD_VALUE_INPUTS.get(new.type, ()):
            old = graphs.without_identities(new.inputs[index]).op
            if old.type == "ReadVariableOp" and self._owners.get(id(old.inputs[0])) is variable:
                return [new.inputs[1 - index]]
        return None
