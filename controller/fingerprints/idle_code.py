"""Takes out of a function's bytecode what makes no difference to what it computes.

That is a statement that only prints or logs, an `if` or a loop that holds nothing else, an
argument `verbose`, and a variable that only names a value for the next statement.
"""

import collections
import dis
import inspect
import itertools
import logging
from collections.abc import Mapping, Sequence, Set

END = "END"  # This op of our own stands for `return None`.

_Code = list[dis.Instruction]

_IDLE_OPS = frozenset({"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "RESUME"})
_PURE_OPS = ("LOAD_", "BINARY_", "UNARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP")
_LOOPING_OPS = ("JUMP_", "POP_JUMP_", "STORE_FAST", "UNPACK_")
_NAMING_OPS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_METHOD")
# These belong to statements, or move values about on the stack.
_NO_EXPRESSION = (END, "COPY", "IMPORT_", "POP_", "PUSH_EXC", "STORE_", "SWAP", "UNPACK_")
# A call of one of these only prints, and so does a call of anything within it.
_PRINTERS = frozenset(
    {"logging", "pprint", "sys.stderr", "sys.stdout", "tensorflow.print", "warnings.warn"}
)
_CLOCKS = frozenset({"isoformat", "monotonic", "now", "perf_counter", "strftime", "time"})
# A loop goes over what these return, and calling them changes nothing.
_VIEWS = frozenset({"enumerate", "items", "keys", "len", "range", "sorted", "values", "zip"})


def removed(instructions: Sequence[dis.Instruction], globals_: Mapping[str, object]) -> _Code:
    """Returns the instructions that matter. Their offsets still rise, so jumps can be followed."""
    code = [each for each in instructions if each.opname not in _IDLE_OPS]
    code = _with_one_end(_without_printing(code, globals_))
    while shorter := (
        _without_verbosity(code)
        or _without_an_empty_if(code)
        or _without_an_empty_loop(code)
        or _without_a_temporary(code)
    ):
        code = shorter
    return code


def place_of(offset: int, code: Sequence[dis.Instruction]) -> int | None:
    """Returns where a jump to a byte's offset lands, or None if that is the function's end."""
    for place, instruction in enumerate(code):
        if instruction.offset >= offset:
            return None if instruction.opname == END else place
    return None


def _without_printing(code: _Code, globals_: Mapping[str, object]) -> _Code:
    """Drops each statement that is a call of `print`, of a logger, or of their like."""
    kept = []
    place = 0
    while place < len(code):
        end = _end_of_statement(code, place) if _loads_a_printer(code, place, globals_) else None
        if end is None or _prints_to_a_file(code[place:end]):
            kept.append(code[place])
            place += 1
        else:  # A lambda returns what its `print` does.
            place = end + 1 if code[end].opname == "POP_TOP" else end
    return kept


def _prints_to_a_file(statement: _Code) -> bool:
    """Returns whether a call has the keyword `file`, for something other than the terminal."""
    has_file = any(each.opname == "KW_NAMES" and "file" in each.argval for each in statement)
    lookups = {each.argval for each in statement if each.opname in ("LOAD_ATTR", "LOAD_GLOBAL")}
    return has_file and lookups.isdisjoint({"stderr", "stdout"})


def _loads_a_printer(code: _Code, place: int, globals_: Mapping[str, object]) -> bool:
    """Returns whether the instructions from `place` on name something that only prints."""
    load = code[place]
    if load.opname != "LOAD_GLOBAL":
        return False
    value = globals_.get(load.argval)
    if load.argval == "print" or isinstance(value, logging.Logger):
        return True
    if inspect.isfunction(value):
        return value.__module__ in _PRINTERS
    if not inspect.ismodule(value):
        return False
    return not _PRINTERS.isdisjoint({value.__name__, f"{value.__name__}.{code[place + 1].argval}"})


def _end_of_statement(code: _Code, start: int) -> int | None:
    """Returns where a statement ends, unless it assigns the value that begins at `start`."""
    for place in range(start, len(code)):
        if code[place].opname in ("POP_TOP", "RETURN_VALUE"):
            return place
        if code[place].opname.startswith("STORE_"):
            break
    return None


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


def _without_an_empty_loop(code: _Code) -> _Code | None:
    """Drops a `for` whose body only sets variables that nothing else uses, if there is one."""
    for place, (iteration, head) in enumerate(itertools.pairwise(code)):
        if iteration.opname != "GET_ITER" or head.opname != "FOR_ITER":
            continue
        start = _start_of_value(code, place)
        body = [each for each in code[place + 2 :] if each.offset < head.argval]
        if start is None or not _calls_only(_VIEWS, code[start:place]):
            continue
        rest = code[:start] + code[place + 2 + len(body) :]
        assigned = {each.argval for each in body if each.opname == "STORE_FAST"}
        is_read = any(each.opname == "LOAD_FAST" and each.argval in assigned for each in rest)
        acting = [each for each in body if not each.opname.startswith(_LOOPING_OPS)]
        stays_within = all(each.argval < head.argval for each in body if each.opcode in dis.hasjrel)
        if stays_within and not is_read and _are_pure(acting):
            return rest
    return None


def _calls_only(functions: Set[str], code: _Code) -> bool:
    """Returns whether an expression changes nothing, and calls nothing but these functions."""
    calls = [each for each in code if each.opname == "CALL"]
    named = [each for each in code if each.opname in _NAMING_OPS and each.argval in functions]
    others = [each for each in code if each.opname not in ("CALL", "PRECALL")]
    return len(calls) <= len(named) and _are_pure(others)


def _without_verbosity(code: _Code) -> _Code | None:
    """Drops the argument `verbose` of a call, if there is one."""
    for place, names in enumerate(code):
        if names.opname != "KW_NAMES" or "verbose" not in names.argval:
            continue
        bounds: list[int | None] = [place]  # Of the arguments, from the last one to `verbose`.
        for _ in names.argval[names.argval.index("verbose") :]:
            bounds.append(bounds[-1] and _start_of_any_value(code, bounds[-1]))
        if bounds[-1] is None:
            continue
        others = tuple(name for name in names.argval if name != "verbose")
        kept_names = [names._replace(argval=others)] if others else []
        call = [
            each._replace(arg=each.argval - 1, argval=each.argval - 1)
            for each in code[place + 1 : place + 3]
        ]
        return code[: bounds[-1]] + code[bounds[-2] : place] + kept_names + call + code[place + 3 :]
    return None


def _without_a_temporary(code: _Code) -> _Code | None:
    """Drops a variable that is never read, or puts its value where the next statement reads it."""
    uses = collections.defaultdict(list)
    for place, instruction in enumerate(code):
        if instruction.opname.endswith("_FAST"):
            uses[instruction.argval].append(place)
    for store, *reads in uses.values():
        find_start = _start_of_value if reads else _start_of_any_value
        start = find_start(code, store) if code[store].opname == "STORE_FAST" else None
        if start is None:
            continue
        value = code[start:store]
        without_jumps = [each for each in value if each.opcode not in dis.hasjrel]
        if not reads and _calls_only(_VIEWS | _CLOCKS, without_jumps):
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


def _start_of_any_value(code: _Code, end: int) -> int | None:
    """Returns where the expression begins that ends before `code[end]`, though it may branch."""
    jumps = [each for each in code if each.opcode in dis.hasjrel]
    for start in reversed(range(end)):
        if code[start].opname.startswith((END, "FOR_ITER", "RETURN_", "STORE_", "UNPACK_")):
            return None
        first = code[start].offset
        last = code[end].offset
        is_entered = any(jump.offset < first < jump.argval <= last for jump in jumps)
        if not is_entered and _count_pushed(code[start:end]) == 1:
            return start
    return None


def _count_pushed(code: _Code) -> int:
    """Returns how many values an expression leaves on the stack, by the path of its jumps."""
    pushed = 0
    target = 0
    for instruction in code:
        if instruction.offset >= target:
            is_a_jump = instruction.opcode in dis.hasjrel
            pushed += dis.stack_effect(instruction.opcode, instruction.arg, jump=is_a_jump)
            target = instruction.argval if is_a_jump else 0
    return pushed


def _is_straight(code: _Code, first: int, last: int) -> bool:
    """Returns whether no jump lands after `first` and up to `last`."""
    targets = (each.argval for each in code if each.opcode in dis.hasjrel)
    return not any(code[first].offset < target <= code[last].offset for target in targets)


def _are_pure(code: _Code) -> bool:
    """Returns whether the instructions only read and compute, and call nothing."""
    return all(instruction.opname.startswith(_PURE_OPS) for instruction in code)
