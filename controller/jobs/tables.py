"""Writes predictions as JSON Lines, CSV or Parquet, a batch of rows at a time."""

import contextlib
import csv
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from controller.errors import ConfigError
from controller.support import files

Rows = list[dict[str, Any]]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_START_OF_PREDICTIONS = re.compile(
    rb'index,(source,)?"?outputs([/,\r]|$)|\{"index": 0, ("source": ".*", )?"outputs": '
)
_MAX_CSV_COLUMNS, _VALUES_IN_A_ROW_GROUP = 16_384, 1 << 18


def require_writable(path: str) -> None:
    """It may replace earlier predictions, and nothing else: it could be the user's data."""
    if _extension(path) not in _WRITERS:
        raise ConfigError(f"--output must end in {' or '.join(_WRITERS)}, unlike {path}.")
    if files.exists(path) and (files.is_directory(path) or not _holds_predictions(path)):
        raise ConfigError(f"{path} is there already, and holds no predictions. Name another file.")


def write(path: str, batches: Iterable[Rows], varying: Iterable[str]) -> None:
    """The file appears only when it is whole. `varying` are the columns of no fixed shape."""
    with files.drafting(path) as draft:
        _WRITERS[_extension(path)](draft, batches, set(varying))


def write_named_by_content(stem: str, batches: Iterable[Rows], varying: Iterable[str]) -> str:
    """Writes `<stem>-<digest>.jsonl`, which can replace no other rows. Returns its path."""
    folder, name = os.path.split(stem)
    unnamed = os.path.join(folder, f".{name}{files.unique_name()}.jsonl")
    write(unnamed, batches, varying)
    digest = hashlib.sha256()
    with files.reading(unnamed), files.open_for_reading(unnamed) as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    path = f"{stem}-{digest.hexdigest()[:10]}.jsonl"
    files.rename(unnamed, path)
    return path


def _write_json_lines(path: str, batches: Iterable[Rows], varying: set[str]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        for rows in batches:
            file.writelines(f"{_as_json(row)}\n" for row in rows)


def _write_csv(path: str, batches: Iterable[Rows], varying: set[str]) -> None:
    """A cell for each value, or one of JSON for an output whose shape varies."""

    def cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if name in varying:
            yield name, _as_json(value)
        elif isinstance(value, Mapping | list):
            for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from cells(f"{name}/{key}" if name else str(key), inner)
        else:
            yield name, value

    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer, header = csv.writer(file), None
        for row in (dict(cells("", row)) for rows in batches for row in rows):
            if header is None:
                if len(header := list(row)) > _MAX_CSV_COLUMNS:
                    raise ConfigError(
                        f"An example has {len(header):,} values, and a CSV file may have "
                        f"{_MAX_CSV_COLUMNS:,} columns. Write .parquet or .jsonl."
                    )
                writer.writerow(header)
            writer.writerow(map(_as_plain_cell, row.values()))


def _write_parquet(path: str, batches: Iterable[Rows], varying: set[str]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def groups() -> Iterator[Any]:
        pending, size = [], 0
        for rows in batches:
            pending.append(table := pa.Table.from_pylist(rows))
            if (size := size + table.nbytes // 8) >= _VALUES_IN_A_ROW_GROUP:
                yield pa.concat_tables(pending, promote_options="permissive")
                pending, size = [], 0
        yield from [pa.concat_tables(pending, promote_options="permissive")] if pending else ()

    with contextlib.ExitStack() as cleanup:
        writer = None
        for table in groups():
            writer = writer or cleanup.enter_context(parquet.ParquetWriter(path, table.schema))
            writer.write_table(table.cast(writer.schema))


_WRITERS = {".jsonl": _write_json_lines, ".csv": _write_csv, ".parquet": _write_parquet}


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _holds_predictions(path: str) -> bool:
    with files.reading(path), files.open_for_reading(path) as file:
        start = file.read(1 << 13)
        if start.startswith(b"PAR1"):
            from pyarrow import parquet

            start = ",".join(parquet.read_schema(file).names).encode()
    return not start or bool(_START_OF_PREDICTIONS.match(start))


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False, ensure_ascii=False)
    except ValueError:
        return json.dumps(_with_nulls(value), ensure_ascii=False)


def _with_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_nulls(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_nulls, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_plain_cell(value: Any) -> Any:
    """A spreadsheet would run such text as a formula."""
    is_risky = isinstance(value, str) and value.lstrip(" \n").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_risky and not _PLAIN_NUMBER.fullmatch(value) else value
