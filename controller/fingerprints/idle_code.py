"""Takes out of a function's bytecode what makes no difference to what it computes.

That is a `print` or a logger's call, an `if` that holds nothing else, and a variable that only
names a value for the next statement.
"""

import collections
import dis
import logging
from collections.abc import Mapping, Sequence

END = "END"  # This op of our own stands for `return None`.

_Code = list[dis.Instruction]

_IDLE_OPS = frozenset({"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "RESUME"})
_PURE_OPS = ("LOAD_", "BINARY_", "UNARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP")
# These belong to statements, or move values about on the stack.
_NO_EXPRESSION = (END, "COPY", "IMPORT_", "POP_", "PUSH_EXC", "STORE_", "SWAP", "UNPACK_")


def removed(instructions: Sequence[dis.Instruction], globals_: Mapping[str, object]) -> _Code:
    """Returns the instructions that matter. Their offsets still rise, so jumps can be followed."""
    code = [each for each in instructions if each.opname not in _IDLE_OPS]
    code = _with_one_end(_without_printing(code, globals_))
    while shorter := _without_an_empty_if(code) or _without_a_temporary(code):
        code = shorter
    return code


def place_of(offset: int, code: Sequence[dis.Instruction]) -> int | None:
    """Returns where a jump to a byte's offset lands, or None if that is the function's end."""
    for place, instruction in enumerate(code):
        if instruction.offset >= offset:
            return None if instruction.opname == END else place
    return None


def _without_printing(code: _Code, globals_: Mapping[str, object]) -> _Code:
    """Drops all from the load of `print` or of a logger to the end of that statement."""
    kept = []
    is_printing = False
    for instruction in code:
        if instruction.opname == "LOAD_GLOBAL":
            value = globals_.get(instruction.argval)
            is_logger = value is logging or isinstance(value, logging.Logger)
            is_printing |= instruction.argval == "print" or is_logger
        if not is_printing or instruction.opname == "RETURN_VALUE":
            kept.append(instruction)
        if instruction.opname in ("POP_TOP", "RETURN_VALUE"):
            is_printing = False
    return kept


def _with_one_end(code: _Code) -> _Code:
    """Makes each `return None` one instruction.

    Python copies a function's last one into each branch that leads to it, unless a statement such
    as a `print` stands between. So a jump to any of them must count as the same.
    """
    merged: _Code = []
    for instruction in code:
        follows_none = merged and (merged[-1].opname, merged[-1].argval) == ("LOAD_CONST", None)
        if instruction.opname == "RETURN_VALUE" and follows_none:
            merged[-1] = merged[-1]._replace(opname=END)
        else:
            merged.append(instruction)
    return merged


def _without_an_empty_if(code: _Code) -> _Code | None:
    """Drops a test whose two outcomes lead to the same place, if there is one."""
    for place, jump in enumerate(code):
        if not jump.opname.startswith("POP_JUMP"):
            continue
        is_empty = place_of(jump.argval, code) == place_of(jump.offset + 1, code)
        start = _start_of_value(code, place) if is_empty else None
        if start is not None and _are_pure(code[start:place]):
            return code[:start] + code[place + 1 :]
    return None


def _without_a_temporary(code: _Code) -> _Code | None:
    """Drops a variable that is never read, or puts its value where the next statement reads it."""
    uses = collections.defaultdict(list)
    for place, instruction in enumerate(code):
        if instruction.opname.endswith("_FAST"):
            uses[instruction.argval].append(place)
    for store, *reads in uses.values():
        start = _start_of_value(code, store) if code[store].opname == "STORE_FAST" else None
        if start is None:
            continue
        value = code[start:store]
        if not reads and _are_pure(value):
            return code[:start] + code[store + 1 :]
        if len(reads) == 1 and code[reads[0]].opname == "LOAD_FAST":
            read = reads[0]
            between = code[store + 1 : read]
            if _are_pure(between) and _is_straight(code, start, read):
                moved = zip([*between, *value], code[start:], strict=False)
                in_order = [new._replace(offset=old.offset) for new, old in moved]
                return code[:start] + in_order + code[read + 1 :]
    return None


def _start_of_value(code: _Code, end: int) -> int | None:
    """Returns where the expression begins whose value `code[end]` takes, unless it branches."""
    pushed = 0
    for place in reversed(range(end)):
        instruction = code[place]
        if instruction.opcode in dis.hasjrel or instruction.opname.startswith(_NO_EXPRESSION):
            return None
        pushed += dis.stack_effect(instruction.opcode, instruction.arg)
        if pushed == 1:
            return place if _is_straight(code, place, end) else None
    return None


def _is_straight(code: _Code, first: int, last: int) -> bool:
    """Returns whether no jump lands after `first` and up to `last`."""
    targets = (each.argval for each in code if each.opcode in dis.hasjrel)
    return not any(code[first].offset < target <= code[last].offset for target in targets)


def _are_pure(code: _Code) -> bool:
    """Returns whether the instructions only read and compute, and call nothing."""
    return all(instruction.opname.startswith(_PURE_OPS) for instruction in code)
