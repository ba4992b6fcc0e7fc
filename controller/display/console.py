"""Prints Epicycle's messages: information to stdout, and warnings and errors to stderr."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from controller.errors import printable
from controller.support import secrets
from controller.support.messages import RepeatFilter

_log = logging.getLogger("epicycle")


class _Printer(logging.Handler):
    """Prints log records, and drops the repeats of those that are marked `once`.

    It looks the stream up for each message, since a progress bar swaps it to print above itself.
    """

    def __init__(self) -> None:
        super().__init__()
        repeats = RepeatFilter()
        self.addFilter(lambda record: not hasattr(record, "once") or repeats.filter(record))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno < logging.WARNING:
                show(record.getMessage(), sys.stdout)
            else:
                label = record.levelname.lower()
                show(f"{label}: {record.getMessage()}", sys.stderr)
        except OSError:  # A closed terminal must not stop the final save.
            self.handleError(record)


@contextlib.contextmanager
def printing_messages() -> Iterator[None]:
    """Prints the "epicycle" logger's messages, unless it already has a handler."""
    if _log.handlers:
        yield
        return
    printer = _Printer()
    level = _log.level
    propagate = _log.propagate
    _log.addHandler(printer)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    try:
        yield
    finally:
        _log.removeHandler(printer)
        _log.setLevel(level)
        _log.propagate = propagate


def show(text: str, stream: TextIO) -> None:
    """Prints `text` without any secrets, and without what a terminal could not safely show."""
    try:
        print(printable(secrets.scrubbed(text)), file=stream, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
