"""Splits the text of a CSV file into rows of cells, in the dialect that DuckDB finds.

DuckDB does not read the rows. It would not say where each one is in the file, and it takes a row
that begins with # for a comment, and the rows between two apostrophes for one cell.
"""

import csv
import dataclasses
import glob
import io
import itertools
import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

import controller

_SAMPLE_LINES = 200
_FRACTION = re.compile(r"-?[0-9]+[.,][0-9]+")
_LINE_END = re.compile(r"\r\n?|\n")
_ESCAPED_LINES = 20
_SEPARATOR_LINE = re.compile(r"(?i)sep=([,;\t|])")  # Excel reads such a first line.
_SNIFF = """
    SELECT Delimiter, Quote, Escape
    FROM sniff_csv($path, skip = 0, comment = '', all_varchar = true, ignore_errors = true{})
"""
_DUCKDB_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a file marks its cells.

    Attributes:
      quote: What encloses a cell, or "" if nothing does.
      has_backslashes: Whether a quote inside a cell follows a backslash, and is not doubled.
    """

    separator: str
    quote: str
    has_backslashes: bool = False


def find_dialect(text: str, column: str, path: str, separator: str | None) -> Dialect:
    """Returns the dialect that DuckDB finds, with the separator that the user or the file gives."""
    if separator is None and (stated := _SEPARATOR_LINE.match(text)):
        separator = stated[1]
    sample = _sample(text, column)
    try:
        separator, quote, escape = _sniff(sample, separator)
    except duckdb.InvalidInputException as error:
        if separator:
            return Dialect(separator, quote='"')
        raise controller.ConfigError(
            f"Cannot tell what separates the columns of {path}. Set Table.separator.",
            setting="Table.separator",
        ) from error
    # Apostrophes are common in text, so they are quotes only where the header has them too.
    has_single_quotes = quote == "'" and sample[0].startswith("'")
    return Dialect(separator, "'" if has_single_quotes else '"', has_backslashes=escape == "\\")


def split(text: str, dialect: Dialect) -> list[list[str]]:
    """Returns every row, the empty ones too. A quote that encloses no cell is part of the text."""
    if dialect.has_backslashes and dialect.quote:
        plain = {"\\": "\\", dialect.quote: dialect.quote * 2}
        text = re.sub(rf"\\([\\{dialect.quote}])", lambda escaped: plain[escaped[1]], text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    file = _lines(text)
    reader = csv.reader(
        file,
        delimiter=dialect.separator,
        quotechar=dialect.quote or None,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
        skipinitialspace=dialect.separator != " ",
        strict=True,
    )
    rows = []
    while (start := file.tell()) < len(text):
        try:
            rows.append(next(reader))
        except csv.Error:
            cells = list(_cells_with_stray_quotes(text, start, dialect))
            rows.append([_unquoted(cell, dialect.quote) for cell in cells])
            file.seek(cells[-1].end())
    return rows


def require_no_swallowed_rows(rows: list[list[str]], dialect: Dialect, path: str) -> None:
    """Refuses a file in which a cell of several lines could be whole rows between stray quotes."""
    long_rows = {n: row for n, row in enumerate(rows) if _LINE_END.search("".join(row))}
    if not long_rows:
        return
    others = [row for n, row in enumerate(rows) if n not in long_rows and len(row) > 1]
    if not others:
        return
    width = statistics.mode(map(len, others))
    suspects = {}
    for n, row in long_rows.items():
        lines = _line_by_line(row, dialect.separator)
        if len(lines) > 1 and all(len(line) == width for line in lines):
            suspects[n] = lines
    if len(suspects) < len(long_rows):
        # The file does have cells of several lines, and some will have the right width by chance.
        known = {kind for row in others for kind in _kinds_of_cells(row)}
        suspects = {
            n: lines
            for n, lines in suspects.items()
            if all(_kinds_of_cells(line) & known for line in lines)
        }
    if suspects:
        raise controller.ConfigError(
            f"Row {min(suspects) + 1} of {path} has quotes around several lines, each of which "
            f"could be a row. Set Table.quote = {dialect.quote!r} if they are one cell. If those "
            "quotes are part of the text, remove them, or set Table.quote = '' if the file puts "
            "no cell in quotes.",
            setting="Table.quote",
        )


def _sample(text: str, column: str) -> list[str]:
    """Returns some lines from the one that names `column` onwards, and later ones with escapes."""
    file = _lines(text)
    lines = list(itertools.islice(file, _SAMPLE_LINES))
    lines += itertools.islice((line for line in file if '\\"' in line), _ESCAPED_LINES)
    # A title would mislead DuckDB, and a quote that is never closed would stop it.
    lines = [line.rstrip("\r\n") for line in lines if line.strip() and _closes_its_quotes(line)]
    name = re.escape(column)
    as_a_cell = re.compile(rf"(?i)(^|[,;\t|])[ \"']*{name}[ \"']*($|[,;\t|])")
    headers = [
        n for n, line in enumerate(lines) if as_a_cell.search(line) and len(line) > len(column)
    ]
    return lines[min(headers, default=0) :] or [column]


def _sniff(sample: list[str], separator: str | None) -> tuple[str, str, str]:
    """Returns the separator, the quote and the escape that DuckDB finds in these lines."""
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=_DUCKDB_SETTINGS) as db:
        # DuckDB sees only this copy, so the user's path is never taken for a pattern or a URL.
        copy = Path(folder, "sample.csv")
        copy.write_text("\n".join(sample) + "\n", encoding="utf-8")
        parameters = {"path": glob.escape(str(copy))}
        if separator:
            parameters["separator"] = separator
        query = _SNIFF.format(", delim = $separator" if separator else "")
        [(found, quote, escape)] = db.execute(query, parameters).fetchall()
    return separator or found, quote, escape


def _line_by_line(row: list[str], separator: str) -> list[list[str]]:
    """Returns the rows that a row would be if its cells of several lines were not in quotes."""
    lines: list[list[str]] = [[]]
    for cell in row:
        first, *later = _LINE_END.split(cell)
        lines[-1] += first.split(separator) if later else [cell]
        lines += [line.split(separator) for line in later]
    return [line for line in lines if line != [""]]


def _kinds_of_cells(row: list[str]) -> set[tuple[int, str]]:
    """Returns the place and the text of each cell that is not empty. All fractions are alike."""
    return {
        (place, "0.0" if _FRACTION.fullmatch(cell) else cell)
        for place, cell in enumerate(row)
        if cell
    }


def _closes_its_quotes(line: str) -> bool:
    """Returns whether a line's quotes are in pairs, with or without those after a backslash."""
    quotes = line.count('"')
    return quotes % 2 == 0 or (quotes - line.count('\\"')) % 2 == 0


def _lines(text: str) -> io.StringIO:
    """Returns a file of the text, whose lines end in CR, LF or both."""
    return io.StringIO(text, newline="")


def _cells_with_stray_quotes(text: str, start: int, dialect: Dialect) -> Iterator[re.Match[str]]:
    """Yields the cells of a row that the csv module refuses, each with the mark that ends it."""
    quote = re.escape(dialect.quote)
    separator = re.escape(dialect.separator)
    quoted = rf" *{quote}(?P<quoted>(?:[^{quote}]|{quote}{quote})*+){quote} *"
    plain = rf"(?P<plain>[^{separator}\r\n]*)"
    pattern = re.compile(rf"(?:{quoted}|{plain})(?P<end>{separator}|\r\n?|\n|\Z)")
    for cell in pattern.finditer(text, start):
        yield cell
        if cell["end"] != dialect.separator:
            return


def _unquoted(cell: re.Match[str], quote: str) -> str:
    if cell["quoted"] is None:
        return cell["plain"]
    return cell["quoted"].replace(quote * 2, quote)
