"""Seeds and restores Python's and NumPy's global random generators."""

import contextlib
import random
from collections.abc import Iterator


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores the generators after the block, as if nothing had been seeded or drawn in it."""
    import numpy as np  # It is imported only now, so that --mode=status never waits for it.

    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextlib.contextmanager
def seeded(seed: int, epoch: int, index: int) -> Iterator[None]:
    """Seeds the generators while the user's code makes one batch. `index` is at least -2."""
    import numpy as np

    with preserved():
        np.random.seed([seed % 2**32, epoch, index + 2])
        random.seed(f"{seed} {epoch} {index}")
        yield
