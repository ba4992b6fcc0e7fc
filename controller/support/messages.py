"""Helps to keep messages short, and to say each once."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterator, Mapping

_log = logging.getLogger("epicycle")

_KERAS_HEADING = re.compile(r"Exception encountered when calling .*")


def some(keys: Collection[str], noun: str = "variable", limit: int = 8) -> str:
    """Counts `keys` and lists the first few, as in "2 variables (kernel, bias)"."""
    counted = noun if len(keys) == 1 else f"{noun}s"
    listed = ", ".join(_cut_short(list(keys), limit))
    return f"{len(keys)} {counted} ({listed})"


def describe_metrics(metrics: Mapping[str, float | None], limit: int = 8) -> str:
    """Returns one line with the names and values of up to `limit` metrics.

    A matrix's cells and a loss's parts come last, so they are what a long list leaves out.
    """

    def rank(name: str) -> tuple[bool, bool]:
        is_matrix_cell = name.rpartition("/")[2].isdigit()
        is_part_of_loss = name.endswith("_loss")
        return is_matrix_cell, is_part_of_loss

    described = []
    for name in sorted(metrics, key=rank):
        value = metrics[name]
        described.append(f"{name} non-finite" if value is None else f"{name} {value:.4g}")
    return "  ".join(_cut_short(described, limit))


def _cut_short(items: list[str], limit: int) -> list[str]:
    return [*items[:limit], "..."] if len(items) > limit else items


def describe_secs(secs: float) -> str:
    """Formats a duration as "12.3 s", or from a minute on as "0:01:05"."""
    if secs < 60:
        return f"{secs:.1f} s"
    minutes, seconds = divmod(round(secs), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def unstyled(text: str) -> str:
    """Removes a terminal's codes for bold, which Keras 3 puts in its errors."""
    return re.sub(r"\x1b\[\d+m", "", text)


def describe_failure(error: Exception) -> str:
    """Describes an error in one line, without what AutoGraph and Keras put around the cause."""
    text = str(getattr(error, "message", error))
    if text.startswith("in user code:") and isinstance(error.__context__, Exception):
        return describe_failure(error.__context__)
    line = _KERAS_HEADING.sub("", unstyled(text)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}"


def warn_once(message: str) -> None:
    """Logs a warning that Epicycle's printer shows only once, as of a file that is read often."""
    _log.warning("%s", message, extra={"once": True})


class RepeatFilter(logging.Filter):
    """Lets each message through only once.

    A step is traced for each split and each replica, and would warn of one thing each time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in self._said
        self._said.add(message)
        return is_new

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Filters Epicycle's log for a block."""
        _log.addFilter(self)
        try:
            yield
        finally:
            _log.removeFilter(self)
