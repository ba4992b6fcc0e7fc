"""Keeps the files that a user's callback writes line by line in step with the checkpoints.

A restart calls `on_train_begin` again, which may empty such a file, and repeats the epochs after
the checkpoint, which would add their lines twice. A checkpoint knows the size of each file that was
written before it. For all that comes after it, there are copies to go back to.
Only what the callbacks wrote is undone, since another run or a person may change a file too.
"""

import builtins
import contextlib
import io
import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from controller.checkpoints import positions
from controller.fingerprints import digests
from controller.hooks.keras_callbacks.model_saves import portable
from controller.support import files
from controller.support.layout import Name

_MAX_BYTES = 64 << 20  # Each save reads the file.
_SAVES_COVERED = 4  # The newest checkpoints may be unfinished or damaged.
_BYTES_COMPARED = 4096  # At each end of a file, since a callback may write in each step.
_CLOCK_TICK_SECS = 0.02  # The times of files lag behind the clock.


class _Marks:
    """Remembers how the callbacks left each log, which shows when something else has changed it.

    It outlasts the copies, since a finished run may be extended, and so it holds no text.
    """

    def __init__(self, directory: str) -> None:
        self._path = os.path.join(directory, Name.CALLBACK_LOGS)
        self._outlines: dict[str, list[int]] = {}  # A log has none while it is being written.
        self.sizes_to_keep: dict[str, int] = {}  # Up to here, a log has what others wrote.
        with contextlib.suppress(OSError, ValueError):
            self._outlines, self.sizes_to_keep = json.loads(files.read(self._path))

    def changed_by_others(self, paths: Iterable[str] | None = None) -> list[str]:
        """Returns those logs, by default of all, that are no longer as the callbacks left them."""
        marked = self._outlines.keys() & (self._outlines if paths is None else paths)
        changed = [path for path in marked if _outline(path) != self._outlines[path]]
        self.sizes_to_keep |= {path: _outline(path)[0] for path in changed}
        return changed

    def clear(self, path: str) -> None:
        """Notes that a callback is about to write a log."""
        if self._outlines.pop(path, None):
            self._save()

    def set(self, paths: Collection[str]) -> None:
        """Notes that these logs are now as the callbacks have left them."""
        for path in paths:
            self._outlines[path] = _outline(path)
            if self._outlines[path][0] < self.sizes_to_keep.get(path, 0):  # It was begun anew.
                del self.sizes_to_keep[path]
        if paths:
            self._save()

    def _save(self) -> None:
        """Writes in place, since replacing a file in each step is slow."""
        content = json.dumps([self._outlines, self.sizes_to_keep]).encode()
        if not files.is_local(self._path):
            files.write(self._path, content)
            return
        with io.FileIO(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(content.ljust(os.path.getsize(self._path)))


class LogCopies:
    """Copies of the callbacks' logs, each taken before its first change since a save.

    They are among the positions, since a log may hold examples.

    Args:
      first_step: The step at which the callbacks first began, which tells calls of `fit` apart.
      saves: How many saves there have been since then.

    Attributes:
      is_closed: Whether training has ended. A finished run must hold no copy.
    """

    def __init__(self, directory: str, first_step: int, saves: int) -> None:
        self.saves = saves
        self.is_closed = False
        self._directory = directory
        self._root = os.path.join(directory, Name.POSITIONS, f"logs-{first_step}")
        self._copied: set[str] = set()
        self.marks = _Marks(directory)

    def spare_changes_of_others(self, paths: Iterable[str] | None = None) -> None:
        """Drops the copies that would undo what something else has written to these logs."""
        changed = self.marks.changed_by_others(paths)
        for path in changed:
            content = Path(path).read_bytes() if os.path.isfile(path) else b""
            for number in files.list_names(self._root):
                copy = os.path.join(self._root, number, digests.of_parts(path))
                # A script that opens its log anew leaves only a header, which the copy has too.
                if files.exists(copy) and not _read_copy(copy)[1].startswith(content):
                    files.remove(copy)
            self._copied.discard(path)
        self.marks.set(changed)

    def take(self, path: str, *, is_appended_to: bool) -> None:
        """Copies a file, or notes that there is none, unless it has done so since the last save."""
        exists = os.path.exists(path)
        if self.is_closed or path in self._copied or (exists and not _is_small_file(path)):
            return
        self._copied.add(path)
        note = json.dumps([path, exists, is_appended_to]).encode()
        content = Path(path).read_bytes() if exists else b""
        folder = os.path.join(self._root, str(self.saves))
        positions.make_private_folder(self._directory)
        files.make_directory(folder)
        files.replace(os.path.join(folder, digests.of_parts(path)), note + b"\n" + content)

    def count_save(self) -> None:
        """Begins a new set of copies, and drops an old one."""
        self.saves += 1
        if self.saves >= _SAVES_COVERED:
            files.remove(os.path.join(self._root, str(self.saves - _SAVES_COVERED)))
        self._copied.clear()

    def put_back(self, *, except_for: Collection[str] = ()) -> None:
        """Makes the files what they were at the last save, which may be an earlier launch's."""
        self.spare_changes_of_others()
        for number in sorted(map(int, files.list_names(self._root)), reverse=True):
            if number < self.saves:
                break
            folder = os.path.join(self._root, str(number))
            # A hidden file is a draft that a kill has left.
            for name in (name for name in files.list_names(folder) if name[0] != "."):
                (path, existed, is_appended_to), content = _read_copy(os.path.join(folder, name))
                if path in except_for or not os.path.isfile(path):
                    continue
                if not existed:
                    os.remove(path)
                elif not is_appended_to or Path(path).read_bytes().startswith(content):
                    Path(path).write_bytes(content)
                self.marks.set([path])
            files.remove(folder)
        self._copied.clear()


class LogFiles:
    """The files that one callback appends to, rewrites, or opens to write as training begins.

    Args:
      given: The open files that it uses, of which the script has opened some to write.
      rewrites: Whether it may read a file, and write it again with more.

    Attributes:
      cut_back: The files that a restart has made what they were at its checkpoint.
    """

    def __init__(self, copies: LogCopies, given: Iterable[IO[Any]], *, rewrites: bool) -> None:
        self.cut_back: set[str] = set()
        self._copies = copies
        self._rewrites = rewrites
        self._opened: dict[str, IO[Any] | None] = {
            portable(file.name): file for file in given if _is_open_log(file)
        }

    @contextlib.contextmanager
    def watching(self, *, is_beginning: bool, copies: bool = True) -> Iterator[None]:
        """Notes the files that this thread writes in the block, and first copies them."""
        usual_open = builtins.open
        thread = threading.get_ident()
        modes = "aw+" if is_beginning or self._rewrites else "a"
        is_copying = False
        began = time.time() - _CLOCK_TICK_SECS
        written: set[str] = set()

        def before_writing(file: Any, mode: str) -> str | None:
            """Returns the path of a file that is a log, once it has been copied."""
            nonlocal is_copying
            is_a_log = isinstance(file, str | os.PathLike) and not set(mode).isdisjoint(modes)
            if not is_a_log or is_copying or threading.get_ident() != thread:
                return None
            path = portable(os.fspath(file))
            is_copying = True
            try:
                self._before_writing(path)
                if copies and ("a" in mode or self._rewrites):
                    self._copies.take(path, is_appended_to="a" in mode)
            finally:
                is_copying = False
            written.add(path)
            return path

        def noting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
            path = before_writing(file, mode)
            opened = usual_open(file, mode, *args, **kwargs)
            if path and (is_beginning or "a" in mode):
                self._opened[path] = opened
            return opened

        def noting_move(move: Callable[..., None]) -> Callable[..., None]:
            def moved(src: Any, dst: Any, **kwargs: Any) -> None:
                # Undoing the move of anything but a fresh draft would lose that file.
                is_fresh = os.path.isfile(src) and os.path.getmtime(src) >= began
                if is_fresh and portable(os.fspath(src)) not in self._opened:
                    before_writing(dst, "w")
                move(src, dst, **kwargs)

            return moved

        self.flush()
        for path in self._still_open():
            self._before_writing(path)
            written.add(path)
        if copies:
            self.copy_open_files()
        usual: list[tuple[object, str, Callable[..., Any]]]
        usual = [(builtins, "open", usual_open), (io, "open", usual_open)]  # `Path.open` uses io's.
        usual += [(os, "replace", os.replace), (os, "rename", os.rename)]
        for module, name, function in usual:
            vars(module)[name] = noting_open if name == "open" else noting_move(function)
        try:
            yield
        finally:
            for module, name, function in usual:
                vars(module)[name] = function
            self.flush()
            self._copies.marks.set(set(filter(os.path.isfile, written)))

    def _before_writing(self, path: str) -> None:
        self._copies.spare_changes_of_others([path])
        self._copies.marks.clear(path)

    def copy_open_files(self) -> None:
        """Copies the files that stay open, since nothing tells when those are written."""
        self.flush()
        for path, file in self._still_open().items():
            self._copies.take(path, is_appended_to="a" in str(file.mode))

    def measure(self) -> dict[str, list[int]]:
        """Returns each file's size and checksum. A checkpoint holds none of its text."""
        self.flush()
        small = {path: Path(path).read_bytes() for path in filter(_is_small_file, self._opened)}
        return {path: [len(content), zlib.crc32(content)] for path, content in small.items()}

    @contextlib.contextmanager
    def put_back_after(self, measured: Mapping[str, Sequence[int]]) -> Iterator[None]:
        """Makes the files what they were when `measured`, whatever the block does to them."""
        contents = {}
        for path, (size, checksum) in measured.items():
            if os.path.isfile(path):
                content = Path(path).read_bytes()
                size_to_keep = self._copies.marks.sizes_to_keep.get(path, 0)
                if size < size_to_keep:
                    contents[path] = content
                elif zlib.crc32(content[:size]) == checksum:  # Otherwise it is another file now.
                    contents[path] = content[:size]
                    self.cut_back.add(path)
                elif self._rewrites:  # A finished call has left it, with all of its epochs.
                    contents[path] = content
        try:
            with self.watching(is_beginning=True, copies=False):
                yield
        finally:
            self.flush()
            for path, content in contents.items():
                Path(path).write_bytes(content)
                file = self._opened.setdefault(path, None)
                if file and not file.closed:
                    file.seek(0, os.SEEK_END)
            self._copies.marks.set(contents)

    def flush(self) -> None:
        """Writes out what the open files have in their buffers."""
        for file in self._still_open().values():
            file.flush()

    def _still_open(self) -> dict[str, IO[Any]]:
        return {path: file for path, file in self._opened.items() if file and not file.closed}


def _read_copy(copy: str) -> tuple[list[Any], bytes]:
    """Returns the note that `take` has put before a log's content, and that content."""
    note, _, content = files.read(copy).partition(b"\n")
    return json.loads(note), content


def _outline(path: str) -> list[int]:
    """Returns a file's size and a checksum of its two ends. A missing file is like an empty one."""
    if not os.path.isfile(path):
        return [0, 0]
    size = os.path.getsize(path)
    with io.FileIO(path) as file:
        beginning = file.read(_BYTES_COMPARED)
        file.seek(max(size - _BYTES_COMPARED, 0))
        return [size, zlib.crc32(beginning + file.read(_BYTES_COMPARED))]


def _is_small_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) < _MAX_BYTES


def _is_open_log(file: IO[Any]) -> bool:
    """Returns whether it is a file on disk that is open to be written, as the terminal is not."""
    name = getattr(file, "name", None)
    return isinstance(name, str) and os.path.isfile(name) and not file.closed and file.writable()
