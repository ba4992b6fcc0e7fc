"""The 1,797 handwritten 8x8 digits that scikit-learn bundles (Alpaydin and Kaynak, UCI)."""

import gin
import numpy as np
import sklearn.datasets

import controller
from tasks.datasets.base import Images, split_by_example


@gin.configurable
class Digits(Images):
    def num_classes(self) -> int:
        return 10

    def split(self, name: str) -> controller.data.Source:
        images, labels = load_digits()
        chosen = split_by_example(labels, name, share=0.2, seed=0)
        return controller.data.from_arrays(images[chosen], labels[chosen])


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    digits = sklearn.datasets.load_digits()
    return (digits.images[..., None] / 16).astype(np.float32), digits.target
