"""Python's and NumPy's global random generators."""

import contextlib
import random
from collections.abc import Iterator


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Afterwards they go on as if nothing had been seeded or drawn in here."""
    import numpy as np  # Only now, so that --mode=status never waits for it.

    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


@contextlib.contextmanager
def seeded(seed: int, epoch: int, index: int) -> Iterator[None]:
    """For the user's code that makes one batch. `index` is at least -2."""
    import numpy as np

    with preserved():
        np.random.seed([seed % 2**32, epoch, index + 2])
        random.seed(f"{seed} {epoch} {index}")
        yield
