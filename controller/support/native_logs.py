"""Holds back what TensorFlow's libraries write to stderr whatever its log level is."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """If the block fails, what was held becomes a note on its exception."""
    if os.environ.get(LEVEL_VARIABLE, "0") == "0":
        yield
        return
    with tempfile.TemporaryFile() as held:
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception as error:
            held.seek(0)
            error.add_note(held.read().decode(errors="replace"))
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
