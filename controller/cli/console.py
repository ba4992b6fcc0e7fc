"""Where messages go, and how TensorFlow's own are kept out of them."""

import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from controller.support import native_logs

_log = logging.getLogger("epicycle")


class _Printer(logging.Handler):
    """Looks the stream up for each message: a progress bar swaps it to print above itself."""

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
    printer, level, propagate = _Printer(), _log.level, _log.propagate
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
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def import_tensorflow(*, show_logs: bool) -> None:
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if not show_logs:
        os.environ.setdefault(native_logs.LEVEL_VARIABLE, "3")
        # Model Garden trips TensorFlow's deprecation notices, which a user can do nothing about.
        logging.getLogger("tensorflow").addFilter(
            lambda record: "Instructions for updating" not in str(record.msg)
        )
    # The import makes a great many objects that last, which every full collection would walk.
    gc.disable()
    try:
        with contextlib.nullcontext() if show_logs else native_logs.held_back():
            importlib.import_module("orbit")
    finally:
        gc.freeze()
        gc.enable()


def describe_secs(secs: float) -> str:
    if secs < 60:
        return f"{secs:.1f} s"
    minutes, seconds = divmod(round(secs), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
