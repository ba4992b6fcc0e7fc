"""Digests Python code that no graph holds, such as a hook's, a generator's or a PyDataset's.

It reads bytecode, so comments and layout make no difference. A name of a global, a closure's
variable or an attribute is replaced by the value behind it, and a local name by a number. Calls of
`print` and of loggers are left out. The user's own functions are followed, and a library's are not.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import logging
import numbers
import os
import sys
import types
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from controller.compat import keras_compat, tf_private
from controller.data import rows
from controller.fingerprints import attributes, digests
from controller.support import file_digests

_LIBRARIES = {"controller", "gin", "keras", "orbit", "tensorflow", "tf_keras"}
_IDLE_OPS = frozenset({"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "RESUME"})
_MUTATORS = frozenset({"add", "append", "clear", "extend", "insert", "pop", "remove", "update"})
_MAX_DEPTH = 8
_FEWEST_ROWS = 16  # A list of this many values is data.
_UNKNOWN = object()


@dataclasses.dataclass
class Reading:
    """What was found in some code.

    Attributes:
      text: Its instructions and the values that they use, with a placeholder for each array.
      arrays: Those that it uses.
      called: The names of the attributes and methods that it looks up.
      assigned: The names of the attributes that it assigns to.
    """

    text: str = ""
    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)
    called: set[str] = dataclasses.field(default_factory=set)
    assigned: set[str] = dataclasses.field(default_factory=set)

    def digest(self) -> str:
        arrays = [each for each in self.arrays if not rows.is_permutation(each)]
        return digests.of_parts(self.text, [rows.digest_in_any_order([each]) for each in arrays])


def read(value: Any, *, reads_files: bool = False) -> Reading:
    """Reads a function, a generator or any other value.

    Args:
      reads_files: Whether a file that it names is an input, whose contents then count.
    """
    reader = _Reader(reads_files)
    reader.found.text = reader.describe(value, 0)
    return reader.found


def read_methods(
    owner: Any, names: Iterable[str], *, except_of: Collection[type] = (), reads_files: bool = False
) -> Reading:
    """Reads those of an object's methods that it has, even if its class is a library's.

    Args:
      except_of: The base classes whose versions of the methods are left out.
    """
    reader = _Reader(reads_files)
    texts = []
    for name in names:
        if name in vars(owner):  # A LambdaCallback keeps its functions there.
            texts.append((name, reader.describe(vars(owner)[name], 0)))
        for method in _definitions(type(owner), name, except_of):
            texts.append((name, reader.describe_function(method, owner, 0)))
    reader.found.text = repr(texts)
    return reader.found


def describe_path(text: str) -> str:
    """Returns what stands for a string that may name an input: a file's contents, not its place."""
    if "\0" not in text and len(text) < 4096 and os.path.isfile(text):
        return f"a file of {file_digests.describe([text])}"
    return "a path" if os.path.isabs(text) and len(text) > 1 else repr(text)


def describe_folder(folder: str) -> str:
    """Returns a digest of the files in a folder that holds a saved data set."""
    paths = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
    return digests.of_parts(sorted(file_digests.describe(paths)))


class _Reader:
    def __init__(self, reads_files: bool) -> None:
        self.found = Reading()
        self._reads_files = reads_files
        self._seen: dict[tuple[int, int], Any] = {}  # It holds each, so that no id is used again.

    def describe(self, value: Any, depth: int) -> str:
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        if isinstance(value, str):
            if self._reads_files:
                return describe_path(value)
            return "a path" if os.path.isabs(value) else repr(value)
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return "a time" if attributes.is_a_time(value) else f"{float(value):.12g}"
        if value is None or isinstance(value, bool | bytes | range | slice):
            return repr(value)
        if (columns := _as_arrays(value)) is not None:
            if self._is_new(value):
                self.found.arrays += columns
            return "an array"
        if depth > _MAX_DEPTH:
            return "too deep"
        if isinstance(value, Mapping):
            return repr(sorted(self.describe(item, depth + 1) for item in value.items()))
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.describe(item, depth + 1) for item in value]
            return repr(sorted(items) if isinstance(value, set | frozenset) else items)
        return self._describe_object(value, depth + 1)

    def _describe_object(self, value: Any, depth: int) -> str:
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords), depth)
        if inspect.isgenerator(value):
            return self._describe_generator(value, depth)
        if inspect.ismethod(value) and _is_users(value.__func__):
            return self.describe_function(value.__func__, value.__self__, depth)
        if inspect.isfunction(value) and _is_users(value):
            return self.describe_function(value, _UNKNOWN, depth)
        if not self._is_new(value):
            return "as above"
        if wrapped := tf_private.functions_wrapped_by(value):
            return repr([self.describe(each, depth - 1) for each in wrapped])
        if isinstance(value, keras_compat.SCHEDULES) and keras_compat.is_stock(value):
            return type(value).__name__ + self.describe(value.get_config(), depth)
        if inspect.ismethod(value) and type(value.__self__).__name__ == "ImageDataGenerator":
            return self.describe(attributes.of(value.__self__), depth)
        if isinstance(value, attributes.NAMESPACES):
            return self.describe(vars(value), depth)
        if attributes.is_plain_object(value) and _is_users(type(value)):
            calls = _definitions(type(value), "__call__")
            if calls:
                return repr([self.describe_function(each, value, depth) for each in calls])
            held = attributes.of(value).values()
            return repr(sorted(self.describe(each, depth) for each in held))
        if inspect.isclass(value) and _is_users(value):
            methods = filter(inspect.isfunction, vars(value).values())
            return repr([self.describe_function(each, _UNKNOWN, depth) for each in methods])
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
            return value.__name__
        return "an object" if _is_users(type(value)) else type(value).__name__

    def describe_function(self, function: Any, owner: Any, depth: int) -> str:
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or not self._is_new(function, owner):
            return "as above"
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        known = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        if owner is not _UNKNOWN and code.co_argcount:
            known[code.co_varnames[0]] = owner
        defaults = self.describe((function.__defaults__, function.__kwdefaults__), depth)
        return defaults + self._describe_code(code, known, function.__globals__, depth)

    def _describe_generator(self, generator: Any, depth: int) -> str:
        code, frame = generator.gi_code, generator.gi_frame
        if frame is None:
            return "a generator that has ended"
        given = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars}
        known = {name: value for name, value in frame.f_locals.items() if name in given}
        return self._describe_code(code, known, frame.f_globals, depth)

    def _describe_code(
        self,
        code: types.CodeType,
        known: Mapping[str, Any],
        globals_: Mapping[str, Any],
        depth: int,
    ) -> str:
        steps = _without_printing(_instructions(code), globals_)
        places = [each.offset for each in steps]
        changing = _names_that_change(steps)
        numbers_of_locals: dict[str, int] = {}
        tokens = []
        place = 0
        while place < len(steps):
            step = steps[place]
            place += 1
            name = step.argval
            is_global = step.opname.endswith(("_GLOBAL", "_NAME"))
            if is_global or step.opcode in dis.haslocal or step.opcode in dis.hasfree:
                value = (globals_ if is_global else known).get(name, _UNKNOWN)
                if value is not _UNKNOWN and name not in changing:
                    value, place = _follow(value, steps, place)
                    is_owner = place < len(steps) and steps[place].opname == "STORE_ATTR"
                    tokens.append("an object" if is_owner else self.describe(value, depth + 1))
                elif is_global and value is _UNKNOWN and name not in changing:
                    tokens.append(name)  # A builtin.
                else:
                    number = numbers_of_locals.setdefault(name, len(numbers_of_locals))
                    tokens.append(f"{step.opname} {number}")
            elif isinstance(name, types.CodeType):
                inner = {each: known[each] for each in name.co_freevars if each in known}
                tokens.append(self._describe_code(name, inner, globals_, depth))
            elif step.opcode in dis.hasconst and step.opname != "KW_NAMES":
                tokens.append(self.describe(name, depth))
            elif step.opname == "KW_NAMES":
                tokens.append(repr(code.co_consts[step.arg or 0]))
            elif step.opcode in dis.hasjrel:
                tokens.append(f"{step.opname} {np.searchsorted(places, name)}")
            elif step.opname == "STORE_ATTR" and tokens[-1] == "an object":
                tokens.append(step.opname)
            else:
                tokens.append(f"{step.opname} {name}")
        self.found.called |= {each.argval for each in steps if _is_lookup(each)}
        self.found.assigned |= {each.argval for each in steps if each.opname == "STORE_ATTR"}
        return digests.of_parts(tokens)

    def _is_new(self, value: Any, owner: Any = None) -> bool:
        key = id(value), id(owner)
        is_new = key not in self._seen
        self._seen[key] = value, owner
        return is_new


def _follow(value: Any, steps: Sequence[dis.Instruction], place: int) -> tuple[Any, int]:
    """Looks up `.name` and `["key"]` for as long as the code does, so only what it uses counts."""
    while place + 1 < len(steps):
        step, following = steps[place], steps[place + 1]
        is_item = step.opname == "LOAD_CONST" and following.opname == "BINARY_SUBSCR"
        if is_item and isinstance(value, dict) and step.argval in value:
            value, place = value[step.argval], place + 2
        elif _is_lookup(step) and (found := _attribute(value, step.argval)) is not _UNKNOWN:
            value, place = found, place + 1
        else:
            break
    return value, place


def _attribute(owner: Any, name: str) -> Any:
    """Returns an attribute's value or a bound method, without running any of the owner's code."""
    if inspect.ismodule(owner):
        return vars(owner).get(name, _UNKNOWN) if _is_users(owner) else _UNKNOWN
    if inspect.isclass(owner):
        return inspect.getattr_static(owner, name, _UNKNOWN) if _is_users(owner) else _UNKNOWN
    if not attributes.is_plain_object(owner):
        return _UNKNOWN
    if name in (own := attributes.of(owner)):
        return own[name]
    found = inspect.getattr_static(type(owner), name, None)  # None: it is set later, as state.
    if isinstance(found, staticmethod | classmethod):
        return found.__func__
    if isinstance(found, property | functools.cached_property):
        found = found.fget if isinstance(found, property) else found.func
    return types.MethodType(found, owner) if inspect.isfunction(found) else found


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _IDLE_OPS]


def _without_printing(
    steps: Sequence[dis.Instruction], globals_: Mapping[str, Any]
) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    is_printing = False
    for step in steps:
        if step.opname == "LOAD_GLOBAL":
            value = globals_.get(step.argval)
            is_logger = value is logging or isinstance(value, logging.Logger)
            is_printing |= step.argval == "print" or is_logger
        if not is_printing or step.opname == "RETURN_VALUE":
            kept.append(step)
        if step.opname in ("POP_TOP", "RETURN_VALUE"):
            is_printing = False
    return kept


def _names_that_change(steps: Sequence[dis.Instruction]) -> set[str]:
    """Returns the globals and closures' variables that the code uses as state, and not as input."""
    names = {each.argval for each in steps if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for step, following, third in zip(steps, steps[1:], steps[2:], strict=False):
        is_mutated = _is_lookup(following) and following.argval in _MUTATORS
        is_key = following.opname.startswith("LOAD_") and not _is_lookup(following)
        is_assigned_to = is_key and third.opname in ("STORE_SUBSCR", "COPY")
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and (is_mutated or is_assigned_to):
            names.add(step.argval)
    return names


def _is_lookup(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _definitions(kind: type, name: str, except_of: Collection[type] = ()) -> list[Any]:
    """Returns each class's version of a method, since one may call the next through `super`."""
    found = (vars(base).get(name) for base in kind.__mro__ if base not in except_of)
    return [each for each in found if inspect.isfunction(each)]


def _is_users(thing: Any) -> bool:
    """Returns whether a module, class or function is neither Python's nor an installed one."""
    name = thing.__name__ if inspect.ismodule(thing) else str(thing.__module__)
    package = name.partition(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return False
    return "-packages" not in (getattr(sys.modules.get(name), "__file__", None) or "")


def _as_arrays(value: Any) -> list[np.ndarray] | None:
    """Returns the columns of a value that is data, and None for any other."""
    if isinstance(value, pd.DataFrame):
        return [column.to_numpy() for _, column in value.items()]
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        is_opaque = value.dtype in (tf.resource, tf.variant)
        return None if is_opaque else [np.atleast_1d(value.numpy())]
    if isinstance(value, np.ndarray | pd.Series | pd.Index):
        return [np.atleast_1d(np.asanyarray(value))]
    if isinstance(value, list | tuple) and len(value) >= _FEWEST_ROWS:
        with contextlib.suppress(ValueError):  # Rows of different lengths are objects, below.
            if isinstance(value[0], np.ndarray) and value[0].size > _FEWEST_ROWS:
                return [np.fromiter(value, object)]  # Stacking them would copy the data set.
            return [np.asarray(value)]
        return [np.fromiter(value, object)]
    return None
