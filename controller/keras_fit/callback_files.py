"""Keeps the files that a call's ModelCheckpoints wrote, since its script may load them next.

A finished call trains nothing. Meanwhile a later call, or another run, may have written to the
same path. So the run has a copy of each file, and puts that back.
"""

import filecmp
import os
import shutil
from collections.abc import Iterable

from controller.fingerprints import digests
from controller.hooks.keras_callbacks import callback_states
from controller.support import files
from controller.support.layout import Name
from controller.types import Callback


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
                _copy(path, self._kept_path(step, number))

    def put_back(self, step: int, *, has_unfinished_call: bool) -> None:
        """Makes the files what they were when the call ended at `step`."""
        for number, path in enumerate(self._paths):
            kept = self._kept_path(step, number)
            if not os.path.isfile(kept):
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

    def _kept_path(self, step: int, number: int) -> str:
        return os.path.join(self._root, f"{step}-{number}")

    def _displaced_path(self, path: str) -> str:
        return os.path.join(self._root, "displaced", digests.of_parts(os.path.normpath(path)))


def _copy(source: str, target: str) -> None:
    files.make_directory(os.path.dirname(os.path.abspath(target)))
    with files.drafting(os.path.abspath(target)) as draft, files.writing(target):
        shutil.copyfile(source, draft)
