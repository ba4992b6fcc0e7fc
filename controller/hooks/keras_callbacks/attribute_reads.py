"""Reads from the bytecode of a callback's classes how they use their attributes."""

import dis
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType

from controller.fingerprints.bytecode import Body

_READING = ("LOAD_ATTR", "LOAD_CONST")  # The second is for `getattr`.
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
    return any(_reads_before_assigning(code, name) for code in _code_of(classes))


def _reads_before_assigning(code: CodeType, name: str) -> bool:
    instructions = list(dis.get_instructions(code))
    jumps = [(each.offset, each.argval) for each in instructions if each.opcode in dis.hasjrel]
    assigned_at = None
    for instruction, following in itertools.pairwise(instructions):
        if assigned_at is not None and any(
            source < assigned_at and target == instruction.offset for source, target in jumps
        ):
            assigned_at = None  # This point can be reached without the assignment.
        if instruction.argval != name or assigned_at is not None:
            continue
        if instruction.opname == "STORE_ATTR":
            assigned_at = instruction.offset
        elif instruction.opname in _READING and following.argval not in _ONLY_ADDING:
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
