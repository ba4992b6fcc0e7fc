"""Tells an I/O error that may pass, or a locked cache, from the other failures of a graph."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from controller.errors import RunError
from controller.support import tf_errors
from controller.support.files import TRANSIENT_ERRORS

_OF_A_STORE = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError)


@contextlib.contextmanager
def explained(split: str) -> Iterator[None]:
    """Turns a locked cache, or a read error that may pass, into a RunError with a remedy."""
    try:
        yield
    except tf.errors.OpError as error:
        if lock := tf_errors.cache_lock_file(error):
            raise RunError(
                f"The cache file of the {split!r} data is locked. A launch that is killed while it "
                "fills one leaves it so. Unless another process or split is filling it, delete "
                f"{lock} if it is still there, and launch again."
            ) from error
        cause = tf_errors.transient_failure(error, TRANSIENT_ERRORS)
        may_pass = bool(cause) or isinstance(error, _OF_A_STORE)
        if tf_errors.is_of_a_collective(error) or not may_pass:
            raise
        cause = cause or tf_errors.cause_in_last_line(error)
        raise RunError(
            f"Reading the {split!r} data failed: {cause}. That may pass: launch again."
        ) from error
