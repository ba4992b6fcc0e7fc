"""The 1,797 handwritten 8x8 digits that scikit-learn bundles (Alpaydin and Kaynak, UCI)."""

import numpy as np
import sklearn.datasets

import controller
from tasks.datasets.base import Images


class Digits(Images):
    """A small data set that needs no download."""

    shape = (8, 8, 1)

    def read(self, split: str, *, with_training_ids: bool) -> controller.data.Source:
        return controller.data.from_arrays(*load_digits())


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """Returns the images, in [0, 1], and their classes."""
    digits = sklearn.datasets.load_digits()
    return (digits.images[..., None] / 16).astype(np.float32), digits.target
