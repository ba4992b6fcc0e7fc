"""Classes or numbers from the columns of a table. Importing this registers its gin names.

`reading` gives a file's cells as text: `csv_file` splits the rows, and `layout` finds the header
and the data among them. A `Schema` (`schema`) says what kind each column is, and turns the cells of
any file into features and labels, with `parsing` and `numerals`. A `Table` (`table`) has the
settings and the three splits. It asks `columns` which columns only name rows, and which rows are
copies that must share a split.

`TabularTask` (`task`) trains a `TabularModel` (`model`) on it. That model scales numbers and looks
up words itself, so its export takes raw columns.
"""

from tasks.tabular.table import Table
from tasks.tabular.task import TabularTask

__all__ = ["Table", "TabularTask"]
