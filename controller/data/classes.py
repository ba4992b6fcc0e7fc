"""A source's examples, grouped by class."""

import numpy as np

from controller.data.source import Source, describe
from controller.errors import ConfigError


class Classes:
    """The classes that have examples, numbered from 0 in order of id.

    Args:
      needed_by, setting: What to blame if the source has no classes.

    Attributes:
      ids: The id of each class, as the source's labels have it.
      sizes: The number of examples in each class.
    """

    def __init__(self, source: Source, needed_by: str, setting: str | None = None) -> None:
        if source.labels is None:
            raise ConfigError(
                f"{needed_by} needs a source whose examples have classes: integer labels in "
                "from_arrays or from_indexable, an integer label in from_parquet, or label_key in "
                "from_tfrecords.",
                setting=setting,
            )
        self._source = source
        self._members = np.argsort(source.labels, kind="stable")
        self.ids, self._starts, self.sizes = np.unique(
            source.labels[self._members], return_index=True, return_counts=True
        )

    def __len__(self) -> int:
        return len(self.ids)

    def member(self, classes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Returns the source's index of example number `ranks[i]` of each class `classes[i]`."""
        return self._members[self._starts[classes] + ranks]

    def name(self, number: int) -> str | int:
        """Returns a class's name, or its id if classes have no names."""
        names = self._source.class_names
        id_ = int(self.ids[number])
        return names[id_] if names else id_

    def describe(self, number: int) -> str:
        """Names a class and its first example, as the subject of a sentence."""
        first = describe(self._source, self._members[self._starts[number]])
        return f"class {self.name(number)!r}, which starts with {first},"
