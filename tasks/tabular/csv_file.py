"""Reads a CSV file's cells as text, and turns a column into numbers."""

import os
from typing import TextIO

import numpy as np
import pandas as pd

import controller

_SEPARATORS = ",;\t|"
# A number as a spreadsheet may show it: 1,234.5 or 12 % or ($3).
_LOOKS_LIKE_A_NUMBER = r"[-+(\u2212$€£\s]*[.,]?\d[\d.,'\u2019\s]*[%$€£)\s]*"


def read_cells(path: str, encoding: str) -> pd.DataFrame:
    """Returns the cells below the header, without outer spaces or empty rows.

    The index is the row as a spreadsheet numbers it.
    """
    cells = _read_rows(path, encoding)
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis="columns")]
    if len(cells) < 2:
        raise controller.ConfigError(f"{path} has no rows below a header.")
    header = cells.iloc[0]
    is_named = header != ""  # The index that pandas writes has no name, for example.
    repeated = header[is_named & header.duplicated()]
    if repeated.size:
        raise controller.ConfigError(f"{path} has two columns named {repeated.iloc[0]!r}.")
    return cells.loc[:, is_named].iloc[1:].set_axis(list(header[is_named]), axis="columns")


def _read_rows(path: str, encoding: str) -> pd.DataFrame:
    """Returns the header and all rows below it, as text."""
    try:
        with open(os.path.expanduser(path), encoding=encoding, newline="") as file:
            blank_lines, header = _find_header(file)
            file.seek(0)
            rows = pd.read_csv(
                file,
                sep=max(_SEPARATORS, key=header.count),
                header=None,
                skiprows=blank_lines,
                dtype=str,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise controller.ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeError, LookupError) as error:
        raise controller.ConfigError(
            f"Cannot read {path} as {encoding}: {error}. Save it as UTF-8, or set Table.encoding, "
            "such as to 'cp1252' or 'utf-16'."
        ) from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise controller.ConfigError(
            f"{path} is no table with a header on its first line: {str(error).strip()}."
        ) from error
    rows.index += blank_lines + 1
    return rows


def _find_header(file: TextIO) -> tuple[int, str]:
    """Returns how many blank lines a file begins with, and the first line that is not blank."""
    for number, line in enumerate(iter(file.readline, "")):
        if line.strip():
            return number, line
    return 0, ""


def holds_numbers(present: pd.Series) -> bool:
    """Returns whether most of these cells are meant as numbers, even if they cannot be read so."""
    is_number = pd.to_numeric(present, errors="coerce").notna()
    return bool((is_number | present.str.fullmatch(_LOOKS_LIKE_A_NUMBER)).mean() > 0.5)


def as_numbers(cells: pd.Series, is_missing: pd.Series, decimal: str, path: str) -> np.ndarray:
    """Returns a column as numbers, with NaN where one is missing, and refuses any other text."""
    swapped = cells.str.translate(str.maketrans(f"{decimal}.", f".{decimal}"))
    numbers = pd.to_numeric(swapped.mask(is_missing), errors="coerce").astype(float)
    fits_float32 = numbers.abs() < np.finfo(np.float32).max  # NaN does not.
    bad = cells[~is_missing & ~fits_float32]
    if bad.size:
        raise controller.ConfigError(
            f"Row {bad.index[0]} of {path} has {bad.iloc[0]!r} in {cells.name!r}, a column of "
            "numbers. Write a plain number there, or set Table.decimal = ',', or list the value in "
            "Table.missing_values, or the column in Table.string_columns or Table.ignored_columns."
        )
    return numbers.to_numpy()
