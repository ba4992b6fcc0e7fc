"""Where an export or a folder of scores goes, and putting it there whole."""

import contextlib
import errno
import itertools
import os
import re
from collections.abc import Iterator

from controller.errors import ConfigError, FileError, WriteError
from controller.jobs.export import export_note
from controller.support import files
from controller.support.layout import Name

_MODEL_FILE = "saved_model.pb"


def for_scores(directory: str, output: str | None) -> str:
    """Makes a folder that no other evaluation has."""
    if output:
        require_empty(output)
        files.make_directory(output)
        return output
    with suggesting_output(output):
        folders = (os.path.join(directory, Name.EVALUATIONS, str(n)) for n in itertools.count(1))
        return next(filter(files.make_new_directory, folders))


def require_empty(output: str) -> None:
    if files.exists(output) and (not files.is_directory(output) or files.list_names(output)):
        raise ConfigError(f"--output must be a new or empty folder, unlike {output}.")


def require_replaceable(output: str) -> None:
    """An earlier SavedModel may go, and nothing else."""
    parts = {_MODEL_FILE, "fingerprint.pb", "variables", "assets", export_note.FOLDER}
    names = set(files.list_names(output)) if files.is_directory(output) else set()
    if not (_MODEL_FILE in names and names <= parts and export_note.is_only_a_note(output)):
        require_empty(output)


@contextlib.contextmanager
def replacing_folder(target: str, drafts_in: str) -> Iterator[str]:
    """Yields a draft to fill. A model server never sees half a model, nor one export another's."""
    if not files.is_local(target):  # An object store cannot rename a folder.
        files.remove(target)
        with files.writing(target):
            yield target
        return
    is_fixed = os.path.isdir(target) and (
        os.path.ismount(target) or not os.access(drafts_in, os.W_OK)
    )
    drafts_in = target if is_fixed else drafts_in
    draft, old = (os.path.join(drafts_in, f".export{files.unique_name()}.draft") for _ in range(2))
    try:
        files.make_directory(draft)
        with files.writing(target):
            yield draft
        if is_fixed:
            _move_contents(draft, target)
            return
        files.make_directory(os.path.dirname(target))
        while not _rename_if_free(draft, target):
            with contextlib.suppress(FileNotFoundError):  # Another export has moved it away.
                files.rename(target, old)
            files.remove(old)
    finally:
        files.remove(draft)


@contextlib.contextmanager
def suggesting_output(output: str | None) -> Iterator[None]:
    try:
        yield
    except WriteError as error:
        if output is None:
            error.message += " Pass --output to write elsewhere."
        raise


def _move_contents(source: str, target: str) -> None:
    """For a folder that cannot be replaced. It is no SavedModel until the last move."""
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


def name_for(split: str) -> str:
    """For a file or a folder. A split may be a path."""
    return re.sub(r"[^\w.+-]", "_", os.path.basename(split))[:100].lstrip(".") or "split"
