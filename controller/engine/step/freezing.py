"""Freezes what `Solver.freeze` names, for as long as a step is being traced."""

import contextlib
from collections.abc import Collection, Iterator

from controller.engine.parts import ModelParts


@contextlib.contextmanager
def frozen(parts: ModelParts, keys: Collection[str]) -> Iterator[None]:
    """Also each layer all of whose weights are among `keys`, so that batch norm only infers."""
    if not keys:
        yield
        return
    thawed = parts.model_weights().keys() - keys
    before, wholly = parts.trainable(), _with_folders(keys) - _with_folders(thawed)
    parts.set_trainable(dict.fromkeys(wholly, False))
    try:
        yield
    finally:
        parts.set_trainable(before)


def _with_folders(keys: Collection[str]) -> set[str]:
    paths = (key.split("/") for key in keys)
    return {"/".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}
