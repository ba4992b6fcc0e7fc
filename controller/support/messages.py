"""Helps to keep messages short, and to say each once."""

import contextlib
import logging
from collections.abc import Collection, Iterator

_log = logging.getLogger("epicycle")


def some(keys: Collection[str], noun: str = "variable", limit: int = 8) -> str:
    shown = [*list(keys)[:limit], *["..."] * (len(keys) > limit)]
    return f"{len(keys)} {noun}{'s' * (len(keys) != 1)} ({', '.join(shown)})"


class RepeatFilter(logging.Filter):
    """A step is traced for each split and each replica, and would warn of one thing each time."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        return is_new

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        _log.addFilter(self)
        try:
            yield
        finally:
            _log.removeFilter(self)
