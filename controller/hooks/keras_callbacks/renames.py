"""Finds a callback's saved state although it has been moved in the list, or renamed."""

import itertools
import operator
import os
from collections.abc import Mapping
from typing import Any

from controller.fingerprints import digests
from controller.hooks.keras_callbacks.effects import Effects
from controller.types import Callback

_State = dict[str, Any]

_TELLING_SETTINGS = ("filename", "filepath", "monitor")  # Of the stock callbacks.
_KEYED_BY_ATTRIBUTE = ("made", "changed", "private")
_LISTS_OF_ATTRIBUTES = (
    *("left_out", "lost", "tools", "made_from_model", "incomplete"),
    *("added_to", "replaced"),
)


def identity_of(callback: Callback, effects: Effects) -> str:
    """Returns a digest that tells a callback from others of its class, if only by its file."""
    settings = [vars(callback).get(name) for name in _TELLING_SETTINGS]
    named = [str(setting) for setting in settings if isinstance(setting, str | os.PathLike)]
    reading = effects.reading
    return digests.of_parts(type(callback).__name__, reading.digest(), sorted(reading.texts), named)


def under_present_names(
    saved: Mapping[str, _State], callbacks: Mapping[str, Callback]
) -> dict[str, _State]:
    """Returns the saved states by the callbacks' names. Code that does the same is the same."""
    effects = {name: Effects(callback) for name, callback in callbacks.items()}
    codes = {name: each.reading.digest() for name, each in effects.items()}
    identities = {name: identity_of(callbacks[name], each) for name, each in effects.items()}

    def is_identical(name: str, saved_name: str) -> bool:
        return saved[saved_name].get("identity") == identities[name]

    def has_same_code(name: str, saved_name: str) -> bool:
        return bool(effects[name].reading.bodies) and saved[saved_name].get("code") == codes[name]

    states: dict[str, _State] = {}
    unclaimed = dict(saved)
    pairs = sorted(itertools.product(callbacks, saved), key=lambda pair: pair[0] != pair[1])
    for is_its_state in (is_identical, has_same_code, operator.eq):  # The surest sign comes first.
        for name, saved_name in pairs:
            if name not in states and saved_name in unclaimed and is_its_state(name, saved_name):
                states[name] = unclaimed.pop(saved_name)
                if has_same_code(name, saved_name):
                    states[name] = _renamed(states[name], effects[name].attribute_names)
    return states


def _renamed(state: _State, names: list[str]) -> _State:
    """Returns a state whose attributes have these names, which are in the order of their use."""
    if len(state.get("names", ())) != len(names):
        return state
    new_names = dict(zip(state.get("names", ()), names, strict=True))

    def renamed(path: str) -> str:
        return ".".join(new_names.get(name, name) for name in path.split("."))

    state = dict(state)
    for part in state.keys() & _KEYED_BY_ATTRIBUTE:
        state[part] = {renamed(path): value for path, value in state[part].items()}
    for part in state.keys() & _LISTS_OF_ATTRIBUTES:
        state[part] = list(map(renamed, state[part]))
    return state
