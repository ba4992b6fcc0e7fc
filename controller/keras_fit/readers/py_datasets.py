"""Gives a PyDataset's batches in the order, and with the calls, that Keras would."""

import dataclasses

import keras
import numpy as np

from controller.engine.inputs.seeded_batches import length_of
from controller.keras_fit.epochs import CallEpochs
from controller.types import Batch, PyDataset


@dataclasses.dataclass(frozen=True)
class Workers:
    """How batches are read ahead. Keras 3 has these on a PyDataset, and tf_keras on `fit`."""

    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10


class WithWorkers(keras.utils.PyDataset):
    """Hands on another PyDataset's batches.

    Args:
      workers: The settings for a `Sequence` of tf_keras, which has none of its own.
    """

    def __init__(self, dataset: PyDataset, workers: Workers) -> None:
        source = dataset if isinstance(dataset, keras.utils.PyDataset) else workers
        super().__init__(
            workers=source.workers,
            use_multiprocessing=source.use_multiprocessing,
            max_queue_size=source.max_queue_size,
        )
        self._dataset = dataset

    @property
    def num_batches(self) -> int | None:
        return length_of(self._dataset)

    def __getitem__(self, index: int) -> Batch:
        return self._dataset[index]

    def on_epoch_begin(self) -> None:
        if hasattr(self._dataset, "on_epoch_begin"):
            self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()


class InEpochs(WithWorkers):
    """A PyDataset whose epochs are those of a call, which may be parts of a pass over another.

    A shuffled order repeats after a restart, since the reader seeds NumPy by the epoch.

    Args:
      epochs: None if each epoch is one pass.
    """

    def __init__(
        self, dataset: PyDataset, workers: Workers, *, epochs: CallEpochs | None, shuffles: bool
    ) -> None:
        super().__init__(dataset, workers)
        self._epochs = epochs
        self._shuffles = shuffles
        self._is_keras3 = isinstance(dataset, keras.utils.PyDataset)
        self._epochs_ended = 0
        self._offset = 0  # How many batches of the pass earlier epochs have had.
        self._order: np.ndarray | None = None

    @property
    def num_batches(self) -> int | None:
        epochs = self._epochs
        if epochs is None or epochs.is_one_pass_each:
            return length_of(self._dataset)
        return epochs.length_of(epochs.first + self._epochs_ended)

    def __getitem__(self, index: int) -> Batch:
        index += self._offset
        return self._dataset[index if self._order is None else int(self._order[index])]

    def on_epoch_begin(self) -> None:
        if self._is_keras3 and self._epochs and not self._epochs_ended:
            self._dataset.on_epoch_end()  # Keras 3's fit resets its data before the first epoch.
        super().on_epoch_begin()
        length = length_of(self._dataset)
        if self._shuffles and length and not self._offset:
            self._order = np.random.permutation(length)

    def on_epoch_end(self) -> None:
        self._offset += self.num_batches or 0
        self._epochs_ended += 1
        length = length_of(self._dataset)
        begins_anew_each_epoch = not self._is_keras3
        if begins_anew_each_epoch or (length and self._offset >= length):
            self._offset = 0
        super().on_epoch_end()
