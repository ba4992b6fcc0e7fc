"""Tells an I/O error that may pass, or a locked cache, from the other failures of a graph."""

import contextlib
import os
import re
from collections.abc import Iterator

import tensorflow as tf

from controller.errors import RunError
from controller.support.files import PASSING_ERRORS

_OF_A_STORE = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError)
_SIGNS = [*map(os.strerror, PASSING_ERRORS), "ConnectionError:", "TimeoutError:", "RunError:"]
# A stack's lines, which may quote any source, are indented.
_LINE = re.compile(rf"^(?=\S).*({'|'.join(map(re.escape, _SIGNS))}).*", re.MULTILINE)
_LOCKED_CACHE = re.compile(r"cache lockfile already exists \('(.*?\.lockfile)'")


@contextlib.contextmanager
def explained(split: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if lock := _LOCKED_CACHE.search(error.message):
            raise RunError(
                f"The cache file of the {split!r} data is locked. A launch that is killed while it "
                "fills one leaves it so. Unless another process or split is filling it, delete "
                f"{lock[1]} if it is still there, and launch again."
            ) from error
        found = _LINE.search(error.message)
        if "ollective" in error.message or not (found or isinstance(error, _OF_A_STORE)):
            raise
        line = found[0] if found else error.message.partition("\n\t [[")[0].strip().splitlines()[-1]
        cause = line.rpartition("}} ")[2].partition(" [Op:")[0].removeprefix("RunError: ")
        raise RunError(
            f"Reading the {split!r} data failed: {cause.strip(' .')}. That may pass: launch again."
        ) from error
