"""Every use of gin's private API. tests/compat guards them."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from gin import config, config_parser

_MACRO = "gin.macro"

BindingStatement = config_parser.BindingStatement
ImportStatement = config_parser.ImportStatement
IncludeStatement = config_parser.IncludeStatement
# One of those three, or the head of a block of bindings. Each has a `location`.
Statement: TypeAlias = Any

_ByConfigurable = dict[tuple[str, str], dict[str, Any]]  # By scope and selector, then by parameter.


class Key(NamedTuple):
    """What a value is bound to. `selector` is a full one, and a macro's name is its `scope`."""

    scope: str
    selector: str
    parameter: str

    @classmethod
    def of_macro(cls, name: str) -> "Key":
        return cls(name, _MACRO, "value")

    @property
    def is_macro(self) -> bool:
        return self.selector == _MACRO


class GinState(NamedTuple):
    """gin's global state, other than its registry of configurables."""

    bound: _ByConfigurable
    used: _ByConfigurable
    singletons: dict[str, object]


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@name`, `@name()` or `%NAME`, before anything is imported."""

    text: str

    def __repr__(self) -> str:
        return self.text

    @property
    def macro(self) -> str | None:
        """The name of the macro, or None if it refers to a configurable."""
        return self.text[1:] if self.text.startswith("%") else None

    @property
    def selector(self) -> str:
        """The name of the configurable, without its scopes."""
        return self.text.strip("@()").rpartition("/")[2]

    def with_selector(self, selector: str) -> "Reference":
        """Returns the same reference, with another name for the configurable."""
        before, _, after = self.text.rpartition(self.selector)
        return Reference(before + selector + after)


class _KeepReferences(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(f"@{scoped_configurable_name}{'()' if evaluate else ''}")

    def macro(self, macro_name: str) -> Reference:
        return Reference(f"%{macro_name}")


def statements(text: str) -> Iterator[Statement]:
    """Parses the text as it is iterated, and imports and binds nothing."""
    return config_parser.ConfigParser(text, _KeepReferences())


def resolve(reference: Reference) -> Any:
    """Returns gin's own kind of reference, which can be bound."""
    return config.parse_value(reference.text)


def matching_selectors(name: str) -> list[str]:
    """Returns the full selector of each configurable that `name` may mean."""
    return config._REGISTRY.matching_selectors(name)


def registered_names() -> list[str]:
    """Returns the name of every configurable, without its module."""
    return [configurable.name for _, configurable in config._REGISTRY.items()]


def defined_in(module: str) -> dict[str, Any]:
    """Returns by selector the configurable classes and functions that a module has defined."""
    registered = config._REGISTRY.items()
    return {name: each.wrapper for name, each in registered if each.wrapped.__module__ == module}


def is_wrapper(function: Any) -> bool:
    """Returns whether gin made this function, to stand for a configurable or its `__init__`."""
    return function.__globals__ is vars(config) and hasattr(function, "__wrapped__")


def short_name(selector: str) -> str:
    """Returns the shortest suffix of a full selector that is not ambiguous."""
    return config._REGISTRY.minimal_selector(selector)


def inherits_from(selector: str, base_selector: str) -> bool:
    """Returns whether both are classes, and the first is the second or a subclass of it."""
    kind = config._REGISTRY[selector].wrapped
    base = config._REGISTRY[base_selector].wrapped
    return inspect.isclass(kind) and inspect.isclass(base) and issubclass(kind, base)


def is_constant(name: str) -> bool:
    """Returns whether `%name` is a `gin.constant`."""
    return bool(config._CONSTANTS.matching_selectors(name))


def parameters(selector: str) -> tuple[dict[str, Any], bool]:
    """Returns a configurable's parameters with their defaults, and whether it takes any other too.

    A class's `**kwargs` are followed to its bases, which is where a hook's cadence is.
    """
    configurable = config._REGISTRY[selector]
    target = configurable.wrapped
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]
    found: dict[str, Any] = {}
    takes_more = False
    for function in functions:
        if inspect.unwrap(function) is object.__init__:
            takes_more = takes_more or "__new__" in vars(target)
            break
        declared = inspect.signature(function).parameters.values()
        for parameter in declared:
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_named and parameter.name != "self":
                found.setdefault(parameter.name, parameter.default)
        takes_more = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)
        if not takes_more:
            break
    allowed = set(configurable.allowlist or found) - set(configurable.denylist or ())
    return {name: default for name, default in found.items() if name in allowed}, takes_more


def copy_of_state() -> GinState:
    """Returns a state with the bindings so far, in which nothing has been used yet."""
    bindings = {key: dict(values) for key, values in config._CONFIG.items()}
    return GinState(bound=bindings, used={}, singletons={})


@contextlib.contextmanager
def swapped_in(state: GinState) -> Iterator[None]:
    """Makes `state` gin's global one for a while. It keeps whatever is bound or used meanwhile."""
    before = GinState(config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS)
    config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS = state
    try:
        yield
    finally:
        config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS = before


def bound() -> dict[Key, Any]:
    """Returns every binding, with its references not evaluated."""
    return _flatten(config._CONFIG)


def used() -> dict[Key, Any]:
    """Returns the value of each parameter, bound or default, of all that has been called so far."""
    return _flatten(config._OPERATIVE_CONFIG)


def value_of(name: str, default: Any) -> Any:
    """Returns one binding with its references evaluated, and leaves its neighbours' alone."""
    selector, _, parameter = name.rpartition(".")
    # gin evaluates a reference when it is copied.
    return copy.deepcopy(bound().get(Key("", selector, parameter), default))


def as_text(value: object) -> str | None:
    """Returns the value in gin's syntax, or None if that cannot express it."""
    if inspect.isclass(value) or inspect.isfunction(value):
        configurable = config._inverse_lookup(value)
        return f"@{short_name(configurable.selector)}" if configurable else None
    try:
        return config._format_value(value)
    except ValueError:  # Its repr reads as an unknown reference, or it is an array.
        return None


def _flatten(by_configurable: _ByConfigurable) -> dict[Key, Any]:
    return {
        Key(scope, selector, parameter): value
        for (scope, selector), values in by_configurable.items()
        for parameter, value in values.items()
    }
