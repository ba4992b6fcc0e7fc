"""How many steps one pass over the training data takes."""

from collections.abc import Callable
from fractions import Fraction

import tensorflow as tf

from controller.cluster.workers import Workers
from controller.engine.inputs.base import Input
from controller.policy.durations import UnknownEpoch


class Epoch:
    """Works out the length of an epoch, each time that the training inputs are built.

    Args:
      given: `Experiment.steps_per_epoch`, which wins.
      build_inputs: Called if the length is asked for before any have been built.
    """

    def __init__(
        self, given: Fraction | None, batch_size: int, build_inputs: Callable[[], object]
    ) -> None:
        self._given = given
        self._batch_size = batch_size
        self._build_inputs = build_inputs
        self._found: Fraction | str | None = None  # Text says why there is no length.

    @property
    def if_known(self) -> Fraction | None:
        """The steps in an epoch, or None. It builds no inputs to find out."""
        if self._given:
            return self._given
        return self._found if isinstance(self._found, Fraction) else None

    def steps(self) -> Fraction:
        """Returns the steps in an epoch, or raises UnknownEpoch with the reason."""
        if self._given is None and self._found is None:
            # This is the reason that `build_inputs` gets, if it asks for the length itself.
            self._found = "build_inputs needs it, and comes first"
            try:
                self._build_inputs()
            except BaseException:
                self._found = None
                raise
        steps = self.if_known
        if steps is None:
            raise UnknownEpoch(self._found)
        return steps

    def note(self, inputs: Input, workers: Workers, *, is_dealt: bool = False) -> None:
        """Works out the length. With `is_dealt`, each worker takes a share of these batches."""
        count = inputs.count_batches(self._batch_size)
        if inputs.source is not None:  # Every worker has the whole of it.
            self._found = Fraction(count)
            return
        counts = workers.exchange(count)
        if tf.data.INFINITE_CARDINALITY in counts:
            self._found = "the training data repeats for ever"
        elif min(counts) < 0:
            self._found = "the training data does not tell its cardinality"
        else:
            shares = workers.count if is_dealt else 1
            length = Fraction(sum(counts), len(counts) * shares)
            self._found = length or "the training data is empty"
