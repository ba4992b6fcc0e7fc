"""Writes a split's folder: metrics.jsonl and TensorBoard events, kept in agreement."""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from controller.errors import RunError
from controller.records.metrics import Row, metrics_path, read_rows
from controller.support import files

_RECORD_HEADER_BYTES, _RECORD_FOOTER_BYTES = 12, 4


class SplitLog:
    def __init__(
        self, folder: str, writer: Any, keep: Callable[[Row], bool], events_up_to: int
    ) -> None:
        """Drops the rows that `keep` rejects, so that curves never double back.

        Events go as far as the last row kept, or `events_up_to` if that is later.
        """
        self._folder, self._writer = folder, writer
        self._path = metrics_path(*os.path.split(folder))
        files.make_directory(self._folder)
        rows = [row for row in read_rows(self._path) if keep(row)]
        self.last_step = rows[-1].step if rows else -1
        if files.exists(self._path):
            _rewrite(self._path, lambda _: b"".join(row.line() for row in rows))
        last_event = max(self.last_step, events_up_to)
        for name in files.list_names(self._folder):
            if name.startswith("events.out.tfevents."):
                path = os.path.join(self._folder, name)
                _rewrite(path, lambda content: _events_up_to(content, last_event))
        self._writer.open(self._folder)

    def append(self, row: Row) -> None:
        try:
            self._write(row)
        except (OSError, tf.errors.OpError) as error:
            raise RunError(f"Could not write to {self._folder}: {error}") from error
        self.last_step = row.step

    def _write(self, row: Row) -> None:
        values = [
            tf.compat.v1.Summary.Value(tag=name, simple_value=value)
            for name, value in row.metrics.items()
        ]
        summary = tf.compat.v1.Summary(value=values).SerializeToString()
        with self._writer.as_default(), tf.summary.record_if(True):
            tf.summary.experimental.write_raw_pb(summary, step=tf.constant(row.step, tf.int64))
        self._writer.flush()
        # The row goes last: once it is there, the step counts as recorded.
        files.append(self._path, row.line())

    def sync(self) -> None:
        self._writer.flush()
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
            cleanup.callback(writer.close)
        yield logs


def _rewrite(path: str, edit: Callable[[bytes], bytes]) -> None:
    content = files.read(path)
    if (edited := edit(content)) != content:
        files.replace(path, edited)


def _events_up_to(content: bytes, last_step: int) -> bytes:
    """Filters an event file, which ends at its first torn record."""
    kept, start = [], 0
    while start + _RECORD_HEADER_BYTES <= len(content):
        body = start + _RECORD_HEADER_BYTES
        (length,) = struct.unpack_from("<Q", content, start)
        end = body + length + _RECORD_FOOTER_BYTES
        if end > len(content) or not length:
            break
        try:
            event = tf.compat.v1.Event.FromString(content[body : body + length])
        except DecodeError:
            break
        if event.step <= last_step or not event.HasField("summary"):
            kept.append(content[start:end])
        start = end
    return b"".join(kept)
