"""Notes the files to which a user's callback saves the model."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

from controller.types import Model

_METHODS = ("save", "save_weights")
_MAX_PATHS = 8  # The run keeps a copy of each, so a file for every epoch would fill the disk.


@contextlib.contextmanager
def noting(model: Model, paths: list[str]) -> Iterator[None]:
    """Adds to `paths` each one that the model is saved to in the block, and drops the oldest."""

    def noted(method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def save(filepath: object, *args: object, **kwargs: object) -> object:
            if isinstance(filepath, str | os.PathLike):
                path = portable(os.fspath(filepath))
                paths[:] = [*(other for other in paths if other != path), path][-_MAX_PATHS:]
            return method(filepath, *args, **kwargs)

        return save

    attributes = vars(model)
    names = [name for name in _METHODS if name not in attributes]
    attributes.update({name: noted(getattr(model, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del attributes[name]


def portable(path: str) -> str:
    """Returns a path within the working directory as relative, so that a copy has its own."""
    relative = os.path.relpath(path)
    return path if relative.startswith(os.pardir) else relative
