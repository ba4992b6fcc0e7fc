"""Keeps the files that a call's callbacks saved the model to, since its script may load them next.

A finished call trains nothing. Meanwhile a later call, or another run, may have written to the
same path. So the run has a copy of each file, and puts that back. A run in a bucket also has copies
of an unfinished call's files, since it may resume on a machine that lacks them.
"""

import collections
import dataclasses
import filecmp
import json
import logging
import mmap
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from controller.fingerprints import digests
from controller.hooks.keras_callbacks import callback_states
from controller.hooks.keras_callbacks.effects import Effects
from controller.hooks.keras_callbacks.model_saves import portable
from controller.support import files
from controller.support.layout import Name
from controller.support.storage.connections import is_bucket
from controller.types import Callback

_log = logging.getLogger("epicycle")

_BYTES_COMPARED = 256  # Of each variable.
_PATHS = "paths.json"
_FIELD = re.compile(r"\{[^}]*\}")
_TIME_STAMP = re.compile("[0-9][-_:.T0-9]{5,}")
_MODEL_FILE = re.compile(r"[^.]\.(h5|keras)$")


@dataclasses.dataclass(frozen=True)
class _Output:
    """Where a callback saves the model.

    Attributes:
      path: A ModelCheckpoint's path, whose name may have fields such as `{epoch}`. A callback of
        the user's has None, since only running it shows its paths.
      role: Names the run's copies. It stays the same if a ModelCheckpoint's file is moved.
    """

    callback: Callback
    path: str | None
    role: str

    @property
    def is_series(self) -> bool:
        """Whether each save may go to a file of its own."""
        return "{" in (self.path or "")

    def existing_files(self) -> list[str]:
        """Returns the files that fit a ModelCheckpoint's path."""
        folder, name = os.path.split(self.path or "")
        if not os.path.isdir(folder or os.curdir):
            return []
        pattern = re.compile(".+".join(map(re.escape, _FIELD.split(name))))
        names = filter(pattern.fullmatch, sorted(os.listdir(folder or os.curdir)))
        return list(filter(os.path.isfile, (os.path.join(folder, name) for name in names)))

    def is_missing(self) -> bool:
        """Returns whether a ModelCheckpoint is known to have left nothing at its path."""
        path = self.path or ""
        return not ("{" in os.path.dirname(path) or os.path.exists(path) or self.existing_files())

    def place_for(self, earlier_path: str) -> str:
        """Returns where the callback would now write what it once wrote to `earlier_path`."""
        if self.path and self.is_series:
            return os.path.join(os.path.dirname(self.path), os.path.basename(earlier_path))
        return self.path or earlier_path


class CallbackFiles:
    """The files that one call's callbacks save the model to, and the run's copies of them.

    A series of files is large, and so it is copied only where two calls write the same series.
    """

    def __init__(self, directory: str, callbacks: Iterable[Callback]) -> None:
        self._outputs = list(_outputs_of(callbacks))
        self._root = os.path.join(directory, Name.FITS, "files")

    def keep(self, step: int, saved_files: Callable[[Callback], list[str]]) -> None:
        """Copies the files as the call that ends at `step` has left them.

        Args:
          saved_files: Returns the paths to which a callback of the user's has saved the model.
        """
        for output in self._outputs:
            if output.path is None:
                paths = list(filter(os.path.isfile, saved_files(output.callback)))
            elif output.is_series and not files.exists(self._shared_marker(output)):
                paths = []
            else:
                paths = output.existing_files()
            _copy_all(paths, self._kept_folder(step, output))

    def keep_series_of(self, step: int) -> None:
        """Copies the series that this call will write over, for the call that ended at `step`."""
        for output in self._outputs:
            kept = self._kept_paths(step, output)
            if output.is_series and kept is not None and output.existing_files():
                if not kept:
                    _copy_all(output.existing_files(), self._kept_folder(step, output))
                files.write(self._shared_marker(output), b"")

    def unwritten(self, step: int) -> list[str]:
        """Names the files of which the call that ended at `step` wrote nothing like."""
        return [
            output.path or f"the files of {type(output.callback).__name__}"
            for output in self._outputs
            if self._kept_paths(step, output) is None
        ]

    def put_back(self, step: int, *, has_unfinished_call: bool) -> None:
        """Makes the files what they were when the call ended at `step`."""
        for output in self._outputs:
            paths = self._kept_paths(step, output) or []
            for number, path in enumerate(paths):
                kept = os.path.join(self._kept_folder(step, output), str(number))
                self._put_back(kept, output.place_for(path), has_unfinished_call)
            if output.path and not paths and output.is_missing():
                _log.warning("There is no %s, and this call does not write it again.", output.path)

    def restore_displaced(self) -> None:
        """Gives an unfinished call the files that `put_back` has displaced."""
        root = os.path.join(self._root, "displaced")
        for name in files.list_names(root):
            note = os.path.join(root, name, _PATHS)
            if files.exists(note):
                (path,) = json.loads(files.read(note))
                _copy(os.path.join(root, name, "0"), path)
        files.remove(root)

    def _kept_paths(self, step: int, output: _Output) -> list[str] | None:
        """Returns where the copies came from, or None if the call had no such output."""
        note = os.path.join(self._kept_folder(step, output), _PATHS)
        return json.loads(files.read(note)) if files.exists(note) else None

    def _put_back(self, kept: str, path: str, has_unfinished_call: bool) -> None:
        kept = os.path.join(files.readable_folder([kept]), os.path.basename(kept))
        if os.path.isfile(path):
            if files.is_local(kept) and filecmp.cmp(kept, path, shallow=False):
                return
            displaced = os.path.join(self._root, "displaced", digests.of_parts(portable(path)))
            if has_unfinished_call and not files.exists(os.path.join(displaced, _PATHS)):
                _copy_all([path], displaced)  # It may be that call's best so far.
        _copy(kept, path)

    def _kept_folder(self, step: int, output: _Output) -> str:
        return os.path.join(self._root, f"{step}-{output.role}")

    def _shared_marker(self, output: _Output) -> str:
        """Returns the path of a file that says that several calls write this series."""
        return os.path.join(self._root, f"shared-{output.role}")


class CarriedFiles:
    """The files that a call's callbacks have saved so far, as a run in a bucket has them.

    After a restart a ModelCheckpoint knows its best score, and may never write its file again. Of a
    series only the newest file is carried, which under `save_best_only` is the best.

    Args:
      first_step: The step at which the call began, which tells it from other calls.
    """

    def __init__(self, directory: str, callbacks: Iterable[Callback], first_step: int) -> None:
        self._outputs = list(_outputs_of(callbacks)) if is_bucket(directory) else []
        self._root = os.path.join(directory, Name.FITS, "carried")
        self._first_step = first_step
        self._copied: dict[str, tuple[int, int] | None] = {}  # By copy, its original's version.

    def update(self, saved_files: Callable[[Callback], list[str]]) -> None:
        """Copies the files that have changed, and removes all other copies.

        Args:
          saved_files: Returns the paths to which a callback of the user's has saved the model.
        """
        if not self._outputs:
            return
        originals: dict[str, str] = {}
        for output in self._outputs:
            if output.path is None:
                paths = list(filter(os.path.isfile, saved_files(output.callback)))
            else:
                paths = sorted(output.existing_files(), key=os.path.getmtime)[-1:]
            originals |= {self._name_of_copy(output, path): path for path in paths}

        for name, path in originals.items():
            version = files.version(path)
            if self._copied.get(name) != version:
                files.copy(path, os.path.join(self._root, name))
                self._copied[name] = version
        for name in set(files.list_names(self._root)).difference(originals):
            files.remove(os.path.join(self._root, name))
            self._copied.pop(name, None)

    def put_back(self) -> None:
        """Makes the files what they were at the call's last checkpoint."""
        for output in self._outputs:
            prefix = self._name_prefix(output)
            for name in files.list_names(self._root):
                if name.startswith(prefix):
                    path = output.place_for(urllib.parse.unquote(name.removeprefix(prefix)))
                    _copy(os.path.join(self._root, name), path)
                    self._copied[name] = files.version(path)

    def _name_of_copy(self, output: _Output, path: str) -> str:
        """Returns a name that holds as much of the path as `place_for` needs."""
        needed = os.path.basename(path) if output.path else portable(path)
        return self._name_prefix(output) + needed.replace("%", "%25").replace("/", "%2F")

    def _name_prefix(self, output: _Output) -> str:
        return f"{self._first_step}-{output.role}-"


def _outputs_of(callbacks: Iterable[Callback]) -> Iterator[_Output]:
    """Yields the output of each ModelCheckpoint, and of each other callback that saves a model."""
    seen: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        if callback_states.is_a(callback, "ModelCheckpoint"):
            path = os.fspath(callback.filepath)
            monitor = callback.save_best_only and callback.monitor
            kind = digests.of_parts(monitor, callback.save_weights_only, _kind_of_file(path))
        elif (effects := Effects(callback)).saves_the_model:
            path = None
            names = map(os.path.basename, filter(_MODEL_FILE.search, effects.reading.texts))
            kind = digests.of_parts(sorted(_TIME_STAMP.sub("#", name) for name in names))
        else:
            continue
        seen[kind] += 1
        yield _Output(callback, path, role=f"{kind}-{seen[kind]}")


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


def _copy_all(paths: Sequence[str], folder: str) -> None:
    """Copies files into a folder, each under its number. A list of their paths comes last."""
    files.remove(folder)
    files.make_directory(folder)
    for number, path in enumerate(paths):
        _copy(path, os.path.join(folder, str(number)))
    files.replace(os.path.join(folder, _PATHS), json.dumps(list(map(portable, paths))).encode())


def _copy(source: str, target: str) -> None:
    with files.drafting(os.path.abspath(target) if files.is_local(target) else target) as draft:
        files.copy(source, draft)
