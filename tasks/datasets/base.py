"""What a task asks of a data set."""

import abc

import numpy as np

import controller


class Images(abc.ABC):
    """Sources of (image, class id). An image is [height, width, channels], in [0, 1]."""

    eval_splits: tuple[str, ...] = ("validation",)

    @abc.abstractmethod
    def num_classes(self) -> int: ...

    @abc.abstractmethod
    def split(self, name: str) -> controller.data.Source: ...


def split_by_example(labels: np.ndarray, name: str, share: float, seed: int) -> np.ndarray:
    """The indices of "train" or "validation", which gets `share` of each class."""
    order = np.random.RandomState(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    rank_in_class = np.arange(len(labels)) - np.repeat(starts, sizes)
    held_out = np.minimum(np.ceil(sizes * share), sizes - 1)
    is_held_out = rank_in_class < np.repeat(held_out, sizes)
    return np.sort(order[is_held_out if name == "validation" else ~is_held_out])
