"""Tells a callback's histories, which gain an item at a time, from lists that may be examples."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

_ITEMS_COMPARED = 8
_MAX_LISTS_IN_A_DICT = 100


class _End(NamedTuple):
    """The length of a list or a dict, and marks of its last items or keys, from the newest."""

    length: int
    newest: list[object]


class Growth:
    """Follows the lists and dicts among some attributes. A list in a dict is "<name>/<key>"."""

    def __init__(self) -> None:
        self._ends: dict[str, _End] = {}
        self._filled_in_bulk: set[str] = set()

    def start_from(self, attributes: Mapping[str, object]) -> None:
        """Takes what the attributes hold now as given."""
        self._ends = dict(_ends_of(attributes))

    def look_at(self, attributes: Mapping[str, object]) -> None:
        """Notes each list or dict that has more than one new item since the last look."""
        for path, now in _ends_of(attributes):
            before = self._ends.get(path, _End(0, []))
            has_only_old_items = any(
                kept == before.newest[: len(kept)] for kept in (now.newest, now.newest[1:])
            )
            if now.length > before.length + 1 or not has_only_old_items:
                self._filled_in_bulk.add(path)
            self._ends[path] = now

    def is_gradual(self, path: str) -> bool:
        """Returns whether it has been followed, and never had two new items at once."""
        return path in self._ends and path not in self._filled_in_bulk


def _ends_of(attributes: Mapping[str, object]) -> Iterator[tuple[str, _End]]:
    for name, value in attributes.items():
        if isinstance(value, list | dict):
            yield name, _end_of(value)
        if isinstance(value, dict):
            for key, item in itertools.islice(value.items(), _MAX_LISTS_IN_A_DICT):
                if isinstance(item, list):
                    yield f"{name}/{key}", _end_of(item)


def _end_of(items: list[object] | dict[object, object]) -> _End:
    newest = itertools.islice(reversed(items), _ITEMS_COMPARED)
    marks = [repr(item) if np.isscalar(item) else id(item) for item in newest]
    return _End(len(items), list(marks))
