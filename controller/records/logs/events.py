"""TensorBoard's event files, read and written without TensorFlow.

Each row of metrics.jsonl has two events: its curves' points, and an exact copy of its line.
"""

import os
import struct
import time
from collections.abc import Iterator
from typing import Any

from controller.records.logs.metrics import Row, parse
from controller.support import files

_RECORD_HEADER_BYTES, _RECORD_FOOTER_BYTES = 12, 4


def paths_in(folder: str) -> list[str]:
    names = files.list_names(folder) if files.is_directory(folder) else []
    return [os.path.join(folder, n) for n in names if n.startswith("events.out.tfevents.")]


def of_row(row: Row) -> list[bytes]:
    points, copy = (_event_class()(step=row.step, wall_time=row.time) for _ in range(2))
    points.summary.SetInParent()
    for name, value in row.metrics.items():
        points.summary.value.add(tag=name, simple_value=value)
    copy.session_log.msg = row.line().decode()
    return [points.SerializeToString(), copy.SerializeToString()]


def restart_at(step: int) -> list[bytes]:
    """Makes a running TensorBoard drop its points from `step` on. It ignores the first it sees."""
    event = _event_class()(step=step, wall_time=time.time())
    event.session_log.status = event.session_log.START
    return [event.SerializeToString()] * 2


def rows_in(folder: str) -> dict[int, Row]:
    """By step. Format 1 has only the points, which are in single precision."""
    rows: dict[int, Row | None] = {}
    for path in paths_in(folder):
        is_format_1 = True
        for event, _ in records(files.read(path)):
            is_format_1 &= not event.HasField("session_log")
            if event.session_log.msg:
                rows[event.step] = parse(event.session_log.msg)
            elif is_format_1 and is_of_a_row(event):
                metrics = {value.tag: value.simple_value for value in event.summary.value}
                rows[event.step] = Row(event.step, metrics, event.wall_time)
    return {step: row for step, row in rows.items() if row}


def is_of_a_row(event: Any) -> bool:
    """Users' `tf.summary` calls write tensors, and never simple values."""
    is_simple = all(value.HasField("simple_value") for value in event.summary.value)
    return bool(event.session_log.msg) or (event.HasField("summary") and is_simple)


def records(content: bytes) -> Iterator[tuple[Any, bytes]]:
    """Each event of a file, and the bytes that it takes there, up to the first that is torn."""
    from google.protobuf.message import DecodeError

    start, event_class = 0, _event_class()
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


def _event_class() -> Any:
    from tensorboard.compat.proto import event_pb2  # Only now: status seldom needs it.

    return event_pb2.Event
