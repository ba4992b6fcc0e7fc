"""Classes or numbers from the columns of a CSV file. Importing this registers its gin names."""

from tasks.tabular.table import Table
from tasks.tabular.task import TabularTask

__all__ = ["Table", "TabularTask"]
