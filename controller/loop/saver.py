"""Saves a trainer's checkpoints, with at most one write in flight."""

import concurrent.futures
import dataclasses
from collections.abc import Callable

from controller.checkpoints.manifest import Checkpoint
from controller.records.checkpoint_state import CheckpointState
from controller.records.directory import RunDirectory
from controller.runners.base import Tensors, Trainer

OnCommit = Callable[[Checkpoint], None]


@dataclasses.dataclass(frozen=True)
class _PendingWrite:
    future: concurrent.futures.Future[Checkpoint]
    on_commit: OnCommit


class Saver:
    """Takes a snapshot on the loop's thread, and writes it on the `writer`'s.

    Args:
      background: Whether training goes on during a write.

    Attributes:
      saved_step: The step of the last save, which may still be in flight.
    """

    def __init__(
        self,
        *,
        trainer: Trainer,
        directory: RunDirectory,
        writer: concurrent.futures.Executor,
        saved_step: int | None,
        background: bool,
    ) -> None:
        self.saved_step = saved_step
        self._trainer = trainer
        self._directory = directory
        self._writer = writer
        self._background = background
        self._write: _PendingWrite | None = None
        self._aside: list[Checkpoint] = []

    @property
    def is_busy(self) -> bool:
        """Whether a save has begun that has not been waited for."""
        return self._write is not None

    @property
    def is_writing(self) -> bool:
        """Whether a checkpoint is being written. Any thread may ask."""
        write = self._write
        return write is not None and not write.future.done()

    def save(self, step: int, state: CheckpointState, extra: Tensors, on_commit: OnCommit) -> None:
        """Takes a snapshot of the trainer, and begins to write it. Call `wait` first.

        Args:
          state: What goes into the manifest, beside the trainer's own state.
          extra: The hooks' tensors, to save with the trainer's.
          on_commit: Called by `poll` or `wait`, once the checkpoint is committed.
        """
        directory = self._directory
        with directory.timesheet.charging("saving"):
            snapshot = self._trainer.snapshot(extra)
            state = dataclasses.replace(state, trainer=snapshot.state)
            pruning = directory.pruning(step)
            future = self._writer.submit(
                directory.commit,
                step,
                snapshot.write,
                state,
                pruning,
                snapshot.private,
                self._aside,
            )
            future.add_done_callback(self._halt_on_failure)
            self.saved_step = step
            self._write = _PendingWrite(future, on_commit)
        if not (self._background and snapshot.is_copy):
            self.wait()

    def save_aside(self, write: Callable[[], Checkpoint]) -> None:
        """Begins to write a checkpoint that is not among the run's. Call `wait` first.

        The run's later checkpoints may share its frozen weights.
        """
        future = self._writer.submit(write)
        future.add_done_callback(self._halt_on_failure)
        self._write = _PendingWrite(future, on_commit=self._aside.append)
        if not self._background:
            self.wait()

    def poll(self) -> None:
        """Concludes a write that has ended, without waiting for one that has not."""
        if self._write and self._write.future.done():
            self.wait()

    def wait(self) -> None:
        """Returns once nothing is in flight. Raises what made the write fail."""
        write = self._write
        if write is None:
            return
        self._write = None
        with self._directory.timesheet.charging("saving"):
            checkpoint = write.future.result()
        write.on_commit(checkpoint)

    def _halt_on_failure(self, future: concurrent.futures.Future[Checkpoint]) -> None:
        if future.exception():
            self._trainer.halt()
