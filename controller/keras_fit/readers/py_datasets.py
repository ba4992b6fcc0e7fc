"""Gives a PyDataset's batches in the order, and with the calls, that Keras would."""

import dataclasses

import keras
import numpy as np

from controller.engine.inputs.seeded_batches import length_of
from controller.errors import ConfigError
from controller.keras_fit.epochs import CallEpochs
from controller.keras_fit.readers.torch_loaders import LoaderBatches
from controller.types import Batch, PyDataset


@dataclasses.dataclass(frozen=True)
class Workers:
    """How batches are read ahead. Keras 3 has these on a PyDataset, and tf_keras on `fit`."""

    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10


@dataclasses.dataclass
class EpochCalls:
    """Counts the calls of `on_epoch_begin` and `on_epoch_end` that a PyDataset has had.

    It outlasts a try that raised. The next try goes through the epochs so far, and must not have
    the same object shuffle itself for them again.
    """

    dataset: PyDataset = None
    first_step: int = 0
    count: int = 0

    def make_once(self, dataset: PyDataset, method: str, *, first_step: int, number: int) -> None:
        """Makes call `number` of the epochs from `first_step` on, unless the dataset has had it."""
        is_same_series = dataset is self.dataset and first_step == self.first_step
        if is_same_series and number <= self.count:
            return
        if hasattr(dataset, method):
            getattr(dataset, method)()
        self.dataset = dataset
        self.first_step = first_step
        self.count = number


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
      calls: Those that earlier tries in this process have made.
    """

    def __init__(
        self,
        dataset: PyDataset,
        workers: Workers,
        *,
        epochs: CallEpochs | None,
        shuffles: bool,
        calls: EpochCalls,
    ) -> None:
        super().__init__(dataset, workers)
        self._epochs = epochs
        self._shuffles = shuffles
        self._is_keras3 = isinstance(dataset, keras.utils.PyDataset)
        self._calls = calls
        self._calls_reached = 0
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
        # This comes first, so that the order does not depend on whether the dataset draws now.
        draws = np.random.default_rng(np.random.randint(2**31))
        if self._is_keras3 and self._epochs and not self._epochs_ended:
            self._call("on_epoch_end")  # Keras 3's fit resets its data before the first epoch.
        self._call("on_epoch_begin")
        length = length_of(self._dataset)
        self._require_planned(length)
        if self._offset:
            return
        if isinstance(self._dataset, LoaderBatches):  # It shuffles itself, if it was asked to.
            self._dataset.begin_pass(int(draws.integers(2**31)))
        elif self._shuffles and length:
            self._order = draws.permutation(length)

    def on_epoch_end(self) -> None:
        self._offset += self.num_batches or 0
        self._epochs_ended += 1
        length = length_of(self._dataset)
        begins_anew_each_epoch = not self._is_keras3
        if begins_anew_each_epoch or (length and self._offset >= length):
            self._offset = 0
        self._call("on_epoch_end")

    def _call(self, method: str) -> None:
        self._calls_reached += 1
        first_step = self._epochs.first_step if self._epochs else 0
        self._calls.make_once(
            self._dataset, method, first_step=first_step, number=self._calls_reached
        )

    def _require_planned(self, length: int | None) -> None:
        """Refuses a length other than that by which the call's epochs were laid out."""
        epochs = self._epochs
        if epochs is None or length is None:
            return
        fits = length >= epochs.steps if epochs.batches is None else length == epochs.batches
        if not fits:
            raise ConfigError(
                f"The PyDataset's length has changed to {length:,} batches, and fit lays out its "
                "epochs by the length that it had at first. Have it keep one length, or make a "
                "call of fit for each."
            )
