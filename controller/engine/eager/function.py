"""A Python function that stands where the engine expects a traced one."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from controller.compat.variables import handles_of
from controller.types import BatchSpec, ConcreteFunction, Nest


@dataclasses.dataclass(frozen=True, kw_only=True)
class EagerFunction:
    """Calls Python code eagerly, and has those attributes of a ConcreteFunction that we read.

    Attributes:
      specs: Those of its arguments.
      used, written: The variables that it uses, and those of them that it writes.
      op_types: The types of op that it has been seen to run.
      outline: A graph that uses the variables as the code does. It is never run.
      structured_outputs: The specs of what it returns, if anything needs them.
    """

    call: Callable[..., Nest]
    specs: tuple[BatchSpec, ...]
    used: Sequence[tf.Variable]
    written: Sequence[tf.Variable]
    op_types: set[str]
    outline: ConcreteFunction
    structured_outputs: Nest = None

    def __call__(self, *arguments: Nest) -> Nest:
        return self.call(*arguments)

    @property
    def graph(self) -> tf.Graph:
        return self.outline.graph

    @property
    def captured_inputs(self) -> list[tf.Tensor]:
        return self.outline.captured_inputs

    @property
    def variables(self) -> Sequence[tf.Variable]:
        return self.used

    @property
    def structured_input_signature(self) -> tuple[tuple[BatchSpec, ...], dict[str, BatchSpec]]:
        return self.specs, {}

    def calling(self, call: Callable[..., Nest]) -> "EagerFunction":
        """Returns a function with other code, which uses the same variables."""
        return dataclasses.replace(self, call=call)

    def also_writing(self, variables: Iterable[tf.Variable]) -> "EagerFunction":
        """Returns a function that counts these among the variables that it writes."""
        more = list(variables)
        used = _distinct([*self.used, *more])
        written = _distinct([*self.written, *more])
        outline = outline_of(used, written)
        return dataclasses.replace(self, used=used, written=written, outline=outline)


def outline_of(used: Sequence[tf.Variable], written: Sequence[tf.Variable]) -> ConcreteFunction:
    """Returns a graph that reads the `used` variables in order, and assigns the `written` ones."""
    written_handles = handles_of(written)

    def use_variables() -> None:
        for variable in used:
            value = variable.read_value()
            if id(variable.handle) in written_handles:
                variable.assign(value, read_value=False)

    return tf.function(use_variables, autograph=False).get_concrete_function()


def _distinct(variables: Iterable[tf.Variable]) -> list[tf.Variable]:
    return list({id(variable.handle): variable for variable in variables}.values())
