"""Tells whether runs of different formats were scored on the same examples.

Formats 1 and 2 recorded only a digest of a sample of the examples. Format 3 records that too, and
a digest of them all.
"""

import collections
from collections.abc import Sequence

# An evaluation's digest of a sample, and its digest of all the examples if it has one.
Digests = tuple[str | None, str | None]


def comparable_digests(evaluations: Sequence[Digests]) -> list[str | None]:
    """Returns one digest for each evaluation, which is equal for those on the same examples."""
    old_samples = {sample for sample, whole in evaluations if whole is None}
    wholes_by_sample = collections.defaultdict(set)
    for sample, whole in evaluations:
        if whole is not None:
            wholes_by_sample[sample].add(whole)

    digests = []
    for sample, whole in evaluations:
        is_sample_enough = sample in old_samples and len(wholes_by_sample[sample]) <= 1
        digests.append(sample if whole is None or is_sample_enough else whole)
    return digests
