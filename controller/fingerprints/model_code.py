"""Digests layers, losses, metrics and optimizers by their Python, where no graph shows it.

The user's classes count by the code of their methods, as in `python_code`. A library's count by the
arguments that they were made with. What the user's methods change, such as a count, is left out.
"""

import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from controller.compat import eager_private
from controller.compat.variables import LAYERS, METRICS, MODELS, OPTIMIZERS
from controller.fingerprints import attributes, bytecode, digests
from controller.fingerprints.members import UNKNOWN, is_the_users
from controller.fingerprints.python_code import CodeReader

_KERAS_OBJECTS = (
    *LAYERS,
    *METRICS,
    *OPTIMIZERS,
    keras.Operation,
    keras.constraints.Constraint,
    keras.losses.Loss,
    keras.regularizers.Regularizer,
    tf.Module,
    tf_keras.constraints.Constraint,
    tf_keras.losses.Loss,
    tf_keras.regularizers.Regularizer,
)
# The methods through which Keras has any of those do its work.
_WORKING_METHODS = ("__call__", "call", "compute_mask", "result", "update_state", "update_step")
# The methods that set up a layer or a Task. What they assign is a setting, and not state.
_SETTING_UP = re.compile(
    "__(post_)?init__|build(_inputs|_metrics|_model|_optimizer)?|compile|initialize"
)
# These arguments have no part in a call, or are compared in another way.
_IDLE_ARGUMENTS = frozenset(
    {"inputs", "jit_compile", "layers", "name", "outputs", "seed", "self", "trainable", "weights"}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reach:
    """What some code leads to, in the order in which it was met.

    Attributes:
      objects: The user's and Keras's objects, and any namespaces.
      outer_variables: The name of each global or closure's variable, and its dict or its cell.
      bodies, texts: The user's functions, and the strings that they use.
    """

    objects: list[object]
    outer_variables: list[tuple[str, object]]
    bodies: list[bytecode.Body]
    texts: set[str]


class ModelCode:
    """Adds up a digest of Keras objects and of methods. Each object counts only once."""

    def __init__(self) -> None:
        self._reader = _KerasReader()
        self._texts: list[str] = []

    def add(self, value: object) -> None:
        """Adds an object, a function, or any nest of them."""
        self._texts.append(self._reader.describe(value, depth=0))

    def add_methods(
        self, owner: object, names: Iterable[str], *, except_of: Collection[type]
    ) -> None:
        """Adds these methods of an object, other than the versions of the classes `except_of`."""
        text = self._reader.describe_methods(owner, names, except_of=except_of, depth=0)
        self._texts.append(text)

    def add_own_methods(self, owner: object, names: Iterable[str]) -> None:
        """Adds those of an object's methods that the user has written."""
        self._texts.append(self._reader.describe_own_methods(owner, names))

    @property
    def reach(self) -> Reach:
        """What the code that has been added leads to."""
        reader = self._reader
        return Reach(
            objects=list(reader.objects.values()),
            outer_variables=list(reader.outer_variables.values()),
            bodies=reader.found.bodies,
            texts=reader.strings,
        )

    def digest(self) -> str:
        """Returns one digest of all that has been added."""
        return digests.of_parts(self._texts, self._reader.found.digest())


@functools.lru_cache(maxsize=256)
def state_attributes(kind: type) -> frozenset[str]:
    """Returns the attributes that the user's methods change, once an object has been set up."""
    changed: set[str] = set()
    for base in filter(is_the_users, kind.__mro__):
        for name, member in vars(base).items():
            method = inspect.unwrap(member) if inspect.isfunction(member) else None
            if inspect.isfunction(method) and not _SETTING_UP.fullmatch(name):
                instructions = bytecode.instructions_of(method.__code__, {})
                changed |= bytecode.changed_attributes(instructions)
    return frozenset(changed)


@functools.lru_cache(maxsize=256)
def stock_arguments(kind: type) -> frozenset[str]:
    """Returns the names of the settings that a Keras class has from its library."""
    if not issubclass(kind, _KERAS_OBJECTS):
        return frozenset()
    stock = next(base for base in kind.__mro__ if not is_the_users(base))
    return frozenset(attributes.parameters_of(stock) - _IDLE_ARGUMENTS)


class _KerasReader(CodeReader):
    """Also looks inside Keras's objects, which a CodeReader knows only by their class.

    Attributes:
      objects, outer_variables, strings: As in a `Reach`. The first two are keyed by identity.
    """

    def __init__(self) -> None:
        super().__init__(reads_files=False)
        self.objects: dict[int, object] = {}
        self.outer_variables: dict[tuple[str, int], tuple[str, object]] = {}
        self.strings: set[str] = set()

    def _describe_function(self, function: Callable[..., object], owner: object, depth: int) -> str:
        unwrapped = inspect.unwrap(function)
        if inspect.isfunction(unwrapped) and is_the_users(unwrapped):
            cells = unwrapped.__closure__ or ()
            for name, cell in zip(unwrapped.__code__.co_freevars, cells, strict=True):
                self.outer_variables[name, id(cell)] = (name, cell)
            self._note_names(unwrapped.__code__, unwrapped.__globals__)
        return super()._describe_function(function, owner, depth)

    def _note_names(self, code: types.CodeType, globals_: dict[str, object]) -> None:
        """Notes the globals and the strings of a function, and of those within it."""
        for instruction in bytecode.instructions_of(code, globals_):
            argument = instruction.argument
            if instruction.is_global:
                self.outer_variables[argument, id(globals_)] = (argument, globals_)
            elif isinstance(argument, types.CodeType):
                self._note_names(argument, globals_)
            elif instruction.op == "LOAD_CONST" and isinstance(argument, str):
                self.strings.add(argument)

    def _note_object(self, value: object, *, is_written: bool) -> None:
        super()._note_object(value, is_written=is_written)
        self._note_owner(value)

    def _note_owner(self, value: object) -> None:
        is_users_own = is_the_users(type(value)) and attributes.is_plain_object(value)
        if is_users_own or isinstance(value, (*_KERAS_OBJECTS, *attributes.NAMESPACES)):
            self.objects[id(value)] = value

    def describe_own_methods(self, owner: object, names: Iterable[str]) -> str:
        """Returns text that stands for the versions of these methods that the user has written."""
        texts = []
        for name in names:
            method = vars(owner).get(name)
            if inspect.isroutine(method) and is_the_users(inspect.unwrap(method)):
                texts.append(self.describe(method, depth=0))
            for base in filter(is_the_users, type(owner).__mro__):
                if function := _function_of(vars(base).get(name)):
                    texts.append(self._describe_function(function, owner, depth=0))
        return repr(texts)

    def _attribute(self, owner: object, name: str) -> object:
        kind: type = type(owner)
        is_state = name in state_attributes(kind)
        if is_state and isinstance(inspect.getattr_static(owner, name, None), int | float):
            return None  # It is a counter, which a checkpoint may have set.
        if not isinstance(owner, _KERAS_OBJECTS):
            return super()._attribute(owner, name)
        member = inspect.getattr_static(kind, name, UNKNOWN)
        function = _function_of(member.fget if isinstance(member, property) else member)
        if function:
            return types.MethodType(function, owner) if is_the_users(function) else UNKNOWN
        if is_state:
            return None
        is_plain = member is not UNKNOWN and not hasattr(member, "__get__")
        return vars(owner).get(name, member if is_plain else UNKNOWN)

    def _describe_known_kind(self, value: Any, depth: int) -> str | None:
        self._note_owner(value)
        if isinstance(value, keras.Variable | tf.Variable):
            penalties = [getattr(value, name, None) for name in ("regularizer", "constraint")]
            return f"a variable with {self.describe(penalties, depth)}"
        if isinstance(value, _KERAS_OBJECTS):
            return self._describe_keras_object(value)
        return super()._describe_known_kind(value, depth)

    def _describe_keras_object(self, value: Any) -> str:
        """Describes it from depth 0 again, since a model may nest its layers to any depth."""
        stock = next(base for base in type(value).__mro__ if not is_the_users(base))
        held = [_arguments_of(value), eager_private.wrapped_function(value)]
        if isinstance(value, LAYERS):
            held += [value.compute_dtype, value.activity_regularizer]
        if isinstance(value, MODELS):
            held += eager_private.wiring(value)
        if isinstance(value, keras.Sequential | tf_keras.Sequential):
            held += [layer for layer in value.layers if type(layer).__name__ != "InputLayer"]
        texts = [self.describe(each, depth=0) for each in held]
        methods = self.describe_own_methods(value, _WORKING_METHODS)
        return digests.of_parts(stock.__name__, texts, methods)


def _function_of(member: object) -> types.FunctionType | None:
    """Returns the Python function that a class's member is, or that it wraps."""
    if isinstance(member, tf.types.experimental.PolymorphicFunction):
        member = member.python_function
    return member if inspect.isfunction(member) else None


def _arguments_of(value: object) -> dict[str, object]:
    """Returns the attributes in which a library's class keeps the arguments of its `__init__`."""
    held = vars(value)
    arguments = {}
    kind: type = type(value)
    for name in sorted(stock_arguments(kind)):
        keys = [key for key in (name, f"_{name}") if key in held]
        if keys and not name.endswith("initializer"):
            arguments[name] = held[keys[0]]
    return arguments
