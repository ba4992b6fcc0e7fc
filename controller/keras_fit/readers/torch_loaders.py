"""Reads PyTorch's `DataLoader` as a PyDataset, so that a restart gets the same batches.

PyTorch is never imported here. A script that has a loader has done that.
"""

import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from controller.errors import ConfigError
from controller.support import generators
from controller.types import Batch, Nest


def is_loader(value: object) -> bool:
    """Returns whether it is one of PyTorch's DataLoaders."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.utils.data.DataLoader)


class LoaderBatches(keras.utils.PyDataset):
    """Comes to a batch of a pass by reading all those before it.

    The pass's seed decides the loader's shuffle, and whatever its dataset draws.
    """

    def __init__(self, name: str, loader: Any) -> None:
        super().__init__()
        try:
            self._length = len(loader)
        except TypeError as error:
            raise ConfigError(
                f"{name} is a DataLoader that does not tell its length. Give its dataset a "
                "__len__, or pass a generator of its batches as NumPy arrays."
            ) from error
        self._loader = loader
        self._seed = 0
        self._batches: Iterator[Nest] | None = None
        self._next_index = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Batch:
        if index < self._next_index:
            self.begin_pass(self._seed)
        while self._next_index < index:
            self._read_next()
        return tf.nest.map_structure(_as_array, self._read_next())

    def begin_pass(self, seed: int) -> None:
        """Has the next batch be the first of a pass with this seed."""
        self._seed = seed
        self._batches = None
        self._next_index = 0

    def to_fingerprint(self) -> object:
        """Returns what shows the loader's examples and how it batches them."""
        loader = self._loader
        tensors = getattr(loader.dataset, "tensors", None)
        examples = loader.dataset if tensors is None else [*map(_as_array, tensors)]
        order = type(loader.sampler).__name__
        settings = [loader.batch_size, loader.drop_last, order, loader.collate_fn]
        # A library's dataset shows nothing of itself, so one batch has to stand for its examples.
        self.begin_pass(0)
        return types.SimpleNamespace(examples=examples, settings=settings, first_batch=self[0])

    def _read_next(self) -> Nest:
        torch = sys.modules["torch"]
        index = self._next_index
        with generators.seeded(self._seed, 0, index), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(random.getrandbits(32))
            if self._batches is None:
                self._batches = iter(self._loader)
            batch = next(self._batches)
        self._next_index += 1
        return batch


def _as_array(value: Any) -> Nest:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value
