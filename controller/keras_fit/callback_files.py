"""Keeps the files that a call's callbacks saved the model to, since its script may load them next.

A finished call trains nothing. Meanwhile a later call, or another run, may have written to the
same path. So the run has a copy of each file, and puts that back.
"""

import collections
import dataclasses
import filecmp
import logging
import mmap
import os
import re
import shutil
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from controller.fingerprints import digests
from controller.hooks.keras_callbacks import callback_states
from controller.hooks.keras_callbacks.effects import Effects
from controller.support import files
from controller.support.layout import Name
from controller.types import Callback

_log = logging.getLogger("epicycle")

_BYTES_COMPARED = 256  # Of each variable.
_FIELD = re.compile(r"\{[^}]*\}")
_TIME_STAMP = re.compile("[0-9][-_:.T0-9]{5,}")
_MODEL_FILE = re.compile(r"[^.]\.(h5|keras)$")


@dataclasses.dataclass(frozen=True)
class _Output:
    """Where a callback saves the model.

    Attributes:
      path: The path of a file. Its name may have fields, such as `{epoch}`.
      role: Names the run's copies. It stays the same if the file is renamed or moved.
    """

    path: str
    role: str

    @property
    def is_series(self) -> bool:
        """Whether each save may go to a file of its own."""
        return "{" in self.path

    def existing_files(self) -> list[str]:
        folder, name = os.path.split(self.path)
        if not os.path.isdir(folder or os.curdir):
            return []
        pattern = re.compile(".+".join(map(re.escape, _FIELD.split(name))))
        names = filter(pattern.fullmatch, sorted(os.listdir(folder or os.curdir)))
        return list(filter(os.path.isfile, (os.path.join(folder, name) for name in names)))


class CallbackFiles:
    """The files that one call's callbacks save the model to, and the run's copies of them.

    A series of files is large, and so it is copied only where two calls write the same series.
    """

    def __init__(self, directory: str, callbacks: Iterable[Callback]) -> None:
        self._outputs = list(_outputs_of(callbacks)) if files.is_local(directory) else []
        self._root = os.path.join(directory, Name.FITS, "files")

    def keep(self, step: int) -> None:
        """Copies the files as the call that ends at `step` has left them."""
        for output in self._outputs:
            files.make_directory(self._root)
            files.write(self._call_marker(step, output), b"")
            if not output.is_series or os.path.exists(self._shared_marker(output)):
                self._keep(step, output)

    def keep_series_of(self, step: int) -> None:
        """Copies the series that this call will write over, for the call that ended at `step`."""
        for output in self._outputs:
            is_shared = output.is_series and os.path.exists(self._call_marker(step, output))
            if is_shared and output.existing_files():
                if not os.path.exists(self._kept_folder(step, output)):
                    self._keep(step, output)
                files.write(self._shared_marker(output), b"")

    def unwritten(self, step: int) -> list[str]:
        """Returns the paths of which the call that ended at `step` had nothing like."""
        new = [each for each in self._outputs if not os.path.exists(self._call_marker(step, each))]
        return [output.path for output in new]

    def put_back(self, step: int, *, has_unfinished_call: bool) -> None:
        """Makes the files what they were when the call ended at `step`."""
        for output in self._outputs:
            folder = self._kept_folder(step, output)
            names = files.list_names(folder)
            if (
                not names
                and not output.existing_files()
                and "{" not in os.path.dirname(output.path)
            ):
                _log.warning("There is no %s, and this call does not write it again.", output.path)
            for name in names:
                in_series = os.path.join(os.path.dirname(output.path), name)
                path = in_series if output.is_series else output.path
                self._put_back(os.path.join(folder, name), path, has_unfinished_call)

    def restore_displaced(self) -> None:
        """Gives an unfinished call the files that `put_back` has displaced."""
        for output in self._outputs:
            for path in output.existing_files():
                displaced = self._displaced_path(path)
                if os.path.isfile(displaced):
                    _copy(displaced, path)
        files.remove(os.path.join(self._root, "displaced"))

    def _keep(self, step: int, output: _Output) -> None:
        files.remove(self._kept_folder(step, output))  # A launch that was killed may have begun it.
        for path in output.existing_files():
            _copy(path, os.path.join(self._kept_folder(step, output), os.path.basename(path)))

    def _put_back(self, kept: str, path: str, has_unfinished_call: bool) -> None:
        if os.path.isfile(path):
            if filecmp.cmp(kept, path, shallow=False):
                return
            displaced = self._displaced_path(path)
            if has_unfinished_call and not os.path.exists(displaced):
                _copy(path, displaced)  # It may be that call's best so far.
        _copy(kept, path)

    def _kept_folder(self, step: int, output: _Output) -> str:
        return os.path.join(self._root, f"{step}-{output.role}")

    def _call_marker(self, step: int, output: _Output) -> str:
        """Returns the path of a file that says that the call had such an output."""
        return self._kept_folder(step, output) + ".saved"

    def _shared_marker(self, output: _Output) -> str:
        """Returns the path of a file that says that several calls write this series."""
        return os.path.join(self._root, f"shared-{output.role}")

    def _displaced_path(self, path: str) -> str:
        return os.path.join(self._root, "displaced", digests.of_parts(os.path.normpath(path)))


def _outputs_of(callbacks: Iterable[Callback]) -> Iterator[_Output]:
    """Yields the paths of the ModelCheckpoints, and those in the code of the user's own."""
    seen: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        if callback_states.is_a(callback, "ModelCheckpoint"):
            paths = [os.fspath(callback.filepath)]
            choice = (callback.save_best_only and callback.monitor, callback.save_weights_only)
        else:
            effects = Effects(callback)
            texts = effects.reading.texts if effects.saves_the_model else ()
            paths = sorted(filter(_MODEL_FILE.search, texts))
            choice = ("its own choice", False)
        for path in paths:
            kind = digests.of_parts(choice, _kind_of_file(path))
            seen[kind] += 1
            yield _Output(path, role=f"{kind}-{seen[kind]}")


def _kind_of_file(path: str) -> str:
    """Returns a file's ending, which decides its format. For a series it is the whole name."""
    if "{" in path:
        return _TIME_STAMP.sub("#", os.path.basename(path))
    return ".weights.h5" if path.endswith(".weights.h5") else os.path.splitext(path)[1]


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
