"""Classes or numbers from the columns of a CSV file. Importing this registers its gin names.

A `Table` (`table`) turns a file's cells (`csv_file`) into features, a target and three splits. It
asks `columns` which columns only name rows, and which rows are copies that must share a split.
`TabularTask` (`task`) trains a `TabularModel` (`model`) on it. That model scales numbers and looks
up words itself, so its export takes raw columns.
"""

from tasks.tabular.table import Table
from tasks.tabular.task import TabularTask

__all__ = ["Table", "TabularTask"]
