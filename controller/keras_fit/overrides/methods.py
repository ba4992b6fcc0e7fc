"""Finds a model's own versions of Keras's methods, and catches their calls of `super()`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from controller.compat import keras_compat
from controller.fingerprints import digests, members, model_code, python_code
from controller.types import Model

# Assigning to `model.__class__` would go through Keras's tracking, and the property below.
_set_class = vars(object)["__class__"].__set__
# These differ between launches of one script.
_SET_BY_KERAS = {"built", "name", "stop_evaluating", "stop_predicting", "stop_training"}


def library_of(model: Model) -> ModuleType:
    """Returns the Keras library that the model is from."""
    return keras if keras_compat.is_keras3(model) else tf_keras


def is_own(model: Model, name: str) -> bool:
    """Returns whether the model's class overrides one of Keras's methods."""
    return getattr(type(model), name) is not getattr(library_of(model).Model, name)


def own_versions(model: Model, name: str) -> list[FunctionType]:
    """Returns each version of a method that is not Keras's, with the outermost first."""
    return members.definitions(type(model), name, except_of=library_of(model).Model.__mro__)


def read_code(model: Model, name: str) -> python_code.Reading:
    """Reads the user's versions of a method, and the model's other methods that they use.

    The model's attributes are left out, since a counter among them would look like an edit.
    """
    names = {name}
    while True:
        functions = [version for each in sorted(names) for version in own_versions(model, each)]
        reading = python_code.read(functions)
        if reading.called <= names:
            return reading
        names |= reading.called


def digest_of(model: Model, name: str) -> str:
    """Returns a digest of a method's code, and of the model's settings that it reads."""
    reading = read_code(model, name)
    kind: type = type(model)
    settings = {}
    for attribute in sorted(reading.called - model_code.state_attributes(kind) - _SET_BY_KERAS):
        value = inspect.getattr_static(model, attribute, None)
        is_setting = all(isinstance(leaf, int | float | str) for leaf in tf.nest.flatten(value))
        if is_setting:
            settings[attribute] = python_code.read(value).digest()
    return digests.of_parts(reading.digest(), settings)


def is_intercepted(model: Model) -> bool:
    """Returns whether the model is within `intercepting`."""
    return type(model) is not model.__class__


@contextlib.contextmanager
def intercepting(
    model: Model, name: str, replacement: Callable[..., Any], base: type | None = None
) -> Iterator[None]:
    """Has this model's `super().<name>(...)` call `replacement`, where it would reach `base`.

    No class is changed, so other models are not affected. The instance gets a subclass for a while,
    whose order of methods has ours just before `base`. While `replacement` runs, it has its own
    class again.

    Args:
      base: By default it is Keras's Model.
    """
    own_class = type(model)
    base = base or library_of(model).Model

    def stand_in(_: Model, /, *args: Any, **kwargs: Any) -> Any:
        put_back()
        try:
            return replacement(*args, **kwargs)
        finally:
            _set_class(model, disguised)

    def put_back() -> None:
        _set_class(model, own_class)
        for added in vars(disguised).keys() - members_at_first:  # As by `type(self).calls += 1`.
            setattr(own_class, added, vars(disguised)[added])
            delattr(disguised, added)

    before_base = type(f"Before{base.__name__}", (base,), {name: stand_in})
    bases = (before_base,) if own_class is base else (own_class, before_base)
    disguised = _disguised_as(own_class, bases)
    members_at_first = set(vars(disguised))
    _set_class(model, disguised)
    try:
        yield
    finally:
        put_back()


def _disguised_as(own_class: type, bases: tuple[type, ...]) -> type:
    """Returns a subclass of `bases` that Keras saves, clones and prints as `own_class`."""

    def make_own(_: type, /, *args: Any, **kwargs: Any) -> Model:
        return own_class(*args, **kwargs)

    namespace = {
        "__module__": own_class.__module__,
        "__qualname__": own_class.__qualname__,
        "__class__": property(lambda _: own_class),
        "__new__": make_own,
    }
    return type(own_class.__name__, bases, namespace)
