"""Every use of gin's private API. tests/compat guards them."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

from gin import config, config_parser

MACRO = "gin.macro"

BindingStatement = config_parser.BindingStatement
ImportStatement = config_parser.ImportStatement
IncludeStatement = config_parser.IncludeStatement

Key = tuple[str, str, str]  # Scope, full selector, parameter.
State = tuple[Any, Any, Any]  # What is bound, what has been used, and the singletons.


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@name`, `@name()` or `%NAME`, before anything is imported."""

    text: str

    def __repr__(self) -> str:
        return self.text


class _KeepReferences(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(f"@{scoped_configurable_name}{'()' if evaluate else ''}")

    def macro(self, macro_name: str) -> Reference:
        return Reference(f"%{macro_name}")


def statements(text: str) -> Iterator[Any]:
    return config_parser.ConfigParser(text, _KeepReferences())


def resolve(reference: Reference) -> Any:
    return config.parse_value(reference.text)


def matching_selectors(name: str) -> list[str]:
    return config._REGISTRY.matching_selectors(name)


def registered_names() -> list[str]:
    return [configurable.name for _, configurable in config._REGISTRY.items()]


def short_name(selector: str) -> str:
    return config._REGISTRY.minimal_selector(selector)


def inherits_from(selector: str, base_selector: str) -> bool:
    kind, base = (config._REGISTRY[each].wrapped for each in (selector, base_selector))
    return inspect.isclass(kind) and inspect.isclass(base) and issubclass(kind, base)


def is_constant(name: str) -> bool:
    return bool(config._CONSTANTS.matching_selectors(name))


def parameters(selector: str) -> tuple[dict[str, Any], bool]:
    """A configurable's parameters with their defaults, and whether it takes any other name too.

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
        for each in declared:
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) and each.name != "self":
                found.setdefault(each.name, each.default)
        takes_more = any(each.kind is each.VAR_KEYWORD for each in declared)
        if not takes_more:
            break
    allowed = set(configurable.allowlist or found) - set(configurable.denylist or ())
    return {name: default for name, default in found.items() if name in allowed}, takes_more


def copy_of_state() -> State:
    """The bindings so far, with nothing used yet."""
    return {key: dict(values) for key, values in config._CONFIG.items()}, {}, {}


@contextlib.contextmanager
def swapped_in(state: State) -> Iterator[None]:
    """Makes `state` gin's global one for a while. It keeps whatever is bound or used meanwhile."""
    before = config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS
    config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS = state
    try:
        yield
    finally:
        config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS = before


def bound() -> dict[Key, Any]:
    return _flatten(config._CONFIG)


def used() -> dict[Key, Any]:
    """The value of each parameter, bound or default, of every configurable called so far."""
    called = _flatten(config._OPERATIVE_CONFIG)
    return {key: value for key, value in called.items() if key[1] in config._REGISTRY}


def give_way(selector: str) -> None:
    """Unregisters it if another configurable has its name, which would then be ambiguous."""
    namesakes = matching_selectors(selector.rpartition(".")[2])
    if selector in namesakes and len(namesakes) > 1:
        config._REGISTRY.pop(selector)


def as_text(value: Any) -> str | None:
    """The value in gin's syntax, if it has one."""
    if inspect.isclass(value) or inspect.isfunction(value):
        known = config._inverse_lookup(value)
        return known and f"@{short_name(known.selector)}"
    try:
        return config._format_value(value)
    except ValueError:  # Its repr reads as an unknown reference, or it is an array.
        return None


def _flatten(by_configurable: dict[tuple[str, str], dict[str, Any]]) -> dict[Key, Any]:
    return {
        (scope, selector, parameter): value
        for (scope, selector), values in by_configurable.items()
        for parameter, value in values.items()
    }


def value_of(name: str, default: Any) -> Any:
    """One binding, with its references evaluated and those of its neighbours left alone."""
    owner, _, parameter = name.rpartition(".")
    return copy.deepcopy(bound().get(("", owner, parameter), default))
