"""Seeds and restores Python's and NumPy's global random generators."""

import contextlib
import pickle
import random
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

State: TypeAlias = tuple[Any, Any]  # NumPy's, and Python's.

# People type small seeds. TensorFlow and Keras draw larger ones for whatever has none.
MAX_TYPED_SEED = 20_000
# With a run's own seed, code that makes up its examples would validate on its training batches.
EVALUATION_SEED = 2**32 - 1

# A pipeline's threads use the generators too, so all who seed them take turns.
_turn = threading.RLock()
_MAX_WAIT_SECS = 5.0


def get_state() -> State:
    """Returns how far the generators have come."""
    import numpy as np  # It is imported only now, so that --mode=status never waits for it.

    return np.random.get_state(), random.getstate()


def set_state(state: State) -> None:
    """Puts the generators where `get_state` found them."""
    import numpy as np

    numpy_state, python_state = state
    np.random.set_state(numpy_state)
    random.setstate(python_state)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores the generators after the block, as if nothing had been seeded or drawn in it."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)


@contextlib.contextmanager
def in_turn(max_wait_secs: float = _MAX_WAIT_SECS) -> Iterator[None]:
    """Keeps the threads of pipelines from seeding the generators or drawing during the block.

    It waits only so long for its turn, since a pipeline may hang in the middle of its own.
    """
    has_turn = _turn.acquire(timeout=max_wait_secs)
    try:
        yield
    finally:
        if has_turn:
            _turn.release()


@contextlib.contextmanager
def seeded(
    seed: int, epoch: int, index: int, *, max_wait_secs: float = _MAX_WAIT_SECS
) -> Iterator[None]:
    """Seeds the generators while the user's code makes one batch. `index` is at least -2."""
    with in_turn(max_wait_secs), preserved():
        seed_for_good(seed, epoch, index)
        yield


def seed_for_good(seed: int, epoch: int, index: int) -> None:
    """Seeds the generators as `seeded` does, in a process that has no other use for them."""
    import numpy as np

    np.random.seed([seed % 2**32, epoch, index + 2])
    random.seed(f"{seed} {epoch} {index}")


def outline() -> object:
    """Returns a value that differs after any draw from the generators."""
    import numpy as np

    return pickle.dumps(np.random.get_state(legacy=False)), random.getstate()
