"""Reads a split's rows: those of its metrics.jsonl, made whole from its events where need be."""

import math
import os

from controller.records.journal import Journal
from controller.records.logs import events
from controller.records.logs.metrics import Row, metrics_path, read_rows, thinned
from controller.support import files, messages


def read(directory: str, split: str, record: Journal, *, at_most: int | None = None) -> list[Row]:
    """Returns the split's rows in order, or `at_most` of them at even intervals.

    The events can be large, so they are read only on a sign that rows are missing.
    """
    path = metrics_path(directory, split)
    rows, is_whole = read_rows(path, at_most=at_most)
    expected_step = math.inf if record.last_rows is None else record.last_rows.get(split, -1)
    if is_whole and rows[-1].step >= expected_step:
        return rows
    rows = completed(path, events.rows_in(os.path.dirname(path)))
    found_step = rows[-1].step if rows else -1
    if found_step < expected_step < math.inf:
        messages.warn_once(
            f"{path} has lost its rows up to step {expected_step}, and so have its events."
        )
    return thinned(rows, at_most)


def completed(path: str, of_events: dict[int, Row]) -> list[Row]:
    """Returns the rows of a metrics.jsonl, together with those that only the events have."""
    rows, is_whole = read_rows(path)
    of_file = {row.step: row for row in rows}
    merged = of_events | of_file
    missing = sorted(of_events.keys() - of_file.keys())
    # A row is written just after its events, so a kill or a reader can come between them.
    if missing and missing != [max(merged)]:
        messages.warn_once(f"{path} has lost rows, which are taken from TensorBoard's events.")
    elif not (is_whole or missing) and files.exists(path) and files.read(path).strip():
        messages.warn_once(f"Passing over what is unreadable in {path}.")
    return [merged[step] for step in sorted(merged)]
