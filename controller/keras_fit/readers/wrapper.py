"""A training reader that hands on another's batches, for a subclass to change them."""

from collections.abc import Iterator

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.reader import TrainingReader
from controller.types import Batch


class ReaderWrapper(TrainingReader):
    """Reads one batch at a time. The inner reader keeps the position."""

    def __init__(self, inner: TrainingReader) -> None:
        super().__init__(inner.batch_size)
        self._inner = inner
        self.wait = inner.wait
        self.spec = inner.spec
        self.sample = inner.sample
        self.can_seek = inner.can_seek
        self.may_read_ahead = inner.may_read_ahead
        self.calls_python = inner.calls_python
        self._follow_inner()

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        return self._inner.remember(self._inner.read(iterator, position))

    def pauses_after(self, step: tf.Tensor | int) -> tf.Tensor | bool:
        return self._inner.pauses_after(step)

    def seek(self, step: int) -> None:
        self._inner.seek(step)

    def save_position(self, step: int) -> dict[str, tf.Tensor]:
        return self._inner.save_position(step)

    def restore_position(self, saved: TensorReader, step: int, batch_size: int) -> None:
        self._inner.restore_position(saved, step, batch_size)

    def catch_up(self) -> None:
        self.iterator = None  # The inner reader may have to drop its iterator for a new one.
        try:
            self._inner.catch_up()
        finally:
            self._follow_inner()

    def count_batches_reread(self) -> int:
        return self._inner.count_batches_reread()

    def suspects(self, step: int) -> Iterator[Suspect]:
        return self._inner.suspects(step)

    def close(self) -> None:
        self.iterator = None
        self._inner.close()

    def _follow_inner(self) -> None:
        self.iterator = self._inner.iterator
        self.inexact = self._inner.inexact
