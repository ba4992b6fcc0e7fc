"""TensorBoard's event files, read and written without TensorFlow.

Each row of metrics.jsonl has two events: its curves' points, and an exact copy of its line.
"""

import os
import struct
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from controller.migration import events as migration
from controller.records.logs.metrics import Row, parse
from controller.support import files

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_RECORD_HEADER_BYTES = 12
_RECORD_FOOTER_BYTES = 4


def paths_in(folder: str) -> list[str]:
    """Returns the event files in a split's folder, which need not exist."""
    names = files.list_names(folder) if files.is_directory(folder) else []
    return [os.path.join(folder, name) for name in names if name.startswith("events.out.tfevents.")]


def of_row(row: Row) -> list[bytes]:
    """Returns the row's two events, serialised."""
    points = _event_class()(step=row.step, wall_time=row.time)
    points.summary.SetInParent()
    for name, value in row.metrics.items():
        points.summary.value.add(tag=name, simple_value=value)
    copy = _event_class()(step=row.step, wall_time=row.time)
    copy.session_log.msg = row.line().decode()
    return [points.SerializeToString(), copy.SerializeToString()]


def restart_at(step: int) -> list[bytes]:
    """Returns the events that make a running TensorBoard drop its points from `step` on."""
    event = _event_class()(step=step, wall_time=time.time())
    event.session_log.status = event.session_log.START
    return [event.SerializeToString()] * 2  # TensorBoard ignores the first that it sees.


def rows_in(folder: str) -> dict[int, Row]:
    """Returns the rows that a split's events hold, by step."""
    rows: dict[int, Row | None] = {}
    for path in paths_in(folder):
        content = files.read(path)
        for step, metrics, wall_time in migration.rows_of_format_1(_parse(content), is_of_a_row):
            rows[step] = Row(step, metrics, wall_time)
        for event in _parse(content):
            if event.session_log.msg:
                rows[event.step] = parse(event.session_log.msg)
    return {step: row for step, row in rows.items() if row}


def is_of_a_row(event: "Event") -> bool:
    """Returns whether the event is one of a row's two, and not the user's own summary."""
    # Users' `tf.summary` calls write tensors, and never simple values.
    is_simple = all(value.HasField("simple_value") for value in event.summary.value)
    return bool(event.session_log.msg) or (event.HasField("summary") and is_simple)


def records(content: bytes) -> Iterator[tuple["Event", bytes]]:
    """Yields each event of a file and the bytes that it takes there, up to the first torn one."""
    from google.protobuf.message import DecodeError

    event_class = _event_class()
    start = 0
    while start + _RECORD_HEADER_BYTES <= len(content):
        body = start + _RECORD_HEADER_BYTES
        (length,) = struct.unpack_from("<Q", content, start)
        end = body + length + _RECORD_FOOTER_BYTES
        if end > len(content) or not length:
            return
        try:
            yield event_class.FromString(content[body : body + length]), content[start:end]
        except DecodeError:
            return
        start = end


def _parse(content: bytes) -> Iterator["Event"]:
    return (event for event, _ in records(content))


def _event_class() -> type["Event"]:
    # It is imported only now, since --mode=status seldom needs it.
    from tensorboard.compat.proto import event_pb2

    return event_pb2.Event
