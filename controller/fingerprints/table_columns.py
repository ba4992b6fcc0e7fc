"""Finds which columns of a DataFrame some bytecode reads.

It follows the table through selections of rows and through local variables, until the code takes
columns by their names. After any other use, such as `table.values`, every column may be read.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from controller.fingerprints.bytecode import Instruction
from controller.fingerprints.idle_code import END
from controller.fingerprints.members import UNKNOWN

# Given the place at which a variable is loaded, it returns the value that the code reaches from
# that variable, or UNKNOWN, and the place of the next instruction.
ValueAt: TypeAlias = Callable[[int], tuple[object, int]]

_SELECTING_METHODS = ("copy", "head", "reset_index", "sample", "tail", "take")
_KEYWORDS_FOR_COLUMNS = {"axis", "weights"}
_LOOPS = {  # By method, the instructions between its call and the assignment of a row.
    "iterrows": ["GET_ITER", "FOR_ITER", "UNPACK_SEQUENCE", "STORE_FAST"],
    "itertuples": ["GET_ITER", "FOR_ITER"],
}


@dataclasses.dataclass
class ColumnFinder:
    """Follows one table through one function.

    Each method that takes a `place` follows the value that is on top of the stack before the
    instruction there. It returns whether that value's columns are read only by their names.

    Attributes:
      names: The columns that have been found to be read.
    """

    table: pd.DataFrame
    instructions: Sequence[Instruction]
    value_at: ValueAt
    names: set[str] = dataclasses.field(default_factory=set)
    _followed_locals: set[str] = dataclasses.field(default_factory=set)

    def follow_load(self, start: int, place: int) -> bool:
        """Follows the table, which the instructions from `start` up to `place` have loaded."""
        if self.instructions[start].op == "STORE_FAST":
            return True  # The variable is assigned here, and what it is given has been followed.
        before = self.instructions[start - 1]
        is_given_to_len = before.is_global and before.argument == "len"
        if is_given_to_len and self._at(place).op in ("PRECALL", "CALL"):
            return True
        return self._follow_rows(place, holder=self._at(place - 1))

    def _follow_rows(self, place: int, holder: Instruction) -> bool:
        """Follows some rows of the table. `holder` loaded the variable or attribute that had it."""
        instruction = self._at(place)
        if instruction.op == "STORE_FAST":
            return self._follow_local(instruction.argument)
        if instruction.is_lookup:
            return self._follow_member(place, holder)
        user = self._user_of(place)
        if self._at(user).op == "STORE_ATTR":  # As in `self.table = self.table.sample(frac=1)`.
            return holder.is_lookup and holder.argument == self._at(user).argument
        if self._at(user).op != "BINARY_SUBSCR" or user == place:  # It may itself be the key.
            return False
        if self._at(user - 1).op == "BUILD_SLICE":
            return self._follow_rows(user + 1, holder)
        return self._take_names(place, user)

    def _follow_local(self, name: str) -> bool:
        """Follows each use of a local variable that has been given rows of the table."""
        if name in self._followed_locals:
            return True
        self._followed_locals.add(name)
        return all(
            self.follow_load(place, place + 1)
            for place, instruction in enumerate(self.instructions)
            if (instruction.op, instruction.argument) == ("LOAD_FAST", name)
        )

    def _follow_member(self, place: int, holder: Instruction) -> bool:
        """Follows the lookup of an attribute or a method."""
        name = self._at(place).argument
        if name in ("iloc", "loc", "at"):
            return self._follow_indexer(place + 1, holder)
        if name == "shape":
            return self._at(place + 1).op == "LOAD_CONST" and self._at(place + 1).argument == 0
        if name in _SELECTING_METHODS or name in _LOOPS:
            return self._follow_call(place, holder)
        if name in self.table.columns and not hasattr(pd.DataFrame, name):
            self.names.add(name)
            return True
        return name == "index"

    def _follow_call(self, place: int, holder: Instruction) -> bool:
        """Follows a call of a method that selects rows, or that loops over them."""
        call = self._user_of(place)
        arguments = self.instructions[place:call]
        keywords = [name for each in arguments if each.op == "KW_NAMES" for name in each.argument]
        if self._at(call).op != "CALL" or _KEYWORDS_FOR_COLUMNS.intersection(keywords):
            return False
        loop = _LOOPS.get(self._at(place).argument, [])
        row = call + 1 + len(loop)
        if [each.op for each in self.instructions[call + 1 : row]] != loop:
            return False
        return self._follow_rows(row, holder)

    def _follow_indexer(self, place: int, holder: Instruction) -> bool:
        """Follows `.iloc[rows]`, `.loc[rows]` or `.loc[rows, names]`."""
        user = self._user_of(place)
        if self._at(user).op != "BINARY_SUBSCR":
            return False
        key = self._at(user - 1)
        if key.op != "BUILD_TUPLE":
            return not isinstance(key.argument, tuple) and self._follow_rows(user + 1, holder)
        # The names begin at the last place where the stack holds only the rows.
        heights = np.cumsum([each.stack_effect for each in self.instructions[place : user - 1]])
        last_item = place + 1 + int(np.flatnonzero(heights == 1)[-1])
        return key.argument == 2 and self._take_names(last_item, user - 1)

    def _take_names(self, start: int, stop: int) -> bool:
        """Notes the columns that these instructions name, and returns whether they name any."""
        key = self._value_of(start, stop)
        names = list(key) if isinstance(key, list | tuple | pd.Index) else [key]
        if not all(isinstance(name, str) and name in self.table.columns for name in names):
            return False
        self.names.update(map(str, names))
        return bool(names)

    def _value_of(self, start: int, stop: int) -> object:
        """Returns the value of a constant, a known variable or a list of constants, or UNKNOWN."""
        span = self.instructions[start:stop]
        if span[0].is_variable:
            value, end = self.value_at(start)
            return value if end == stop else UNKNOWN
        ops = [each.op for each in span]
        if ops == ["LOAD_CONST"]:
            return span[0].argument
        if ops == ["BUILD_LIST", "LOAD_CONST", "LIST_EXTEND"]:
            return span[1].argument
        if ops == ["LOAD_CONST"] * (len(ops) - 1) + ["BUILD_LIST"]:
            return [each.argument for each in span[:-1]]
        return UNKNOWN

    def _user_of(self, place: int) -> int:
        """Returns the place of the instruction that takes the value off the stack."""
        values_above = 0
        while place < len(self.instructions):
            values_above += self.instructions[place].stack_effect
            if values_above <= 0:
                break
            place += 1
        return place

    def _at(self, place: int) -> Instruction:
        is_inside = place < len(self.instructions)
        return self.instructions[place] if is_inside else Instruction(END)


def arrays_of(table: pd.DataFrame, names: Collection[Hashable]) -> list[np.ndarray]:
    """Returns the columns that have these names, and an index that holds text such as paths.

    One that tells the rows apart comes first, since a leak is found by the first column.
    """
    by_name = sorted(table.items(), key=lambda item: str(item[0]))
    columns = [column for name, column in by_name if name in names]
    if table.index.inferred_type == "string":
        columns.append(table.index.to_series())
    varied = (place for place, column in enumerate(columns) if not _is_repetitive(column))
    first = next(varied, 0)
    in_order = columns[first:] + columns[:first]
    return [column.to_numpy() for column in in_order]


def _is_repetitive(column: pd.Series) -> bool:
    """Returns whether most of a column's values occur in an earlier row too, as labels do."""
    if column.dtype == object and not all(map(pd.api.types.is_hashable, column)):
        return False
    return bool(2 * column.nunique() < len(column))
