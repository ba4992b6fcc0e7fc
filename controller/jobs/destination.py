"""Chooses where a job's output goes, and puts it there whole."""

import contextlib
import errno
import itertools
import os
import re
import tempfile
from collections.abc import Iterator

from controller.errors import ConfigError, FileError, WriteError
from controller.support import files
from controller.support.layout import Name

_MODEL_FILE = "saved_model.pb"


def for_scores(directory: str, output: str | None) -> str:
    """Makes a folder for scores that no other evaluation has, and returns its path."""
    if output:
        require_empty(output)
        files.make_directory(output)
        return output
    with suggesting_output(output):
        parent = os.path.join(directory, Name.EVALUATIONS)
        folders = (os.path.join(parent, str(number)) for number in itertools.count(1))
        return next(folder for folder in folders if files.make_new_directory(folder))


def require_empty(output: str) -> None:
    if files.exists(output) and (not files.is_directory(output) or files.list_names(output)):
        raise ConfigError(f"--output must be a new or empty folder, unlike {output}.")


@contextlib.contextmanager
def replacing_folder(target: str, drafts_in: str) -> Iterator[str]:
    """Yields a draft folder to fill, which then takes the place of `target`.

    So a model server never sees half a model, and two exports never mix their files.

    Args:
      drafts_in: The folder to make the draft in, on the same disk as `target`.
    """
    if not files.is_local(target):  # An object store cannot rename a folder.
        with tempfile.TemporaryDirectory() as draft:
            yield draft
            files.remove(target)
            _upload(draft, target)
        return
    is_immovable = os.path.isdir(target) and (
        os.path.ismount(target) or not os.access(drafts_in, os.W_OK)
    )
    if is_immovable:
        drafts_in = target
    draft = _draft_path(drafts_in)
    try:
        files.make_directory(draft)
        with files.writing(target):
            yield draft
        if is_immovable:
            _move_contents(draft, target)
        else:
            _rename_over(draft, target, aside=_draft_path(drafts_in))
    finally:
        files.remove(draft)


@contextlib.contextmanager
def suggesting_output(output: str | None) -> Iterator[None]:
    """Adds advice on `--output` to a failure to write into the run directory."""
    try:
        yield
    except WriteError as error:
        if output is None:
            error.message += " Pass --output to write elsewhere."
        raise


def name_for(split: str) -> str:
    """Returns a name for a split's file or folder. The split itself may be a path."""
    name = re.sub(r"[^\w.+-]", "_", os.path.basename(split))
    return name[:100].lstrip(".") or "split"


def _upload(folder: str, target: str) -> None:
    """Copies a local folder to an object store. It is no SavedModel until the last file."""
    files.make_directory(target)
    for name in sorted(files.list_names(folder), key=lambda name: name == _MODEL_FILE):
        path = os.path.join(folder, name)
        if files.is_directory(path):
            _upload(path, os.path.join(target, name))
        else:
            files.copy(path, os.path.join(target, name))


def _draft_path(folder: str) -> str:
    return os.path.join(folder, f".export{files.unique_name()}.draft")


def _rename_over(source: str, target: str, aside: str) -> None:
    """Renames a folder to `target`. Any folder that is there is moved `aside`, and deleted."""
    files.make_directory(os.path.dirname(target))
    while not _rename_if_free(source, target):
        with contextlib.suppress(FileNotFoundError):  # Another export has moved it away.
            files.rename(target, aside)
        files.remove(aside)


def _move_contents(source: str, target: str) -> None:
    """Fills a folder that cannot be replaced. It is no SavedModel until the last move."""
    files.remove(os.path.join(target, _MODEL_FILE))
    for name in sorted(files.list_names(source), key=lambda name: name == _MODEL_FILE):
        files.remove(os.path.join(target, name))
        files.rename(os.path.join(source, name), os.path.join(target, name))


def _rename_if_free(source: str, target: str) -> bool:
    try:
        files.rename(source, target)
    except FileError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True
