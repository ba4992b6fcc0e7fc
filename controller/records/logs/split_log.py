"""Writes a split's folder: metrics.jsonl and TensorBoard events, kept in agreement."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from controller.errors import RunError
from controller.records.logs import curves, events
from controller.records.logs.metrics import Row, metrics_path
from controller.support import files


class SplitLog:
    def __init__(
        self, folder: str, writer: Any, keep: Callable[[Row], bool], events_up_to: int
    ) -> None:
        """Drops the rows that `keep` rejects, and gives each kind of file what only the other has.

        Events go as far as the last row kept, or `events_up_to` if that is later.
        """
        self._folder, self._writer = folder, writer
        self._path = metrics_path(*os.path.split(folder))
        files.make_directory(folder)
        of_events = events.rows_in(folder)
        rows = cut_back(folder, keep, events_up_to, of_events)
        self.last_row = rows[-1] if rows else None
        self.earlier_losses = [row.metrics["loss"] for row in rows if "loss" in row.metrics]
        # TensorBoard needs them in order, so if one is missing all are written again.
        lost = rows if any(row.step not in of_events for row in rows) else []
        if lost:
            _filter_events(folder, lambda event: not events.is_of_a_row(event))
        with files.writing(folder):
            writer.open(folder)
        again = (event for row in lost for event in events.of_row(row))
        self._write_events([*again, *events.restart_at(max(self.last_step, events_up_to) + 1)])

    @property
    def last_step(self) -> int:
        return self.last_row.step if self.last_row else -1

    def append(self, row: Row) -> None:
        try:
            self._write_events(events.of_row(row))
            files.append(self._path, row.line())
        except OSError as error:
            raise RunError(f"Could not write to {self._folder}: {error}") from error
        self.last_row = row

    def _write_events(self, serialized: Iterable[bytes]) -> None:
        with files.writing(self._folder):
            for event in serialized:
                self._writer.write_event(event)
            self._writer.flush()

    def close(self) -> None:
        with files.writing(self._folder):
            self._writer.close()

    def sync(self) -> None:
        self._write_events([])
        if self.last_step >= 0:
            files.sync(self._path)


@contextlib.contextmanager
def opened(
    directory: str, writers: Mapping[str, Any], keep: Callable[[Row], bool], events_up_to: int = -1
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
    """So that curves never double back. Returns the rows that remain."""
    path = metrics_path(*os.path.split(folder))
    rows = list(filter(keep, curves.completed(path, of_events)))
    if rows or files.exists(path):
        _rewrite(path, lambda _: b"".join(row.line() for row in rows))
    last = max([events_up_to, *(row.step for row in rows)])

    def stays(event: Any) -> bool:
        return event.step <= last or not (event.HasField("summary") or event.session_log.msg)

    _filter_events(folder, stays)
    return rows


def _filter_events(folder: str, keep: Callable[[Any], bool]) -> None:
    def filtered(content: bytes) -> bytes:
        return b"".join(record for event, record in events.records(content) if keep(event))

    for path in events.paths_in(folder):
        _rewrite(path, filtered)


def _rewrite(path: str, edit: Callable[[bytes], bytes]) -> None:
    content = files.read(path) if files.exists(path) else b""
    if (edited := edit(content)) != content:
        files.replace(path, edited)
