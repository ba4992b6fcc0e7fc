"""Helps to keep messages short, and to say each once."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterator, Mapping

_log = logging.getLogger("epicycle")

_KERAS_HEADING = re.compile(r"Exception encountered when calling .*")


def some(keys: Collection[str], noun: str = "variable", limit: int = 8) -> str:
    shown = [*list(keys)[:limit], *["..."] * (len(keys) > limit)]
    return f"{len(keys)} {noun}{'s' * (len(keys) != 1)} ({', '.join(shown)})"


def describe_metrics(metrics: Mapping[str, float | None], limit: int = 8) -> str:
    """A matrix's cells and a loss's parts come last, so they are what a long list leaves out."""

    def rank(name: str) -> tuple[bool, bool]:
        return name.rpartition("/")[2].isdigit(), name.endswith("_loss")

    shown = [
        f"{name} {'non-finite' if value is None else format(value, '.4g')}"
        for name, value in sorted(metrics.items(), key=lambda item: rank(item[0]))
    ]
    return "  ".join(shown[:limit] + ["..."] * (len(shown) > limit))


def describe_secs(secs: float) -> str:
    if secs < 60:
        return f"{secs:.1f} s"
    minutes, seconds = divmod(round(secs), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def unstyled(text: str) -> str:
    """Keras 3 puts a terminal's codes for bold in its errors."""
    return re.sub(r"\x1b\[\d+m", "", text)


def describe_failure(error: Exception) -> str:
    """One line, without what AutoGraph and Keras put around the cause."""
    text = str(getattr(error, "message", error))
    if text.startswith("in user code:") and isinstance(error.__context__, Exception):
        return describe_failure(error.__context__)
    line = _KERAS_HEADING.sub("", unstyled(text)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}"


def warn_once(message: str) -> None:
    """Of a file that one command reads many times. Epicycle's own printer shows it once."""
    _log.warning("%s", message, extra={"once": True})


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
