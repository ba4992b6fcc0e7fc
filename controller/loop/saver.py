"""Saves a trainer's checkpoints, with at most one write in flight."""

import concurrent.futures
import dataclasses
from collections.abc import Callable

from controller.checkpoints.manifest import Checkpoint
from controller.records.checkpoint_state import CheckpointState
from controller.records.directory import RunDirectory
from controller.runners.base import Tensors, Trainer

OnCommit = Callable[[Checkpoint], None]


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
        self._write: tuple[concurrent.futures.Future[Checkpoint], OnCommit] | None = None

    @property
    def is_busy(self) -> bool:
        return self._write is not None

    @property
    def is_writing(self) -> bool:
        """From any thread."""
        write = self._write
        return write is not None and not write[0].done()

    def save(self, step: int, state: CheckpointState, extra: Tensors, on_commit: OnCommit) -> None:
        """Call `wait` first. `state` goes into the manifest, beside the trainer's own."""
        directory = self._directory
        with directory.timesheet.charging("saving"):
            snapshot = self._trainer.snapshot(extra)
            state = dataclasses.replace(state, trainer=snapshot.state)
            pruning = directory.pruning(step)
            future = self._writer.submit(
                directory.commit, step, snapshot.write, state, pruning, snapshot.private
            )
            future.add_done_callback(self._halt_on_failure)
            self.saved_step, self._write = step, (future, on_commit)
        if not (self._background and snapshot.is_frozen):
            self.wait()

    def poll(self) -> None:
        if self._write and self._write[0].done():
            self.wait()

    def wait(self) -> None:
        """Returns once nothing is in flight. Raises what made the write fail."""
        if self._write:
            (future, on_commit), self._write = self._write, None
            with self._directory.timesheet.charging("saving"):
                checkpoint = future.result()
            on_commit(checkpoint)

    def _halt_on_failure(self, future: concurrent.futures.Future[Checkpoint]) -> None:
        if future.exception():
            self._trainer.halt()
