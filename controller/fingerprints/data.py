"""What a run records of one split, and how two such records compare. It needs no TensorFlow."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from controller.support.generators import MAX_TYPED_SEED

# A sum over all rows moves by less than this share when each of them is rounded another way.
_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class DataFingerprint:
    """Digests of a split. Only `orders` and `cut` depend on the order of its examples.

    Attributes:
      size: The number of examples, if they could be found.
      examples: Covers every feature with its label.
      features, labels: Each covers that part alone.
      orders: Digests of how the first rows rank in some columns.
      exact_parts: Covers all that is no float, and so cannot have been rounded.
      magnitudes: Two sums for each array of floats.
      sample: The keys of a few examples' features.
      columns: A digest for each feature that has a name.
      column_sums: For features that are one matrix, the sum of the magnitudes in each column.
      shuffle_seeds: Those of a pipeline's shuffles.
      preparation: Covers the maps, stages or Python code between the examples and the model.
      part: For a pipeline that takes a part of its examples, its filters and the counts that it
        takes and skips.
      cut: For such a pipeline, the order from which it takes them.
    """

    size: int | None
    examples: str
    features: str
    labels: str
    orders: Sequence[str]
    exact_parts: str
    magnitudes: Sequence[float] = ()
    sample: Sequence[str] = ()
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    column_sums: Sequence[float] = ()
    shuffle_seeds: Sequence[int] = ()
    preparation: str = ""
    part: str | None = None
    cut: str | None = None

    def has_same_examples(self, other: "DataFingerprint") -> bool:
        """Returns whether the examples are the same, in any order and apart from rounding."""
        return self.examples == other.examples or self._differs_by_rounding(other)

    def has_same_order(self, other: "DataFingerprint") -> bool:
        """Returns whether the rows may stand as they did, however their columns were edited."""
        if not (self.orders and other.orders):
            return True
        return not set(self.orders).isdisjoint(other.orders)

    def has_other_typed_seed(self, other: "DataFingerprint") -> bool:
        """Returns whether a shuffle has another seed, where a person chose both of them."""
        pairs = zip(self.shuffle_seeds, other.shuffle_seeds, strict=False)
        return any(0 <= min(pair) < max(pair) < MAX_TYPED_SEED for pair in pairs)

    def moved_columns(self, earlier: "DataFingerprint") -> dict[int, int]:
        """Returns the new place of each column of a matrix that has the same ones as before."""
        now = self.column_sums
        then = earlier.column_sums
        if len(now) != len(then):
            return {}
        moves = dict(zip(_argsort(then), _argsort(now), strict=True))
        if not all(_is_close(then[old], now[new]) for old, new in moves.items()):
            return {}
        return {old: moves[old] for old in sorted(moves) if not _is_close(then[old], now[old])}

    def describe_change(self, earlier: "DataFingerprint") -> str:
        """Returns a clause that says how the examples differ, given that they do."""
        if self.size and earlier.size and self.size != earlier.size:
            return f"it had {earlier.size:,} examples, and now has {self.size:,}"
        if self.features == earlier.features:
            return "its labels have changed"
        if self.labels == earlier.labels:
            return "its features have changed"
        return "its examples have changed"

    def renamed_columns(self, earlier: "DataFingerprint") -> dict[str, str]:
        """Returns the new name of each feature that has one, by its old name."""
        moved = {
            name: digest
            for name, digest in self.columns.items()
            if earlier.columns.get(name) != digest
        }
        names_by_digest = {digest: name for name, digest in moved.items()}
        return {
            name: names_by_digest[digest]
            for name, digest in earlier.columns.items()
            if digest in names_by_digest and self.columns.get(name) != digest
        }

    def _differs_by_rounding(self, other: "DataFingerprint") -> bool:
        """Returns whether the only difference is that floats were rounded another way.

        Rounding moves most rows a little. An edit too small for the sums leaves most rows alone.
        """
        if self.exact_parts != other.exact_parts or len(self.magnitudes) != len(other.magnitudes):
            return False
        unchanged_count = len(set(self.sample) & set(other.sample))
        if not self.sample or 2 * unchanged_count > len(self.sample):
            return False
        return all(map(_is_close, self.magnitudes, other.magnitudes))


def _argsort(values: Sequence[float]) -> list[int]:
    return sorted(range(len(values)), key=values.__getitem__)


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING)
