"""Reads a function's instructions, without those that cannot change what it computes."""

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
_END = "END"  # This op of our own stands for `return None`.


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One instruction. A jump's argument is the place of its target, or None for the end."""

    op: str
    argument: Any = None
    stack_effect: int = 0

    @property
    def is_lookup(self) -> bool:
        """Whether it looks up an attribute or a method."""
        return self.op in ("LOAD_ATTR", "LOAD_METHOD")

    @property
    def is_global(self) -> bool:
        """Whether it loads, stores or deletes a global or a builtin."""
        return self.op.endswith(("_GLOBAL", "_NAME")) and self.op != "IMPORT_NAME"

    @property
    def is_variable(self) -> bool:
        """Whether it loads, stores or deletes a variable of any scope."""
        return self.is_global or self.op.endswith(("_FAST", "_DEREF", "_CLOSURE"))


def instructions_of(code: types.CodeType, globals_: Mapping[str, object]) -> list[Instruction]:
    """Returns the instructions, without calls of `print` and of loggers."""
    kept = [raw for raw in dis.get_instructions(code) if raw.opname not in _IDLE_OPS]
    kept = _with_one_end(_without_printing(kept, globals_))

    instructions = []
    for raw in kept:
        if raw.opname == "KW_NAMES":
            instructions.append(Instruction(raw.opname, code.co_consts[raw.arg or 0]))
        elif raw.opcode in dis.hasjrel:
            target = _place_of(raw.argval, kept)
            is_end = target is None and raw.opname in _UNCONDITIONAL_JUMPS
            instructions.append(Instruction(_END) if is_end else Instruction(raw.opname, target))
        else:
            effect = 0 if raw.opname == _END else dis.stack_effect(raw.opcode, raw.arg)
            instructions.append(Instruction(raw.opname, raw.argval, effect))
    while instructions and instructions[-1].op == _END:
        instructions.pop()
    return instructions


def mutated_names(instructions: Sequence[Instruction]) -> set[str]:
    """Returns the variables whose contents the code changes, as in `name["key"].append(x)`."""
    return {
        instruction.argument
        for place, instruction in enumerate(instructions)
        if instruction.is_variable and _is_mutation(instructions[place + 1 : place + 12])
    }


def filled_attributes(instructions: Sequence[Instruction]) -> set[str]:
    """Returns the attributes whose items the code assigns to, as in `self.name[:] = x`."""
    names = set()
    last_loaded = None
    values_above = 0  # This is how deep in the stack that attribute is.
    for instruction in instructions:
        if instruction.op == "LOAD_ATTR":
            last_loaded = instruction.argument
            values_above = 0
        elif instruction.op in ("LOAD_CONST", "LOAD_FAST"):
            values_above += 1
        elif instruction.op in ("BUILD_SLICE", "BUILD_TUPLE"):
            values_above += 1 - instruction.argument
        else:
            if instruction.op == "STORE_SUBSCR" and last_loaded and values_above == 1:
                names.add(last_loaded)
            last_loaded = None
    return names


def made_from(functions: Set[str], instructions: Sequence[Instruction]) -> set[str]:
    """Returns the variables and attributes whose values come from one of these functions."""
    names: set[str] = set()
    # This mirrors Python's stack, with whether each value comes from one of the functions. It
    # starts out padded, because the branches together may pop more than was pushed.
    stack = [False] * (2 * len(instructions))
    for instruction in instructions:
        argument = instruction.argument
        effect = instruction.stack_effect
        is_named = instruction.is_variable or instruction.is_lookup
        is_from_one = is_named and (argument in functions or argument in names)
        if instruction.op == "SWAP":
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif instruction.op.startswith("STORE_") or instruction.op == "POP_TOP":
            popped = [stack.pop() for _ in range(-effect)]
            if popped[-1] and argument:
                names.add(argument)
        elif effect > 0 and not instruction.is_lookup:
            stack += [is_from_one] * effect
        else:  # It makes one value of its operands.
            operands = [stack.pop() for _ in range(1 - min(effect, 0))]
            stack += [is_from_one or any(operands)] * (1 + max(effect, 0))
    return names


def _place_of(offset: int, kept: Sequence[dis.Instruction]) -> int | None:
    """Returns where among `kept` a jump to a byte's offset lands, or None if it is at the end."""
    for place, raw in enumerate(kept):
        if raw.offset >= offset:
            return None if raw.opname == _END else place
    return None


def _is_mutation(following: Sequence[Instruction]) -> bool:
    """Returns whether these instructions change the contents of the value that was just loaded."""
    if len(following) < 2:
        return False
    first, second = following[:2]
    if first.is_lookup:
        return first.argument in _MUTATORS
    if not first.op.startswith("LOAD_"):
        return False
    if second.op == "BINARY_SUBSCR":
        return _is_mutation(following[2:])
    return second.op in ("STORE_SUBSCR", "COPY")


def _without_printing(
    instructions: Sequence[dis.Instruction], globals_: Mapping[str, object]
) -> list[dis.Instruction]:
    """Drops all from the load of `print` or of a logger to the end of that statement."""
    kept: list[dis.Instruction] = []
    is_printing = False
    for raw in instructions:
        if raw.opname == "LOAD_GLOBAL":
            value = globals_.get(raw.argval)
            is_logger = value is logging or isinstance(value, logging.Logger)
            is_printing |= raw.argval == "print" or is_logger
        if not is_printing or raw.opname == "RETURN_VALUE":
            kept.append(raw)
        if raw.opname in ("POP_TOP", "RETURN_VALUE"):
            is_printing = False
    return kept


def _with_one_end(instructions: Sequence[dis.Instruction]) -> list[dis.Instruction]:
    """Makes each `return None` one instruction.

    Python copies a function's last one into each branch that leads to it, unless a statement such
    as a `print` stands between. So a jump to any of them must count as the same.
    """
    merged: list[dis.Instruction] = []
    for raw in instructions:
        if raw.opname == "RETURN_VALUE" and merged and _loads_none(merged[-1]):
            merged[-1] = merged[-1]._replace(opname=_END)
        else:
            merged.append(raw)
    return merged


def _loads_none(raw: dis.Instruction) -> bool:
    return raw.opname == "LOAD_CONST" and raw.argval is None
