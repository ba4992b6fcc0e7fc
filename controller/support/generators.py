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
