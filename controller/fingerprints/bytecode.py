"""A function's instructions, without those that cannot change what it computes."""

import dataclasses
import dis
import logging
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any

_IDLE_OPS = frozenset({"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "RESUME"})
_MUTATORS = frozenset(
    {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
)
_UNCONDITIONAL_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD")
_END = "END"  # Stands for `return None`.


@dataclasses.dataclass(frozen=True)
class Step:
    """One instruction. A jump's argument is the place of its target, or None for the end."""

    op: str
    argument: Any = None
    stack_effect: int = 0

    @property
    def is_lookup(self) -> bool:
        return self.op in ("LOAD_ATTR", "LOAD_METHOD")

    @property
    def is_global(self) -> bool:
        return self.op.endswith(("_GLOBAL", "_NAME")) and self.op != "IMPORT_NAME"

    @property
    def is_variable(self) -> bool:
        return self.is_global or self.op.endswith(("_FAST", "_DEREF", "_CLOSURE"))


def steps_of(code: types.CodeType, globals_: Mapping[str, Any]) -> list[Step]:
    """Returns the instructions, without calls of `print` and of loggers."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _IDLE_OPS]
    instructions = _with_one_end(_without_printing(instructions, globals_))

    def place_of(offset: int) -> int | None:
        places = (n for n, each in enumerate(instructions) if each.offset >= offset)
        place = next(places, None)
        return None if place is None or instructions[place].opname == _END else place

    steps = []
    for each in instructions:
        if each.opname == "KW_NAMES":
            steps.append(Step(each.opname, code.co_consts[each.arg or 0]))
        elif each.opcode in dis.hasjrel:
            target = place_of(each.argval)
            is_end = target is None and each.opname in _UNCONDITIONAL_JUMPS
            steps.append(Step(_END) if is_end else Step(each.opname, target))
        else:
            effect = 0 if each.opname == _END else dis.stack_effect(each.opcode, each.arg)
            steps.append(Step(each.opname, each.argval, effect))
    while steps and steps[-1].op == _END:
        steps.pop()
    return steps


def mutated_names(steps: Sequence[Step]) -> set[str]:
    """Returns the variables whose contents the code changes, as in `name["key"].append(x)`."""
    return {
        step.argument
        for place, step in enumerate(steps)
        if step.is_variable and _is_mutation(steps[place + 1 : place + 12])
    }


def filled_attributes(steps: Sequence[Step]) -> set[str]:
    """Returns the attributes whose items the code assigns to, as in `self.name[:] = x`."""
    names = set()
    name, values_above = None, 0  # The last attribute that was loaded, and its depth in the stack.
    for step in steps:
        if step.op == "LOAD_ATTR":
            name, values_above = step.argument, 0
        elif step.op in ("LOAD_CONST", "LOAD_FAST"):
            values_above += 1
        elif step.op in ("BUILD_SLICE", "BUILD_TUPLE"):
            values_above += 1 - step.argument
        else:
            if step.op == "STORE_SUBSCR" and name and values_above == 1:
                names.add(name)
            name = None
    return names


def made_from(functions: Set[str], steps: Sequence[Step]) -> set[str]:
    """Returns the variables and attributes whose values come from one of these functions."""
    names: set[str] = set()
    stack = [False] * len(steps) * 2  # Whether each value does. Branches may pop more than it has.
    for step in steps:
        is_named = step.is_variable or step.is_lookup
        is_from_one = is_named and (step.argument in functions or step.argument in names)
        if step.op == "SWAP":
            stack[-1], stack[-step.argument] = stack[-step.argument], stack[-1]
        elif step.op.startswith("STORE_") or step.op == "POP_TOP":
            popped = [stack.pop() for _ in range(-step.stack_effect)]
            if popped[-1] and step.argument:
                names.add(step.argument)
        elif step.stack_effect > 0 and not step.is_lookup:
            stack += [is_from_one] * step.stack_effect
        else:  # It makes one value of its operands.
            operands = [stack.pop() for _ in range(1 - min(step.stack_effect, 0))]
            stack += [is_from_one or any(operands)] * (1 + max(step.stack_effect, 0))
    return names


def _is_mutation(steps: Sequence[Step]) -> bool:
    """Returns whether these steps change the contents of the value that was just loaded."""
    if len(steps) < 2:
        return False
    if steps[0].is_lookup:
        return steps[0].argument in _MUTATORS
    if not steps[0].op.startswith("LOAD_"):
        return False
    if steps[1].op == "BINARY_SUBSCR":
        return _is_mutation(steps[2:])
    return steps[1].op in ("STORE_SUBSCR", "COPY")


def _without_printing(
    instructions: Sequence[dis.Instruction], globals_: Mapping[str, Any]
) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    is_printing = False
    for each in instructions:
        if each.opname == "LOAD_GLOBAL":
            value = globals_.get(each.argval)
            is_logger = value is logging or isinstance(value, logging.Logger)
            is_printing |= each.argval == "print" or is_logger
        if not is_printing or each.opname == "RETURN_VALUE":
            kept.append(each)
        if each.opname in ("POP_TOP", "RETURN_VALUE"):
            is_printing = False
    return kept


def _with_one_end(instructions: Sequence[dis.Instruction]) -> list[dis.Instruction]:
    """Makes each `return None` one instruction.

    Python copies a function's last one into each branch that leads to it, unless a statement such
    as a `print` stands between. So a jump to any of them must count as the same.
    """
    merged: list[dis.Instruction] = []
    for each in instructions:
        last = merged[-1] if merged else None
        returns_none = last and last.opname == "LOAD_CONST" and last.argval is None
        if last and returns_none and each.opname == "RETURN_VALUE":
            merged[-1] = dis.Instruction(_END, *last[1:])
        else:
            merged.append(each)
    return merged
