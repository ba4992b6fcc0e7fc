"""Watches and seeds the generators that a data set's `__getitem__` may draw from.

They are Python's, NumPy's and, if the program has imported it, PyTorch's.
"""

import contextlib
import sys
from collections.abc import Iterator

from controller.support import generators


def state() -> object:
    """Returns a value that differs once any of the generators has been drawn from."""
    torch = sys.modules.get("torch")
    of_torch = torch and torch.get_rng_state().numpy().tobytes()
    return generators.outline(), of_torch


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds the generators with a number of 64 bits, and restores them after the block."""
    high, low = divmod(key, 2**32)
    with generators.seeded(high, low, 0), contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(key)
        yield
