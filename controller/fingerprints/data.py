"""What a run records of one split, and how two such records compare. It needs no TensorFlow."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

# A sum over all rows moves by less than this share when each of them is rounded another way.
_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class DataFingerprint:
    """Digests of a split. Only `label_order` and `cut` depend on the order of its examples.

    Attributes:
      size: The number of examples, if they could be found.
      examples: Covers every feature with its label.
      features, labels: Each covers that part alone.
      exact_parts: Covers all that is no float, and so cannot have been rounded.
      magnitudes: Two sums for each array of floats.
      sample: The keys of a few examples' features.
      columns: A digest for each feature that has a name.
      preparation: Covers the maps, stages or Python code between the examples and the model.
      part: For a pipeline that takes a part of its examples, the counts that it takes and skips.
      cut: For such a pipeline, the order from which it takes them.
    """

    size: int | None
    examples: str
    features: str
    labels: str
    label_order: str
    exact_parts: str
    magnitudes: Sequence[float] = ()
    sample: Sequence[str] = ()
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    preparation: str = ""
    part: str | None = None
    cut: str | None = None

    def has_same_examples(self, other: "DataFingerprint") -> bool:
        return self.examples == other.examples or self._differs_by_rounding(other)

    def describe_change(self, earlier: "DataFingerprint") -> str:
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
        """Rounding moves most rows a little. An edit too small for the sums leaves most alone."""
        if self.exact_parts != other.exact_parts or len(self.magnitudes) != len(other.magnitudes):
            return False
        if not self.sample or 2 * len(set(self.sample) & set(other.sample)) > len(self.sample):
            return False
        return all(
            math.isclose(ours, theirs, rel_tol=_ROUNDING)
            for ours, theirs in zip(self.magnitudes, other.magnitudes, strict=True)
        )
