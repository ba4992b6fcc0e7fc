"""Tells what a callback has added to a list or a dict from what the script had put there.

The script's part may be a secret, an example or the result of another run. So it is never saved,
and a restart keeps today's.
"""

import collections
import itertools
import zlib
from typing import Any

import numpy as np
import pandas as pd

_MAX_VALUES_TO_COMPARE = 1 << 18  # A larger array is compared by a sample.
_MAX_ITEMS = 100  # Of a longer container, only these and its length are compared.


class GivenValue:
    """A value that is neither a list nor a dict, as it was before training."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._mark = mark_of(value)

    def is_within(self, now: Any) -> bool:
        """Returns whether `with_added(added_in(now))` gives `now` again."""
        return True

    def has_changed(self, now: Any) -> bool:
        return mark_of(now) != self._mark

    def added_in(self, now: Any) -> object:
        """Returns the part of `now` that is new. It must be `is_within`."""
        return now

    def with_added(self, added: Any) -> object:
        """Returns the given value with what `added_in` returned, perhaps in another launch."""
        return added

    def as_given(self) -> object:
        return self._value


class GivenList(GivenValue):
    """A list as it was before training. Its additions are the items after those."""

    def __init__(self, items: list[object]) -> None:
        super().__init__(list(items))
        self._marks = list(map(mark_of, items))

    def is_within(self, now: Any) -> bool:
        return isinstance(now, list) and list(map(mark_of, now[: len(self._marks)])) == self._marks

    def added_in(self, now: Any) -> object:
        return now[len(self._marks) :]

    def with_added(self, added: Any) -> object:
        return [*self._value, *added] if isinstance(added, list) else added


class GivenDict(GivenValue):
    """A dict as it was before training. Its additions are its new keys, and those of its items."""

    def __init__(self, items: dict[object, object]) -> None:
        self._items = {key: snapshot(item) for key, item in items.items()}

    def is_within(self, now: Any) -> bool:
        if not (isinstance(now, dict) and now.keys() >= self._items.keys()):
            return False
        return all(given.is_within(now[key]) for key, given in self._items.items())

    def has_changed(self, now: Any) -> bool:
        return bool(self.added_in(now))

    def added_in(self, now: Any) -> object:
        added = {}
        for key, item in now.items():
            if key not in self._items:
                added[key] = item
            elif self._items[key].has_changed(item):
                added[key] = self._items[key].added_in(item)
        return added

    def with_added(self, added: Any) -> object:
        if not isinstance(added, dict):
            return added
        whole = self.as_given()
        for key, item in added.items():
            whole[key] = self._items[key].with_added(item) if key in self._items else item
        return whole

    def as_given(self) -> dict[object, object]:
        return {key: given.as_given() for key, given in self._items.items()}


def snapshot(value: object) -> GivenValue:
    """Notes what a value holds now."""
    if isinstance(value, dict):
        return GivenDict(value)
    return GivenList(value) if isinstance(value, list) else GivenValue(value)


def mark_of(value: object, depth: int = 2) -> object:
    """Returns something that differs once the value has changed, down to `depth` containers."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, pd.DataFrame):
        return value.shape, repr(value.tail(_MAX_ITEMS).to_numpy().tolist())
    if isinstance(value, np.ndarray):
        stride = value.size // _MAX_VALUES_TO_COMPARE + 1
        return zlib.crc32(value.flat[::stride].tobytes())
    if not isinstance(value, list | tuple | dict | set | collections.deque):
        return id(value)
    if not depth:
        return len(value)
    items = value.values() if isinstance(value, dict) else value
    return len(value), [mark_of(item, depth - 1) for item in itertools.islice(items, _MAX_ITEMS)]
