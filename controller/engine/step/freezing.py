"""Freezes what `Solver.freeze` names, for as long as a step is being traced."""

import contextlib
from collections.abc import Collection, Iterator

from controller.engine.parts import ModelParts


@contextlib.contextmanager
def frozen(parts: ModelParts, keys: Collection[str]) -> Iterator[None]:
    """Freezes the variables with these keys within the block.

    It also freezes each layer all of whose weights are among them, so that batch norm only infers.
    """
    if not keys:
        yield
        return
    thawed = parts.model_weights().keys() - keys
    before = parts.trainable()
    wholly_frozen = _with_ancestors(keys) - _with_ancestors(thawed)
    parts.set_trainable(dict.fromkeys(wholly_frozen, False))
    try:
        yield
    finally:
        parts.set_trainable(before)


def _with_ancestors(keys: Collection[str]) -> set[str]:
    """Returns the keys, and the path of everything above each of them."""
    paths = (key.split("/") for key in keys)
    return {"/".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}
