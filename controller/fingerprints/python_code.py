"""Digests Python code that no graph holds, such as a hook's, a generator's or a PyDataset's.

It reads bytecode, so comments and layout make no difference. A name of a global, a closure's
variable or an attribute is replaced by the value behind it, and a local name by a number. Calls of
`print` and of loggers are left out. The user's own functions are followed, and a library's are not.
"""

import dataclasses
import functools
import gc
import inspect
import numbers
import os
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from controller.compat import keras_compat, tf_private
from controller.compat.variables import LAYERS, METRICS
from controller.data import rows
from controller.fingerprints import attributes, bytecode, digests, held_data
from controller.fingerprints.bytecode import Step

_LIBRARIES = {"controller", "gin", "keras", "orbit", "tensorflow", "tf_keras"}
_BATCH_METHODS = (
    *("__getitem__", "__len__", "on_epoch_begin", "on_epoch_end"),
    "_get_batches_of_transformed_samples",  # Of what an ImageDataGenerator returns.
)
_NAME_OF_A_LOG = re.compile(r"\.[a-z]\w{1,4}$|\d{6}")  # It has a file's ending, or a time stamp.
_MAX_DEPTH = 8
_UNKNOWN = object()


@dataclasses.dataclass
class Reading:
    """What was found in some code.

    Attributes:
      text: Its instructions and the values that they use, with a placeholder for each array.
      arrays, pipelines, folders: Those that it uses.
      called: The names of the attributes and methods that it looks up, other than on a metric.
      assigned: The names of the attributes that it assigns to, other than its own object's.
      mutated: The names of the variables whose contents it changes.
      changes_batches: Whether it assigns to an attribute of a PyDataset.
    """

    text: str = ""
    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)
    pipelines: list[tf.data.Dataset] = dataclasses.field(default_factory=list)
    folders: list[str] = dataclasses.field(default_factory=list)
    called: set[str] = dataclasses.field(default_factory=set)
    assigned: set[str] = dataclasses.field(default_factory=set)
    mutated: set[str] = dataclasses.field(default_factory=set)
    changes_batches: bool = False

    def digest(self) -> str:
        arrays = [each for each in self.arrays if not rows.is_permutation(each)]
        return digests.of_parts(self.text, [rows.digest_in_any_order([each]) for each in arrays])


def read(value: Any, *, reads_files: bool = False) -> Reading:
    """Reads a function, a generator, a PyDataset or any other value.

    Args:
      reads_files: Whether a file that it names is an input, whose contents then count.
    """
    reader = _Reader(reads_files)
    reader.found.text = reader.describe(value, 0)
    return reader.found


def read_methods(owner: Any, names: Iterable[str], *, except_of: Collection[type] = ()) -> Reading:
    """Reads those of an object's methods that it has, even if its class is a library's.

    Args:
      except_of: The base classes whose versions of the methods are left out.
    """
    reader = _Reader(reads_files=False, subject=owner)
    reader.found.text = reader.describe_methods(owner, names, except_of, 0)
    return reader.found


class _Reader:
    def __init__(self, reads_files: bool, subject: Any = None) -> None:
        self.found = Reading()
        self._reads_files, self._subject = reads_files, subject
        self._seen: dict[tuple[int, int], Any] = {}  # It holds each, so that no id is used again.

    def describe(self, value: Any, depth: int) -> str:
        try:
            return self._describe_value(value, depth)
        except Exception as error:
            # As for a file that has been closed. The code may never use the value, and if it does,
            # it raises this for itself.
            return f"a value that raises {type(error).__name__}"

    def describe_methods(
        self, owner: Any, names: Iterable[str], except_of: Collection[type], depth: int
    ) -> str:
        texts = []
        for name in names:
            if name in vars(owner):  # A LambdaCallback keeps its functions there.
                texts.append((name, self.describe(vars(owner)[name], depth)))
            for method in _definitions(type(owner), name, except_of):
                texts.append((name, self.describe_function(method, owner, depth)))
        return repr(texts)

    def _describe_value(self, value: Any, depth: int) -> str:
        if isinstance(value, str | os.PathLike):
            return self._describe_text(os.fsdecode(value))
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return "a time" if attributes.is_a_time(value) else f"{float(value):.12g}"
        if value is None or isinstance(value, bool | bytes | range | slice):
            return repr(value)
        if (columns := held_data.as_arrays(value)) is not None:
            return self._describe_data(value, columns)
        if depth > _MAX_DEPTH:
            return "too deep"
        if isinstance(value, Mapping):
            return repr(sorted(self.describe(item, depth + 1) for item in value.items()))
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.describe(item, depth + 1) for item in value]
            return repr(sorted(items) if isinstance(value, set | frozenset) else items)
        return self._describe_object(value, depth + 1)

    def _describe_text(self, text: str) -> str:
        if not self._reads_files:
            return "a path" if os.path.isabs(text) or _NAME_OF_A_LOG.search(text) else repr(text)
        if held_data.is_folder(text):
            self.found.folders.append(text)
        return held_data.describe_path(text)

    def _describe_data(self, value: Any, columns: list[np.ndarray]) -> str:
        is_floats = len(columns) == 1 and columns[0].ndim == 1 and columns[0].dtype.kind == "f"
        if is_floats and not self._reads_files:  # A table of rates, say, whose order matters.
            return digests.of_constant(columns[0])
        if self._is_new(value):
            self.found.arrays += columns
        return f"a table of {list(value)}" if isinstance(value, pd.DataFrame) else "an array"

    def _describe_object(self, value: Any, depth: int) -> str:
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords), depth)
        if inspect.isgenerator(value):
            return self._describe_generator(value, depth)
        if inspect.ismethod(value) and _is_users(value.__func__):
            return self.describe_function(value.__func__, value.__self__, depth)
        if inspect.isfunction(value) and _is_users(value):
            return self.describe_function(value, _UNKNOWN, depth)
        if isinstance(value, keras_compat.PY_DATASETS) and self._is_new(value, _BATCH_METHODS):
            return self.describe_methods(value, _BATCH_METHODS, (), depth - 1)
        if not self._is_new(value):
            return "as above"
        if isinstance(value, tf.data.Dataset):
            self.found.pipelines.append(value)
            return "a pipeline"
        if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
            return self.describe(gc.get_referents(value), depth - 1)  # What `zip` was given, say.
        if isinstance(value, LAYERS) and self._reads_files:
            return self.describe(attributes.settings_of_layer(value), depth)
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
        steps = bytecode.steps_of(code, globals_)
        mutated = bytecode.mutated_names(steps)
        stored = {each.argument for each in steps if each.op in ("STORE_GLOBAL", "STORE_DEREF")}
        state = mutated | stored
        self.found.mutated |= mutated
        numbers_of_locals: dict[str, int] = {}
        tokens = []
        place = 0
        while place < len(steps):
            step = steps[place]
            place += 1
            if step.is_variable:
                name = step.argument
                value = (globals_ if step.is_global else known).get(name, _UNKNOWN)
                if value is not _UNKNOWN and name not in state:
                    token, place = self._describe_use(value, steps, place, depth)
                    tokens.append(token)
                elif step.is_global and name not in state:
                    tokens.append(name)  # A builtin.
                else:
                    number = numbers_of_locals.setdefault(name, len(numbers_of_locals))
                    tokens.append(f"{step.op} {number}")
            elif isinstance(inner := step.argument, types.CodeType):
                free = {each: known[each] for each in inner.co_freevars if each in known}
                tokens.append(self._describe_code(inner, free, globals_, depth))
            elif step.op == "LOAD_CONST":
                tokens.append(self.describe(step.argument, depth))
            else:
                tokens.append(f"{step.op} {step.argument}")
                if step.is_lookup:
                    self.found.called.add(step.argument)
                elif step.op == "STORE_ATTR":
                    self.found.assigned.add(step.argument)
        return digests.of_parts(tokens)

    def _describe_use(
        self, value: Any, steps: Sequence[Step], start: int, depth: int
    ) -> tuple[str, int]:
        """Describes what the code does with a value that it has loaded. Returns where that ends."""
        value, place = _follow(value, steps, start)
        self.found.called |= {each.argument for each in steps[start:place] if each.is_lookup}
        ops = [each.op for each in steps[place : place + 2]]
        is_updated = ops == ["COPY", "LOAD_ATTR"]  # As in `value.name += 1`.
        if is_updated or ops[:1] == ["STORE_ATTR"]:
            self.found.changes_batches |= isinstance(value, keras_compat.PY_DATASETS)
            if is_updated:
                attribute = _attribute(value, steps[place + 1].argument)
                return self.describe(attribute, depth + 1), place + 2
            if value is not self._subject:
                self.found.assigned.add(steps[place].argument)
            return "an assignment", place + 1
        if isinstance(value, METRICS) and ops and steps[place].is_lookup:
            return f"{type(value).__name__}.{steps[place].argument}", place + 1
        return self.describe(value, depth + 1), place

    def _is_new(self, value: Any, owner: Any = None) -> bool:
        key = id(value), id(owner)
        is_new = key not in self._seen
        self._seen[key] = value, owner
        return is_new


def _follow(value: Any, steps: Sequence[Step], place: int) -> tuple[Any, int]:
    """Looks up `.name` and `["key"]` for as long as the code does, so only what it uses counts."""
    while place < len(steps):
        step = steps[place]
        is_item = [each.op for each in steps[place : place + 2]] == ["LOAD_CONST", "BINARY_SUBSCR"]
        if is_item and isinstance(value, dict) and step.argument in value:
            value, place = value[step.argument], place + 2
        elif step.is_lookup and (found := _attribute(value, step.argument)) is not _UNKNOWN:
            value, place = found, place + 1
        else:
            break
    return value, place


def _attribute(owner: Any, name: str) -> Any:
    """Returns an attribute's value or a bound method. It runs none of the owner's properties."""
    if inspect.ismodule(owner):
        return vars(owner).get(name, _UNKNOWN) if _is_users(owner) else _UNKNOWN
    if inspect.isclass(owner):
        return inspect.getattr_static(owner, name, _UNKNOWN) if _is_users(owner) else _UNKNOWN
    found = inspect.getattr_static(type(owner), name, None)  # None: it is set later, as state.
    if inspect.ismemberdescriptor(found) and _is_users(type(owner)):  # It is one of its slots.
        return getattr(owner, name, None)
    if not attributes.is_plain_object(owner):
        return _UNKNOWN
    if name in (own := attributes.of(owner)):
        return own[name]
    if found is None and name not in vars(owner) and hasattr(type(owner), "__getattr__"):
        return getattr(owner, name, None)  # Flags and configs keep their values so.
    if isinstance(found, staticmethod | classmethod):
        return found.__func__
    if isinstance(found, property | functools.cached_property):
        found = found.fget if isinstance(found, property) else found.func
    return types.MethodType(found, owner) if inspect.isfunction(found) else found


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
