"""Finds a callback's saved state although its class or its attributes have been renamed."""

from collections.abc import Mapping
from typing import Any

from controller.hooks.keras_callbacks.effects import Effects
from controller.types import Callback

_State = dict[str, Any]

_KEYED_BY_ATTRIBUTE = ("made", "changed", "private")
_LISTS_OF_ATTRIBUTES = (
    *("left_out", "lost", "tools", "made_from_model", "incomplete"),
    *("added_to", "replaced"),
)


def under_present_names(
    saved: Mapping[str, _State], callbacks: Mapping[str, Callback]
) -> dict[str, _State]:
    """Returns the saved states by the callbacks' names. Code that does the same is the same."""
    unclaimed = [state for name, state in saved.items() if name not in callbacks]
    states = {}
    for name, callback in callbacks.items():
        effects = Effects(callback)
        code = effects.reading.digest()
        state = saved.get(name)
        if state is None and effects.reading.bodies:
            state = next((each for each in unclaimed if each.get("code") == code), None)
            unclaimed = [each for each in unclaimed if each is not state]
        if state is not None:
            is_same_code = state.get("code") == code
            states[name] = _renamed(state, effects.attribute_names) if is_same_code else state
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
