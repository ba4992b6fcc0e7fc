"""Keeps the files that a call's ModelCheckpoints wrote, since its script may load them next.

A finished call trains nothing. Meanwhile a later call, or another run, may have written to the
same path. So the run has a copy of each file, and puts that back.
"""

import filecmp
import logging
import mmap
import os
import shutil
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from controller.fingerprints import digests
from controller.hooks.keras_callbacks import callback_states
from controller.support import files
from controller.support.layout import Name
from controller.types import Callback

_log = logging.getLogger("epicycle")

_BYTES_COMPARED = 256  # Of each variable.


class CallbackFiles:
    """The files of one call's ModelCheckpoints, and the run's copies of them."""

    def __init__(self, directory: str, callbacks: Iterable[Callback]) -> None:
        paths = [
            os.fspath(callback.filepath)
            for callback in callbacks
            if callback_states.is_a(callback, "ModelCheckpoint")
        ]
        # A path with fields such as `{epoch}` names no one file, so it is left alone.
        self._paths = [path for path in paths if "{" not in path and files.is_local(directory)]
        self._root = os.path.join(directory, Name.FITS, "files")

    def keep(self, step: int) -> None:
        """Copies the files as the call that ends at `step` has left them."""
        for number, path in enumerate(self._paths):
            if os.path.isfile(path):
                _copy(path, self._kept_path(step, number, path))

    def put_back(self, step: int, *, has_unfinished_call: bool) -> None:
        """Makes the files what they were when the call ended at `step`."""
        for number, path in enumerate(self._paths):
            kept = self._kept_path(step, number, path)
            if not os.path.isfile(kept):
                if not os.path.exists(path):
                    _log.warning("This call wrote no file like %s when it was trained.", path)
                continue
            if os.path.isfile(path):
                if filecmp.cmp(kept, path, shallow=False):
                    continue
                displaced = self._displaced_path(path)
                if has_unfinished_call and not os.path.exists(displaced):
                    _copy(path, displaced)  # It may be that call's best so far.
            _copy(kept, path)

    def restore_displaced(self) -> None:
        """Gives an unfinished call the files that `put_back` has displaced."""
        for path in self._paths:
            displaced = self._displaced_path(path)
            if os.path.isfile(displaced):
                _copy(displaced, path)
        files.remove(os.path.join(self._root, "displaced"))

    def _kept_path(self, step: int, number: int, path: str) -> str:
        """Returns where the copy is. It has the file's ending, which decides the format."""
        ending = ".weights.h5" if path.endswith(".weights.h5") else os.path.splitext(path)[1]
        return os.path.join(self._root, f"{step}-{number}{ending}")

    def _displaced_path(self, path: str) -> str:
        return os.path.join(self._root, "displaced", digests.of_parts(os.path.normpath(path)))


def may_have_been_loaded(callbacks: Iterable[Callback], weights: Iterable[tf.Variable]) -> bool:
    """Returns whether the weights may have come from a file that one of the callbacks writes."""
    beginnings = [np.asarray(weight).tobytes()[:_BYTES_COMPARED] for weight in weights]
    return any(
        _may_hold(os.fspath(callback.filepath), beginnings)
        for callback in callbacks
        if callback_states.is_a(callback, "ModelCheckpoint")
    )


def _may_hold(path: str, pieces: Iterable[bytes]) -> bool:
    """Looks for bytes in a Keras file, which is not compressed. Other paths cannot be ruled out."""
    if "{" in path or not (files.is_local(path) and path.endswith((".h5", ".keras"))):
        return True
    if not os.path.isfile(path) or not os.path.getsize(path):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.find(piece) >= 0 for piece in pieces)


def _copy(source: str, target: str) -> None:
    files.make_directory(os.path.dirname(os.path.abspath(target)))
    with files.drafting(os.path.abspath(target)) as draft, files.writing(target):
        shutil.copyfile(source, draft)
