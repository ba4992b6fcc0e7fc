"""What a table's columns show: which only name rows, which values recur, which rows are copies."""

import math
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

_E_MAIL = r"[^@\s]+@[^@\s]+\.\w+"
_FULL_NAME = r"[A-Z][\w'.-]+,?( [A-Z][\w'.-]*){1,2}"
_NAMES_A_PERSON = re.compile(
    r"(?i)((first|last|full|given|family|sur|user).?)?name|e.?mail(.?address)?|ssn"
    r"|(tele)?phone(.?(no|number))?"
    r"|(account|author|client|contact|customer|doctor|driver|employee|member|nurse|owner|patient"
    r"|person|student|teacher|user)(.?(id|name|no|number))?"
)
# A column names rows if it has at least so many values, in fewer than so many rows each.
_RARE_VALUES = ((10, 3), (100, 10))
_FEWEST_PEOPLE = 10
_MAX_WORDS = 10_000
_MOST_COPIES = 20  # Or one row in fifty. A row that is commoner than that is just a common row.


def identifies_rows(name: str, column: np.ndarray) -> bool:
    """Returns whether a column of text names people or rows, and so is no category."""
    cells = pd.Series(column)[column != ""]
    distinct = cells.nunique()
    has_rare_values = any(
        distinct >= values and len(cells) < rows_each * distinct
        for values, rows_each in _RARE_VALUES
    )
    if has_rare_values:
        return True
    has_full_names = cells.str.fullmatch(_FULL_NAME).mean() > 0.9
    if distinct >= _FEWEST_PEOPLE and (has_full_names or _NAMES_A_PERSON.fullmatch(name)):
        return True
    return bool(cells.str.fullmatch(_E_MAIL).mean() > 0.5)


def known_values(column: np.ndarray) -> list[str]:
    """Returns the categories that a model learns from these training rows: those that recur."""
    counts = pd.Series(column).value_counts()
    commonest = counts.index[counts > 1][:_MAX_WORDS]
    return sorted(commonest.difference(["[UNK]"]))


def groups_of_copies(features: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns a number for each row, which it shares with the rows that have the same features.

    Where a few columns of categories leave only a few possible rows, equal ones are separate
    observations, and each gets a number of its own.
    """
    table = pd.DataFrame(features)
    groups = table.groupby(list(table), sort=False, dropna=False).ngroup().to_numpy()
    possible_rows = math.prod(table.nunique(dropna=False).tolist())
    has_fractions = (table.select_dtypes("number") % 1 > 0).any(axis=None)
    has_few_possible_rows = possible_rows <= len(table) and not has_fractions
    return np.arange(len(table)) if has_few_possible_rows else _with_common_rows_apart(groups)


def groups_of_equal_texts(texts: np.ndarray) -> np.ndarray:
    """Returns a number for each text, which it shares with those that differ in case or spaces."""
    plain = pd.Series([" ".join(text.casefold().split()) for text in texts])
    return _with_common_rows_apart(pd.factorize(plain)[0])


def _with_common_rows_apart(groups: np.ndarray) -> np.ndarray:
    """Gives each row of a very large group a number of its own."""
    is_common = np.bincount(groups)[groups] > max(_MOST_COPIES, len(groups) // 50)
    own_numbers = -1 - np.arange(len(groups))
    return pd.factorize(np.where(is_common, own_numbers, groups))[0]
