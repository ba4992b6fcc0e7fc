"""Where an export or a folder of scores goes, and putting it there whole."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator

from controller.errors import ConfigError, FileError
from controller.support import files


def for_scores(directory: str, output: str | None) -> str:
    """Makes a folder that no other evaluation has."""
    if output:
        require_empty(output)
        files.make_directory(output)
        return output
    with suggesting_output():
        folders = (os.path.join(directory, "evaluations", str(n)) for n in itertools.count(1))
        return next(filter(files.make_new_directory, folders))


def require_empty(output: str) -> None:
    if files.exists(output) and (not files.is_directory(output) or files.list_names(output)):
        raise ConfigError(f"--output must be a new or empty folder, unlike {output}.")


def require_replaceable(output: str) -> None:
    """An earlier SavedModel may go, and nothing else."""
    parts = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
    names = set(files.list_names(output)) if files.is_directory(output) else set()
    if not ("saved_model.pb" in names and names <= parts):
        require_empty(output)


@contextlib.contextmanager
def replacing_folder(target: str, drafts_in: str) -> Iterator[str]:
    """Yields a draft to fill. A model server never sees half a model, nor one export another's."""
    if not files.is_local(target):  # An object store cannot rename a folder.
        files.remove(target)
        with files.writing(target):
            yield target
        return
    draft, old = (os.path.join(drafts_in, f".export{files.unique_name()}.draft") for _ in range(2))
    try:
        files.make_directory(draft)
        with files.writing(target):
            yield draft
        files.make_directory(os.path.dirname(target))
        while not _rename_if_free(draft, target):
            with contextlib.suppress(FileNotFoundError):  # Another export has moved it away.
                files.rename(target, old)
            files.remove(old)
    finally:
        files.remove(draft)


@contextlib.contextmanager
def suggesting_output() -> Iterator[None]:
    try:
        yield
    except FileError as error:
        if error.message.startswith("Cannot write"):
            error.message += " Pass --output to write elsewhere."
        raise


def _rename_if_free(source: str, target: str) -> bool:
    try:
        files.rename(source, target)
    except FileError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True
