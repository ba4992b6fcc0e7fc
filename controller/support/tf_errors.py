"""Reads the text of TensorFlow's errors, which is the only place where it gives their details.

No other module depends on TensorFlow's wording. This one does not import TensorFlow.
"""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

_LABEL = re.compile(r"label value of (-?\d+) which is outside the valid range of \[0, (\d+)\)")
_INDEX = re.compile(r"indices\[[\d,]*\] = (-?\d+) is not in \[0, (\d+)\)")
# Where a device refuses nothing, the assertions of `compat.lookups` say these in their place.
_ASSERTED_LABEL = re.compile(r"\[A label is out of range\] \[(-?\d+)\] \[(\d+)\]")
_ASSERTED_INDEX = re.compile(r"\[An id is out of range\] \[(-?\d+)\] \[(\d+)\]")
_SHAPE = re.compile(r"Matrix size-incompatible.*|Incompatible shapes.*|Input to reshape is.*")
_LOCKED_CACHE = re.compile(r"cache lockfile already exists \('(.*?\.lockfile)'")
_MISSING_KERNEL = re.compile(r"No registered '(\w+)' OpKernel")
# The errors of Python code within a graph, after which another try may succeed.
_TRANSIENT_IN_PYTHON = ("ConnectionError:", "TimeoutError:", "RunError:")


class OutOfRange(NamedTuple):
    """A label or an id, and the number that it had to be below."""

    value: int
    limit: int


def cause(error: Exception) -> str:
    """Returns the message without the names of the function and the op that frame it."""
    return _unframed(_text(error))


def last_line(error: Exception) -> str:
    """Returns the line of the message that follows its stack."""
    return _text(error).partition("\n\t [[")[0].strip().splitlines()[-1]


def cause_in_map(error: Exception) -> str:
    """Returns the text of the ValueError or the assertion that a map of examples failed on."""
    text = _text(error)
    if value_error := re.search(r"^ValueError: (.*)", text, re.MULTILINE):
        line = value_error[1]
    else:
        last_paragraph = text.strip().rpartition("\n\n")[2]
        line = last_paragraph.partition("\n")[0]
    return re.sub(r"^assertion failed: \[([^]]*)\]", r"\1", line)


def bad_label(error: Exception) -> OutOfRange | None:
    """Returns the label that a sparse cross-entropy refused."""
    match = _LABEL.search(_text(error)) or _ASSERTED_LABEL.search(_text(error))
    return OutOfRange(int(match[1]), int(match[2])) if match else None


def bad_index(error: Exception) -> OutOfRange | None:
    """Returns the id that a gather refused."""
    match = _INDEX.search(_text(error)) or _ASSERTED_INDEX.search(_text(error))
    return OutOfRange(int(match[1]), int(match[2])) if match else None


def shape_mismatch(error: Exception) -> str | None:
    """Returns the sentence that says which shapes did not fit."""
    match = _SHAPE.search(_text(error))
    return match[0] if match else None


def cache_lock_file(error: Exception) -> str | None:
    """Returns the path of the lock that kept a pipeline from filling its cache."""
    match = _LOCKED_CACHE.search(_text(error))
    return match[1] if match else None


def transient_failure(error: Exception, errnos: Iterable[int]) -> str | None:
    """Returns the cause, if it was one of these system errors or a lost connection."""
    phrases = [*map(os.strerror, errnos), *_TRANSIENT_IN_PYTHON]
    any_phrase = "|".join(map(re.escape, phrases))
    # A stack's lines, which may quote any source code, are indented.
    match = re.search(rf"^(?=\S).*({any_phrase}).*", _text(error), re.MULTILINE)
    return _unframed(match[0]).removeprefix("RunError: ") if match else None


def cause_in_last_line(error: Exception) -> str:
    """Returns what `cause` does, for a message that begins with a stack."""
    return _unframed(last_line(error))


def is_of_a_collective(error: Exception) -> bool:
    """Returns whether an exchange between workers failed."""
    return "collective" in _text(error).lower()


def is_of_a_merge_call(error: Exception) -> bool:
    """Returns whether replicas tried to synchronise within a function that is compiled for each."""
    return "merge_call" in str(error)


def why_xla_refused(error: Exception) -> str:
    """Returns why XLA could not compile a step, as a clause about XLA."""
    text = str(error)
    if missing := _MISSING_KERNEL.search(text):
        return f"it has no {missing[1]}"
    if "compile-time constant" in text:
        return "a shape in the step depends on the data"
    return f"it cannot compile the step ({text.strip().splitlines()[0][:200]})"


def _text(error: Exception) -> str:
    return str(getattr(error, "message", error))


def _unframed(text: str) -> str:
    return text.rpartition("}} ")[2].partition(" [Op:")[0].strip(" .\n")
