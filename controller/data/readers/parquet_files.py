"""Reads columns of Parquet files through pyarrow, a part at a time."""

import contextlib
import os
import sys
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from rich.progress import track

from controller.data.readers import file_pool
from controller.data.readers.listing import FileFormat
from controller.errors import ConfigError
from controller.support import checks, files, messages

_MAGIC = b"PAR1"
_ENDINGS = (".parquet", ".parq", ".pq")
_BYTES_AT_ONCE = 8 << 20
_MAX_ROWS_AT_ONCE = 1 << 16
_BUFFER_BYTES = 64 << 10  # Without a buffer for each column, pyarrow reads a whole row group.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def _is_parquet(path: str) -> bool:
    name = os.path.basename(path)
    if name.lower().endswith(_ENDINGS):
        return True
    if name in ("_metadata", "_common_metadata"):  # These are Parquet, with no rows of their own.
        return False
    with file_pool.borrowed(path, files.version(path)) as file:
        file.seek(0)
        return file.read(len(_MAGIC)) == _MAGIC


FORMAT = FileFormat("Parquet", recognises=_is_parquet, enters=lambda name: "=" in name)


class ParquetFiles:
    """Some files that make up one table.

    A struct's fields are columns with names such as "image.bytes". So are the partitions that
    Spark and pandas write as folders, such as `year=2024/`.

    Args:
      roots: What the files were found by. A folder among these, or around them all, is no
        partition.

    Attributes:
      versions: The size and the modification time of each file.
    """

    def __init__(self, paths: list[str], roots: Sequence[str]) -> None:
        self.paths = paths
        self.versions = [files.version(path) for path in paths]
        self._partitions = _typed([_partitions_of(path, roots) for path in paths])

    def column_names(self) -> list[str]:
        """Returns the names of the columns, which every file must have alike."""
        first = None
        for number, path in enumerate(self.paths):
            with self._opened(number) as file:
                index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
                names = [name for name in self._names_in(file, number) if name not in index]
            first = first or names
            if differing := sorted(set(first).symmetric_difference(names)):
                raise ConfigError(
                    f"{self.paths[0]} and {path} differ in {messages.some(differing, 'column')}. "
                    "Name the columns to read in `features`."
                )
        return first or []

    def parts(self, names: Sequence[str], doing: str) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Yields a file's number with some rows of these columns, until it has given all rows."""
        is_shown = sys.stdout.isatty()
        for number in track(range(len(self.paths)), doing, transient=True, disable=not is_shown):
            partitions = self._partitions[number]
            with self._opened(number) as file:
                self._require_columns(names, self._names_in(file, number), self.paths[number])
                own = set(_flat_names(file.schema_arrow))
                for batch in _batches(file, [name for name in names if name in own]):
                    table = {name: pa.repeat(each, len(batch)) for name, each in partitions.items()}
                    table |= _flattened(zip(batch.schema.names, batch.columns, strict=True))
                    yield number, table

    def _names_in(self, file: pq.ParquetFile, number: int) -> list[str]:
        own = _flat_names(file.schema_arrow)
        return own + [name for name in self._partitions[number] if name not in own]

    def _require_columns(self, names: Sequence[str], known: list[str], path: str) -> None:
        for name in names:
            if name not in known:
                hint = checks.did_you_mean(name, known)
                listed = messages.some([repr(each) for each in known], "column", limit=20)
                raise ConfigError(f"{path} has no column {name!r}, only {listed}. {hint}".strip())
            if known.count(name) > 1:
                raise ConfigError(f"{path} has two columns named {name!r}. Rename one.")

    @contextlib.contextmanager
    def _opened(self, number: int) -> Iterator[pq.ParquetFile]:
        path = self.paths[number]
        with file_pool.borrowed(path, self.versions[number]) as file:
            try:
                yield pq.ParquetFile(
                    _ForArrow(file, size=files.size(path)),
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
            except (pa.ArrowException, OSError) as error:
                if getattr(error, "errno", None):  # Arrow gives no number to a fault in the bytes.
                    raise
                raise ConfigError(
                    f"Cannot read {path}: {str(error).strip('. ')}. Copy or write the file again."
                ) from error


class _ForArrow:
    """Gives a file the methods that Arrow asks for, some of which TensorFlow's files lack."""

    closed = False

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.read = file.read
        self.tell = file.tell
        self._file = file
        self._size = size

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._file.seek(offset + (self._size if whence == os.SEEK_END else 0))

    def close(self) -> None:
        """Leaves the file open, since it is the pool's."""


def _batches(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    """Yields the rows in batches of a bounded size, however large the file's row groups are."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        # An encoding may take far less room than its values will.
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        count = min(group.num_rows * _BYTES_AT_ONCE // max(size, 1) + 1, _MAX_ROWS_AT_ONCE)
        batches = file.iter_batches(count, row_groups=[number], columns=names, use_threads=False)
        yield from filter(len, batches)


def _flat_names(fields: Iterable[pa.Field]) -> list[str]:
    names: list[str] = []
    for field in fields:
        names += _flat_names(field.flatten()) if pa.types.is_struct(field.type) else [field.name]
    return names


def _flattened(named: Iterable[tuple[str, pa.Array]]) -> dict[str, pa.Array]:
    table: dict[str, pa.Array] = {}
    for name, column in named:
        if pa.types.is_struct(column.type):
            names = (f"{name}.{field.name}" for field in column.type)
            table |= _flattened(zip(names, column.flatten(), strict=True))
        else:
            table[name] = column
    return table


def _partitions_of(path: str, roots: Sequence[str]) -> dict[str, str]:
    """Returns the value in each `name=value` folder around a file, up to one of the `roots`."""
    folder, _ = os.path.split(path)
    pairs: list[list[str]] = []
    while "=" in os.path.basename(folder) and folder not in roots:
        if all(root.startswith(f"{folder}/") for root in roots):
            break
        folder, name = os.path.split(folder)
        pairs.insert(0, name.split("=", 1))
    return {urllib.parse.unquote(name): urllib.parse.unquote(value) for name, value in pairs}


def _typed(partitions: list[dict[str, str]]) -> list[dict[str, pa.Scalar]]:
    """Makes numbers of each partition whose values are all written as integers are."""

    def is_integer(text: str) -> bool:
        digits = text.removeprefix("-")
        return digits.isdecimal() and len(digits) < 19 and str(int(text)) == text

    pairs = [pair for own in partitions for pair in own.items() if pair[1] != _NULL_PARTITION]
    textual = {name for name, text in pairs if not is_integer(text)}

    def scalar(name: str, text: str) -> pa.Scalar:
        if text == _NULL_PARTITION:
            return pa.scalar(None)
        return pa.scalar(text if name in textual else int(text))

    return [{name: scalar(name, text) for name, text in own.items()} for own in partitions]
