"""Holds back what TensorFlow's libraries write to stderr whatever its log level is."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
_STDERR = 2


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Hides all that is written to stderr in the block, unless TensorFlow's logs are wanted.

    If the block fails, what was held back becomes a note on its exception.
    """
    if os.environ.get(LEVEL_VARIABLE, "0") == "0":
        yield
        return
    with tempfile.TemporaryFile() as held:
        sys.stderr.flush()
        original = os.dup(_STDERR)
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        except Exception as error:
            held.seek(0)
            error.add_note(held.read().decode(errors="replace"))
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, _STDERR)
            os.close(original)
