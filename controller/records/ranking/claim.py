"""A continuous evaluator's claim on the checkpoints that it has yet to score.

It is a lease, not a lock: it outlives a killed evaluator long enough for a restart.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator

from controller.errors import ConfigError
from controller.support import files
from controller.support.layout import Name
from controller.support.threads import Ticker

RENEW_SECS = 10.0
EXPIRY_SECS = 300.0


@contextlib.contextmanager
def holding(directory: str) -> Iterator[None]:
    """Keeps the claim fresh. It stays behind, unless the evaluator was refused its settings."""
    renew(directory)
    try:
        with contextlib.ExitStack() as cleanup:
            ticker = Ticker("claim", RENEW_SECS, lambda: renew(directory))
            cleanup.callback(ticker.stop)
            yield
    except ConfigError:
        release(directory)
        raise


def renew(directory: str) -> None:
    """Makes the claim, or extends it, for `EXPIRY_SECS` from now."""
    files.replace(_path(directory), json.dumps({"expires": time.time() + EXPIRY_SECS}).encode())


def release(directory: str) -> None:
    files.remove(_path(directory))


def is_held(directory: str) -> bool:
    """Returns whether there is a claim that has not expired."""
    try:
        return time.time() < json.loads(files.read(_path(directory)))["expires"]
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError):  # It was renewed when it was last written.
        _, written_ns = files.version(_path(directory)) or (0, 0)
        return time.time() < written_ns / 1e9 + EXPIRY_SECS


def exists(directory: str) -> bool:
    """Returns whether there is a claim, even one that has expired."""
    return files.exists(_path(directory))


def _path(directory: str) -> str:
    return os.path.join(directory, Name.EVALUATOR_CLAIM)
