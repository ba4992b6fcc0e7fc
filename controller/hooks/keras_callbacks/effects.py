"""Reads from a callback's code what it changes: its `logs`, its attributes or the script's."""

import functools
import inspect
from collections.abc import Iterator, Sequence

from controller.fingerprints import bytecode, python_code
from controller.fingerprints.bytecode import Body, Instruction
from controller.hooks.keras_callbacks import callback_states
from controller.types import Callback

_METHODS = tuple(
    f"on_{event}_{moment}"
    for event in ("train", "epoch", "batch", "train_batch", "test", "test_batch")
    for moment in ("begin", "end")
)
_NOT_OF_EPOCHS = tuple(name for name in _METHODS if "batch" in name or "test" in name)
_PLAIN_BASES = {"Callback", "LambdaCallback"}
_CALCULATING_PACKAGES = {"builtins", "collections", "copy", "math", "numpy", "pandas", "statistics"}
# Code that looks up one of these gives another result, or writes a file, when it is run again.
_UNREPEATABLE = {"model", "random", "save", "savetxt", "savez", "to_csv", "write", "write_text"}
_OR_ELSE_A_NEW_DICT = ["JUMP_IF_TRUE_OR_POP", "BUILD_MAP"]


class Effects:
    """What the methods that the user has written for a callback do.

    Attributes:
      reading: Their code, and the values that it uses.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._stock = callback_states.stock_bases(callback)
        self.reading = python_code.read_methods(callback, _METHODS, except_of=self._stock)

    @property
    def changes_logs(self) -> bool:
        """Whether it changes `logs`, which reach the history and the callbacks after it."""
        bodies = self.reading.bodies
        methods = [body for body in bodies if body.code in self._code_of_methods]
        uses = [use for body in methods for use in _uses_of(body.parameters[-1:], body)]
        if any(map(_changes_a_dict, uses)):
            return True
        is_handed_on = any(not (use[0].is_lookup or _is_subscripted(use)) for use in uses)
        helpers = [body for body in bodies if body not in methods]
        in_helpers = (use for body in helpers for use in _uses_of(body.parameters, body))
        return is_handed_on and any(map(_changes_a_dict, in_helpers))

    @property
    def saves_the_model(self) -> bool:
        return not self.reading.called.isdisjoint({"save_weights", "model.save"})

    @property
    def changed_attributes(self) -> set[str]:
        """The names of the attributes that it assigns to or fills, of any object."""
        bodies = self.reading.bodies
        return set().union(*(bytecode.changed_attributes(body.instructions) for body in bodies))

    @property
    def fills_the_scripts_variables(self) -> bool:
        """Whether it keeps something in a global or in a closure, which no checkpoint sees."""
        own_cells = {name for body in self.reading.bodies for name in body.code.co_cellvars}
        for body in self.reading.bodies:
            changed = bytecode.mutated_names(body.instructions)
            for each in body.instructions:
                is_outer = each.is_global or each.op.endswith("_DEREF")
                is_changed = each.op.startswith("STORE_") or (is_outer and each.argument in changed)
                if is_outer and is_changed and each.argument not in own_cells:
                    return True
        return False

    @property
    def needs_only_the_history(self) -> bool:
        """Whether it only calculates with each epoch's `logs`, and so can be shown them again."""
        if not {base.__name__ for base in self._stock} <= _PLAIN_BASES:
            return False
        if callback_states.needs_batches(self._callback, _NOT_OF_EPOCHS):
            return False
        reading = self.reading
        has_effects = reading.assigned or not reading.called.isdisjoint(_UNREPEATABLE)
        return reading.packages <= _CALCULATING_PACKAGES and not has_effects

    @functools.cached_property
    def _code_of_methods(self) -> list[object]:
        """The code of each function that Keras calls, or that `super` leads to."""
        owners = [self._callback, *type(self._callback).__mro__]
        members = [vars(owner).get(name) for owner in owners for name in _METHODS]
        functions = [inspect.unwrap(member) for member in members if callable(member)]
        return [getattr(function, "__code__", None) for function in functions]


def _uses_of(parameters: Sequence[str], body: Body) -> Iterator[Sequence[Instruction]]:
    """Yields the instructions that follow each load of an argument, under any name that it gets.

    A name that is given a copy of the argument no longer counts.
    """
    names = set(parameters) - {"self"}
    instructions = body.instructions
    for place, instruction in enumerate(instructions):
        if not instruction.is_variable or instruction.is_global:
            continue
        if not instruction.op.startswith("STORE_"):
            if instruction.argument in names and instructions[place + 1 :]:
                yield instructions[place + 1 :]
        elif _ends_in_one_of(names, instructions[:place]):
            names.add(instruction.argument)
        elif instructions[place - 1].op != "BUILD_MAP":  # `if logs is None: logs = {}` is no copy.
            names.discard(instruction.argument)


def _ends_in_one_of(names: set[str], instructions: Sequence[Instruction]) -> bool:
    """Returns whether the last value is one of these variables, as it is in `logs or {}`."""
    if [each.op for each in instructions[-2:]] == _OR_ELSE_A_NEW_DICT:
        instructions = instructions[:-2]
    recent = instructions[-3:]  # `logs if logs else {}` ends in a jump and a dict.
    if [each.op for each in recent[1:]] == ["JUMP_FORWARD", "BUILD_MAP"]:
        instructions = instructions[:-2]
    return any(last.is_variable and last.argument in names for last in instructions[-1:])


def _changes_a_dict(following: Sequence[Instruction]) -> bool:
    """Returns whether these instructions change the value before them as one would a dict."""
    return bytecode.is_mutation(following) and following[0].argument not in ("append", "extend")


def _is_subscripted(following: Sequence[Instruction]) -> bool:
    return bytecode.next_two_ops(following, 0)[1:] == ["BINARY_SUBSCR"]
