"""What a table's columns show of its rows: which only name them, and which rows are copies."""

import math
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

_E_MAIL = r"[^@\s]+@[^@\s]+\.\w+"
_NAMES_A_PERSON = re.compile(
    r"(?i)^((first|last|full|given|family|sur|user).?)?name$|e.?mail|phone|\bssn\b"
    r"|^(client|customer|employee|member|patient|person|student|user).?(id|name|no|number)?$"
)
# A column with at least this many values, in fewer than this many rows each, names rows.
_RARE_VALUES = ((10, 5), (50, 10))
_FEWEST_PEOPLE = 10
_ENOUGH_TO_SPLIT = 100


def identifies_rows(name: str, column: np.ndarray) -> bool:
    """Returns whether a column of text names people or rows, and so is no category."""
    cells = pd.Series(column)[column != ""]
    distinct = cells.nunique()
    if any(distinct >= count and len(cells) < rows * distinct for count, rows in _RARE_VALUES):
        return True
    is_of_people = distinct >= _FEWEST_PEOPLE and bool(_NAMES_A_PERSON.search(name))
    return is_of_people or bool(cells.str.fullmatch(_E_MAIL).mean() > 0.5)


def groups_of_copies(features: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns a number for each row, which it shares with the rows that have the same features.

    Where a few columns of categories leave only a few possible rows, equal ones are separate
    observations, and each gets a number of its own.
    """
    table = pd.DataFrame(features)
    groups = table.groupby(list(table), sort=False, dropna=False).ngroup().to_numpy()
    possible = math.prod(table.nunique(dropna=False).tolist())
    are_copies = possible > len(table) or groups.max() >= _ENOUGH_TO_SPLIT
    return groups if are_copies else np.arange(len(table))
