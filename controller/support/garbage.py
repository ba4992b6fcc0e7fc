"""Keeps Python's collector of cycles from slowing down work that makes many lasting objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Collects no cycles in the block, which should be an import or a trace.

    Each would otherwise set off full collections, and one of those takes a fifth of a second once
    TensorFlow is loaded.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
