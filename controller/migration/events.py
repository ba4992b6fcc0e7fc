"""Reads the rows in an event file of format 1, which has no exact copies of them."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from controller.types import MetricValues

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event


def rows_of_format_1(
    events: Iterable["Event"], is_of_a_row: Callable[["Event"], bool]
) -> Iterator[tuple[int, MetricValues, float]]:
    """Yields each row's step, metrics and time from its points, which are in single precision."""
    for event in events:
        if event.HasField("session_log"):
            return  # Only later formats write these.
        if is_of_a_row(event):
            metrics = {value.tag: value.simple_value for value in event.summary.value}
            yield event.step, metrics, event.wall_time
