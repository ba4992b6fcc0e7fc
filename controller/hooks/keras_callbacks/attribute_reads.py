"""Reads from the bytecode of a callback's classes how they use their attributes."""

import dis
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType

from controller.fingerprints.bytecode import Body

_OF_ATTRIBUTES = ("LOAD_ATTR", "STORE_ATTR", "LOAD_CONST")  # The last is for `getattr`.
_OF_VARIABLES = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_DEREF", "STORE_DEREF")
_ONLY_ADDING = ("append", "extend")


def literals_in(classes: Iterable[type], bodies: Iterable[Body]) -> set[object]:
    """Returns the strings that are written in the methods of these classes, or in the bodies."""
    literals: set[object] = set()
    for code in [*_code_of(classes), *(body.code for body in bodies)]:
        for constant in code.co_consts:
            items = constant if isinstance(constant, tuple) else (constant,)
            literals.update(item for item in items if isinstance(item, str))
    return literals


def may_outlive_a_call(name: str, classes: Iterable[type]) -> bool:
    """Returns whether some method may read the value that an earlier call left in an attribute."""
    return any(_reads_before_assigning(code, name, _OF_ATTRIBUTES) for code in _code_of(classes))


def may_read_variable(name: str, bodies: Iterable[Body]) -> bool:
    """Works like `may_outlive_a_call`, for a global or a variable of a closure."""
    return any(_reads_before_assigning(body.code, name, _OF_VARIABLES) for body in bodies)


def _reads_before_assigning(code: CodeType, name: str, ops: tuple[str, ...]) -> bool:
    instructions = list(dis.get_instructions(code))
    jumps = [(each.offset, each.argval) for each in instructions if each.opcode in dis.hasjrel]
    assigned_at = None
    for instruction, following in itertools.pairwise(instructions):
        if assigned_at is not None and any(
            source < assigned_at and target == instruction.offset for source, target in jumps
        ):
            assigned_at = None  # This point can be reached without the assignment.
        if instruction.opname not in ops or instruction.argval != name or assigned_at is not None:
            continue
        if instruction.opname.startswith("STORE_"):
            assigned_at = instruction.offset
        elif following.argval not in _ONLY_ADDING:
            return True
    return False


def _code_of(classes: Iterable[type]) -> Iterator[CodeType]:
    """Yields the code of each method and property, and of the functions within those."""
    members = [member for kind in classes for member in vars(kind).values()]
    functions = [inspect.unwrap(getattr(member, "fget", member)) for member in members]
    queue = [function.__code__ for function in functions if inspect.isfunction(function)]
    while queue:
        code = queue.pop()
        yield code
        queue += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
