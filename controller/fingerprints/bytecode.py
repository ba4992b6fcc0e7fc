"""Reads a function's instructions, without those that cannot change what it computes."""

import dataclasses
import dis
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any

from controller.fingerprints import idle_code
from controller.fingerprints.idle_code import END

_MUTATORS = frozenset(
    {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
)
_BLANKS = (("LOAD_CONST", None), ("BUILD_LIST", 0), ("BUILD_MAP", 0))
_MERGE_IN_PLACE = 20  # This is the argument of `|=`.
_UNCONDITIONAL_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD")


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


@dataclasses.dataclass(frozen=True)
class Body:
    """A function's code, and those of its instructions that matter."""

    code: types.CodeType
    instructions: Sequence[Instruction]

    @property
    def parameters(self) -> Sequence[str]:
        return self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]


def instructions_of(code: types.CodeType, globals_: Mapping[str, object]) -> list[Instruction]:
    """Returns the instructions, without calls of `print` and of loggers."""
    whole = [
        raw._replace(argval=code.co_consts[raw.arg or 0]) if raw.opname == "KW_NAMES" else raw
        for raw in dis.get_instructions(code)
    ]
    kept = idle_code.removed(whole, globals_)

    instructions = []
    for raw in kept:
        if raw.opcode in dis.hasjrel:
            target = idle_code.place_of(raw.argval, kept)
            is_end = target is None and raw.opname in _UNCONDITIONAL_JUMPS
            instructions.append(Instruction(END) if is_end else Instruction(raw.opname, target))
        else:
            effect = 0 if raw.opname == END else dis.stack_effect(raw.opcode, raw.arg)
            instructions.append(Instruction(raw.opname, raw.argval, effect))
    while instructions and instructions[-1].op == END:
        instructions.pop()
    return instructions


def mutated_names(instructions: Sequence[Instruction]) -> set[str]:
    """Returns the variables whose contents the code changes, as in `name["key"].append(x)`."""
    return {
        instruction.argument
        for place, instruction in enumerate(instructions)
        if instruction.is_variable and is_mutation(instructions[place + 1 :])
    }


def filled_attributes(instructions: Sequence[Instruction]) -> set[str]:
    """Returns the attributes whose contents the code changes, as in `self.name[:] = x`."""
    return {
        instruction.argument
        for place, instruction in enumerate(instructions)
        if instruction.op == "LOAD_ATTR" and changes_within(instructions[place + 1 :])
    }


def changed_attributes(instructions: Sequence[Instruction]) -> set[str]:
    """Returns the attributes that the code assigns to, or whose contents it changes."""
    assigned = {each.argument for each in instructions if each.op == "STORE_ATTR"}
    return assigned | filled_attributes(instructions)


def blank_attributes(instructions: Sequence[Instruction]) -> set[str]:
    """Returns the attributes that the code sets to None, or to an empty list or dict."""
    triples = zip(instructions, instructions[1:], instructions[2:], strict=False)
    return {
        store.argument
        for value, _, store in triples
        if store.op == "STORE_ATTR" and (value.op, value.argument) in _BLANKS
    }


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


def is_mutation(following: Sequence[Instruction]) -> bool:
    """Returns whether these instructions change the contents of the value that was just loaded."""
    values_above = 0  # This is how deep in the stack that value is.
    for instruction in following:
        if values_above == 0 and instruction.is_lookup:
            return instruction.argument in _MUTATORS
        if values_above == 1:  # That one may be a key.
            is_augmented = (instruction.op, instruction.argument) == ("COPY", 2)
            is_merged = (instruction.op, instruction.argument) == ("BINARY_OP", _MERGE_IN_PLACE)
            if is_augmented or is_merged or instruction.op in ("STORE_SUBSCR", "DELETE_SUBSCR"):
                return True
            if instruction.op == "BINARY_SUBSCR":  # To change an item is to change its holder.
                values_above = 0
                continue
        values_above += instruction.stack_effect
        if values_above <= 0:
            break
    return False


def changes_within(following: Sequence[Instruction]) -> bool:
    """Works like `is_mutation`, but also sees `value.a.b.append(x)` and `value.a.b = x`."""
    for place, instruction in enumerate(following):
        is_updated = next_two_ops(following, place) == ["COPY", "LOAD_ATTR"]
        if is_updated or instruction.op == "STORE_ATTR" or is_mutation(following[place:]):
            return True
        if instruction.op != "LOAD_ATTR":
            break
    return False


def next_two_ops(instructions: Sequence[Instruction], place: int) -> list[str]:
    return [instruction.op for instruction in instructions[place : place + 2]]


def keywords_of_call(following: Sequence[Instruction]) -> Sequence[str] | None:
    """Returns the keywords with which a method is called, or None if it also gets other arguments.

    Args:
      following: The instructions after the method's lookup.
    """
    values_above = 0
    for instruction in following:
        if instruction.op == "KW_NAMES" and len(instruction.argument) == values_above:
            return instruction.argument
        values_above += instruction.stack_effect
        if values_above <= 0:
            break
    return None
