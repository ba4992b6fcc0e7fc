"""Finds the value behind a name in some code, without running any of the user's code."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Sequence

from controller.fingerprints import attributes, bytecode
from controller.fingerprints.bytecode import Instruction

UNKNOWN = object()  # It stands for a value that only running the code would show.

_LIBRARIES = {"controller", "gin", "keras", "orbit", "tensorflow", "tf_keras"}


def follow(
    value: object,
    instructions: Sequence[Instruction],
    place: int,
    look_up: Callable[[object, str], object],
) -> tuple[list[object], int]:
    """Looks up `.name` and `["key"]` for as long as the code does, so only what it uses counts.

    Returns `value` and each value that it reaches, and the place of the next instruction.

    Args:
      look_up: Finds an attribute, as `attribute` does.
    """
    passed = [value]
    while place < len(instructions):
        instruction = instructions[place]
        is_item = bytecode.next_two_ops(instructions, place) == ["LOAD_CONST", "BINARY_SUBSCR"]
        if is_item and isinstance(value, dict) and instruction.argument in value:
            value = value[instruction.argument]
            place += 2
        else:
            value = look_up(value, instruction.argument) if instruction.is_lookup else UNKNOWN
            if value is UNKNOWN:
                break
            place += 1
        passed.append(value)
    return passed, place


def attribute(owner: object, name: str) -> object:
    """Returns an attribute's value or a bound method. It runs none of the owner's properties."""
    if inspect.ismodule(owner):
        return vars(owner).get(name, UNKNOWN) if is_the_users(owner) else UNKNOWN
    if inspect.isclass(owner):
        return inspect.getattr_static(owner, name, UNKNOWN) if is_the_users(owner) else UNKNOWN
    # An attribute that is found nowhere is set later, as state, and so counts as None.
    member = inspect.getattr_static(type(owner), name, None)
    if inspect.ismemberdescriptor(member) and is_the_users(type(owner)):  # It is one of its slots.
        return getattr(owner, name, None)
    if not attributes.is_plain_object(owner) or is_an_estimator(owner):
        return UNKNOWN
    own = attributes.of(owner)
    if name in own:
        return own[name]
    if member is None and name not in vars(owner) and hasattr(type(owner), "__getattr__"):
        return getattr(owner, name, None)  # Flags and configs keep their values so.
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    return types.MethodType(member, owner) if inspect.isfunction(member) else member


def definitions(
    kind: type, name: str, except_of: Collection[type] = ()
) -> list[types.FunctionType]:
    """Returns each class's version of a method, since one may call the next through `super`."""
    members = (vars(base).get(name) for base in kind.__mro__ if base not in except_of)
    return [member for member in members if inspect.isfunction(member)]


def is_the_users(thing: object) -> bool:
    """Returns whether a module, class or function is neither Python's nor an installed one."""
    name = thing.__name__ if inspect.ismodule(thing) else str(thing.__module__)
    package = name.partition(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return "-packages" not in path


def is_an_estimator(value: object) -> bool:
    """Returns whether it is a library's object in scikit-learn's style, such as a scaler."""
    return hasattr(type(value), "get_params") and not is_the_users(type(value))


def package_of(value: object) -> str:
    """Returns the top package of a module, a class or a function, or else of a value's class."""
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0]
    is_named = inspect.isclass(value) or inspect.isfunction(value) or inspect.ismethod(value)
    module = value.__module__ if is_named or inspect.isbuiltin(value) else type(value).__module__
    return str(module).partition(".")[0]
