"""A split's rows: those of its metrics.jsonl, made whole from its events where need be."""

import math
import os

from controller.records.journal import Journal
from controller.records.logs import events
from controller.records.logs.metrics import Row, metrics_path, read_rows
from controller.support import files, messages


def read(directory: str, split: str, record: Journal, *, at_most: int | None = None) -> list[Row]:
    """The events can be large, so they are read only on a sign that rows are missing."""
    path = metrics_path(directory, split)
    rows, is_whole = read_rows(path, at_most=at_most)
    last = math.inf if record.last_rows is None else record.last_rows.get(split, -1)
    if is_whole and rows[-1].step >= last:
        return rows
    rows = completed(path, events.rows_in(os.path.dirname(path)))
    if last < math.inf and last > (rows[-1].step if rows else -1):
        messages.warn_once(f"{path} has lost its rows up to step {last}, and so have its events.")
    return rows[:: -math.ceil(len(rows) / at_most)][::-1] if at_most and rows else rows


def completed(path: str, of_events: dict[int, Row]) -> list[Row]:
    rows, is_whole = read_rows(path)
    own = {row.step: row for row in rows}
    missing = sorted(of_events.keys() - own.keys())
    # A row is written just after its events, so a kill or a reader can come between them.
    if missing and missing != [max(of_events | own)]:
        messages.warn_once(f"{path} has lost rows, which are taken from TensorBoard's events.")
    elif not (is_whole or missing) and files.exists(path) and files.read(path).strip():
        messages.warn_once(f"Passing over what is unreadable in {path}.")
    return [row for _, row in sorted((of_events | own).items())]
