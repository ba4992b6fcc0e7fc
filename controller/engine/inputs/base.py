"""What the engine needs to know of each kind of input that `build_inputs` may return."""

import abc
from fractions import Fraction

from controller.cluster.workers import Workers
from controller.data.sampling import Sampler
from controller.data.source import Source
from controller.engine.inputs.reader import PassReader, TrainingReader
from controller.fingerprints.inputs import Examples
from controller.task import InputContext


class Input(abc.ABC):
    """One split's data, of one kind. A subclass is made from the value that `build_inputs` gave.

    Attributes:
      source: The source that it is, if it is one. Epicycle batches and shards a source itself.
    """

    source: Source | None = None

    @abc.abstractmethod
    def for_training(
        self, context: InputContext, sampler: Sampler, first_step: int
    ) -> TrainingReader:
        """Returns a reader whose first batch is for the step after `first_step`."""

    @abc.abstractmethod
    def one_pass(self, split: str, batch_size: int) -> PassReader:
        """Returns a reader for evaluation and prediction."""

    @abc.abstractmethod
    def fingerprint(self, split: str) -> Examples:
        """Returns a fingerprint of the examples, by which a later launch sees that they changed."""

    @abc.abstractmethod
    def count_batches(self, batch_size: int) -> Fraction | int:
        """Returns the batches in an epoch, or tf.data's constant for infinite or unknown."""

    @property
    def calls_python(self) -> bool:
        """Whether reading it runs code that no fingerprint can see into."""
        return True

    @abc.abstractmethod
    def shard_for_worker(self, workers: Workers) -> "Input":
        """Returns this worker's share of the batches, where every worker was given them all."""
