"""Reads PyTorch's `DataLoader` as a PyDataset, so that a restart gets the same batches.

PyTorch is never imported here. A script that has a loader has done that.
"""

import contextlib
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from controller.errors import ConfigError
from controller.fingerprints import inputs as fingerprints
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
        dataset, indices = _without_subsets(loader.dataset)
        tensors = getattr(dataset, "tensors", None)
        examples = dataset if tensors is None else [*map(_as_array, tensors)]
        order = type(loader.sampler).__name__
        settings = [loader.batch_size, loader.drop_last, order, loader.collate_fn]
        # A library's dataset shows nothing of itself, so one batch has to stand for its examples.
        self.begin_pass(0)
        shown = types.SimpleNamespace(examples=examples, settings=settings, first_batch=self[0])
        if indices is None:
            return shown
        # The indices stand for the examples, so a restart sees any that have changed sides.
        whole = fingerprints.of_python(shown).fingerprint
        return types.SimpleNamespace(indices=indices, whole=[whole.examples, whole.preparation])

    def _read_next(self) -> Nest:
        with generators.seeded(self._seed, 0, self._next_index), _torch_seeded(self._loader):
            if self._batches is None:
                self._batches = iter(self._loader)
            batch = next(self._batches)
        self._next_index += 1
        return batch


@contextlib.contextmanager
def _torch_seeded(loader: Any) -> Iterator[None]:
    """Seeds PyTorch's generator, and any of the loader's own, from `random` for the block."""
    default = sys.modules["torch"].default_generator
    owners = [loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
    found = [default, *(getattr(owner, "generator", None) for owner in owners)]
    states = {each: each.get_state() for each in found if isinstance(each, type(default))}
    for generator in states:
        scripts_seed = 0 if generator is default else generator.initial_seed()
        generator.manual_seed(random.getrandbits(32) ^ scripts_seed)
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def _without_subsets(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Returns the dataset behind a part such as `random_split` gives, and that part's indices."""
    indices = None
    while isinstance(dataset, sys.modules["torch"].utils.data.Subset):
        chosen = np.asarray(dataset.indices)
        indices = chosen if indices is None else chosen[indices]
        dataset = dataset.dataset
    return dataset, indices


def _as_array(value: Any) -> Nest:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value
