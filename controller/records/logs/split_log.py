"""Writes a split's folder: metrics.jsonl and TensorBoard events, kept in agreement."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from controller.errors import RunError
from controller.records.logs import curves, events
from controller.records.logs.metrics import Row, metrics_path
from controller.support import files

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event


class EventWriter(Protocol):
    """A summary writer that is opened later. The user's `tf.summary` calls write to it too."""

    def open(self, folder: str, /) -> None: ...

    def write_event(self, serialized: bytes, /) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class SplitLog:
    """Appends rows to one split's metrics.jsonl and to its events.

    Opening it drops the rows that `keep` rejects, and gives each kind of file what only the other
    has. Events stay as far as the last row kept, or `events_up_to` if that is later.

    Attributes:
      earlier_losses: The losses in the rows that were kept from earlier launches.
    """

    def __init__(
        self, folder: str, writer: EventWriter, keep: Callable[[Row], bool], events_up_to: int
    ) -> None:
        self._folder = folder
        self._writer = writer
        self._path = _metrics_path_in(folder)
        files.make_directory(folder)
        of_events = events.rows_in(folder)
        rows = cut_back(folder, keep, events_up_to, of_events)
        self.last_row = rows[-1] if rows else None
        self.earlier_losses = [row.metrics["loss"] for row in rows if "loss" in row.metrics]

        rewritten = []
        if any(row.step not in of_events for row in rows):
            # TensorBoard needs them in order, so if one is missing all are written again.
            _filter_events(folder, lambda event: not events.is_of_a_row(event))
            rewritten = [event for row in rows for event in events.of_row(row)]
        self._staging = contextlib.ExitStack()
        with files.writing(folder):
            writer.open(self._staging.enter_context(files.writable_folder(folder)))
        next_step = max(self.last_step, events_up_to) + 1
        self._write_events([*rewritten, *events.restart_at(next_step)])

    @property
    def last_step(self) -> int:
        """The step of the last row, or -1 if there is none."""
        return self.last_row.step if self.last_row else -1

    def append(self, row: Row) -> None:
        try:
            self._write_events(events.of_row(row))
            files.append(self._path, row.line())
        except OSError as error:
            raise RunError(f"Could not write to {self._folder}: {error}") from error
        self.last_row = row

    def sync(self) -> None:
        """Flushes the events, and waits until the rows are on the disk."""
        self._write_events([])
        if self.last_step >= 0:
            files.sync(self._path)

    def close(self) -> None:
        with self._staging, files.writing(self._folder):
            self._writer.close()

    def _write_events(self, serialized: Iterable[bytes]) -> None:
        with files.writing(self._folder):
            for event in serialized:
                self._writer.write_event(event)
            self._writer.flush()


@contextlib.contextmanager
def opened(
    directory: str,
    writers: Mapping[str, EventWriter],
    keep: Callable[[Row], bool],
    events_up_to: int = -1,
) -> Iterator[dict[str, SplitLog]]:
    """Yields a log for each split of `writers`."""
    with contextlib.ExitStack() as cleanup:
        logs = {}
        for split, writer in writers.items():
            logs[split] = SplitLog(os.path.join(directory, split), writer, keep, events_up_to)
            cleanup.callback(logs[split].close)
        yield logs


def cut_back(
    folder: str, keep: Callable[[Row], bool], events_up_to: int, of_events: dict[int, Row]
) -> list[Row]:
    """Drops rows and their events, so that curves never double back. Returns those that remain."""
    path = _metrics_path_in(folder)
    rows = list(filter(keep, curves.completed(path, of_events)))
    if rows or files.exists(path):
        _rewrite(path, lambda _: b"".join(row.line() for row in rows))
    last_step = max([events_up_to, *(row.step for row in rows)])

    def stays(event: "Event") -> bool:
        has_data = event.HasField("summary") or event.session_log.msg
        return event.step <= last_step or not has_data

    _filter_events(folder, stays)
    return rows


def _metrics_path_in(folder: str) -> str:
    directory, split = os.path.split(folder)
    return metrics_path(directory, split)


def _filter_events(folder: str, keep: Callable[["Event"], bool]) -> None:
    def filtered(content: bytes) -> bytes:
        return b"".join(record for event, record in events.records(content) if keep(event))

    for path in events.paths_in(folder):
        _rewrite(path, filtered)


def _rewrite(path: str, edit: Callable[[bytes], bytes]) -> None:
    """Replaces a file with an edited version of it, unless that is the same."""
    content = files.read(path) if files.exists(path) else b""
    edited = edit(content)
    if edited != content:
        files.replace(path, edited)
