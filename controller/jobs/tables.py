"""Writes predictions as JSON Lines, CSV or Parquet, a batch of rows at a time."""

import contextlib
import csv
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from controller.errors import ConfigError
from controller.support import files
from controller.types import Json

if TYPE_CHECKING:
    import pyarrow as pa

Rows = list[dict[str, Json]]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
# How a file of predictions begins: with the names of its columns, or with a row of JSON.
_START_OF_PREDICTIONS = re.compile(
    rb'index,(source,)?"?outputs([/,\r]|$)|\{"index": 0, ("source": ".*", )?"outputs": '
)
_MAX_CSV_COLUMNS = 16_384
_VALUES_IN_A_ROW_GROUP = 1 << 18


def require_writable(path: str) -> None:
    """Refuses an unknown format, and a file other than earlier predictions, as it could be data."""
    if _extension(path) not in _WRITERS:
        raise ConfigError(f"--output must end in {' or '.join(_WRITERS)}, unlike {path}.")
    if files.exists(path) and (files.is_directory(path) or not _holds_predictions(path)):
        raise ConfigError(f"{path} is there already, and holds no predictions. Name another file.")


def write(path: str, batches: Iterable[Rows], varying: Iterable[str]) -> None:
    """Writes rows in the format that the extension names. The file appears only when it is whole.

    Args:
      varying: The names of the columns that have no fixed shape.
    """
    with files.drafting(path) as draft:
        _WRITERS[_extension(path)](draft, batches, set(varying))


def write_named_by_content(stem: str, batches: Iterable[Rows], varying: Iterable[str]) -> str:
    """Writes `<stem>-<digest>.jsonl`, which can replace no other rows. Returns its path."""
    folder, name = os.path.split(stem)
    unnamed = os.path.join(folder, f".{name}{files.unique_name()}.jsonl")
    write(unnamed, batches, varying)
    digest = hashlib.sha256()
    with files.reading(unnamed), files.open_for_reading(unnamed) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    path = f"{stem}-{digest.hexdigest()[:10]}.jsonl"
    files.rename(unnamed, path)
    return path


def _write_json_lines(path: str, batches: Iterable[Rows], varying: set[str]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        for rows in batches:
            file.writelines(f"{_as_json(row)}\n" for row in rows)


def _write_csv(path: str, batches: Iterable[Rows], varying: set[str]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        has_header = False
        for row in itertools.chain.from_iterable(batches):
            cells = dict(_cells("", row, varying))
            if not has_header:
                _require_few_columns(len(cells))
                writer.writerow(list(cells))
                has_header = True
            writer.writerow(map(_as_plain_cell, cells.values()))


def _cells(name: str, value: Json, varying: set[str]) -> Iterator[tuple[str, Json]]:
    """Yields a named cell for each value, or one cell of JSON for an output whose shape varies."""
    if name in varying:
        yield name, _as_json(value)
    elif isinstance(value, Mapping | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, inner in items:
            yield from _cells(f"{name}/{key}" if name else str(key), inner, varying)
    else:
        yield name, value


def _require_few_columns(count: int) -> None:
    if count > _MAX_CSV_COLUMNS:
        raise ConfigError(
            f"An example has {count:,} values, and a CSV file may have "
            f"{_MAX_CSV_COLUMNS:,} columns. Write .parquet or .jsonl."
        )


def _write_parquet(path: str, batches: Iterable[Rows], varying: set[str]) -> None:
    from pyarrow import parquet

    with contextlib.ExitStack() as cleanup:
        writer = None
        for table in _row_groups(batches):
            if writer is None:  # The first row group decides the schema.
                writer = cleanup.enter_context(parquet.ParquetWriter(path, table.schema))
            writer.write_table(table.cast(writer.schema))


def _row_groups(batches: Iterable[Rows]) -> Iterator["pa.Table"]:
    """Joins the batches into tables that are large enough to be Parquet's row groups."""
    import pyarrow as pa

    pending = []
    num_values = 0
    for rows in batches:
        table = pa.Table.from_pylist(rows)
        pending.append(table)
        num_values += table.nbytes // 8
        if num_values >= _VALUES_IN_A_ROW_GROUP:
            yield pa.concat_tables(pending, promote_options="permissive")
            pending = []
            num_values = 0
    if pending:
        yield pa.concat_tables(pending, promote_options="permissive")


_WRITERS = {".jsonl": _write_json_lines, ".csv": _write_csv, ".parquet": _write_parquet}


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _holds_predictions(path: str) -> bool:
    """Returns whether the file begins as predictions do, or is empty."""
    with files.reading(path), files.open_for_reading(path) as file:
        start = file.read(1 << 13)
        if start.startswith(b"PAR1"):
            from pyarrow import parquet

            start = ",".join(parquet.read_schema(file).names).encode()
    return not start or bool(_START_OF_PREDICTIONS.match(start))


def _as_json(value: Json) -> str:
    try:
        return json.dumps(value, allow_nan=False, ensure_ascii=False)
    except ValueError:  # JSON has no NaN or infinity.
        return json.dumps(_with_nulls(value), ensure_ascii=False)


def _with_nulls(value: Json) -> Json:
    if isinstance(value, Mapping):
        return {key: _with_nulls(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_nulls, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_plain_cell(value: Json) -> Json:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    is_risky = isinstance(value, str) and value.lstrip(" \n").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_risky and not _PLAIN_NUMBER.fullmatch(value) else value
