"""Keeps the files that a call's ModelCheckpoints wrote, since its script may load them next.

A finished call trains nothing. Meanwhile a later call, or another run, may have written to the
same path. So the run has a copy of each file, and puts that back.
"""

import filecmp
import os
import shutil
from collections.abc import Iterable
from typing import Any

from controller.fingerprints import digests
from controller.hooks.keras_callbacks import callback_states
from controller.support import files
from controller.support.layout import Name


class CallbackFiles:
    """Those of one call. A path with fields such as `{epoch}` names no one file, and is left."""

    def __init__(self, directory: str, callbacks: Iterable[Any]) -> None:
        savers = (each for each in callbacks if callback_states.is_a(each, "ModelCheckpoint"))
        paths = [os.fspath(each.filepath) for each in savers]
        self._paths = [each for each in paths if "{" not in each and files.is_local(directory)]
        self._root = os.path.join(directory, Name.FITS, "files")

    def keep(self, step: int) -> None:
        """Copies them as the call that ends at `step` has left them."""
        for number, path in enumerate(self._paths):
            if os.path.isfile(path):
                _copy(path, self._copy_of(step, number))

    def put_back(self, step: int, *, has_unfinished_call: bool) -> None:
        """Makes them what they were when the call ended at `step`."""
        for number, path in enumerate(self._paths):
            kept, is_there = self._copy_of(step, number), os.path.isfile(path)
            if not os.path.isfile(kept) or (is_there and filecmp.cmp(kept, path, shallow=False)):
                continue
            if has_unfinished_call and is_there and not os.path.exists(self._displaced(path)):
                _copy(path, self._displaced(path))  # It may be that call's best so far.
            _copy(kept, path)

    def take_up(self) -> None:
        """Gives an unfinished call the files that `put_back` has displaced."""
        for path in self._paths:
            if os.path.isfile(self._displaced(path)):
                _copy(self._displaced(path), path)
        files.remove(os.path.join(self._root, "displaced"))

    def _copy_of(self, step: int, number: int) -> str:
        return os.path.join(self._root, f"{step}-{number}")

    def _displaced(self, path: str) -> str:
        return os.path.join(self._root, "displaced", digests.of_parts(os.path.normpath(path)))


def _copy(source: str, target: str) -> None:
    files.make_directory(os.path.dirname(os.path.abspath(target)))
    with files.drafting(os.path.abspath(target)) as draft, files.writing(target):
        shutil.copyfile(source, draft)
