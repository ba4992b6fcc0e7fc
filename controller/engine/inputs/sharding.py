"""Finds out whether the user's inputs would give every worker the same examples."""

import dataclasses
from typing import Any

from controller.cluster.workers import Workers
from controller.engine.inputs.base import Input
from controller.fingerprints.data import DataFingerprint
from controller.task import InputContext


class WatchedContext(InputContext):
    """Notes whether `build_inputs` asks which shard it is."""

    was_asked = False

    def __getattribute__(self, name: str) -> Any:
        if name == "shard_index":
            vars(self)["was_asked"] = True
        return super().__getattribute__(name)


def is_same_everywhere(
    inputs: Input, fingerprint: DataFingerprint, context: WatchedContext, workers: Workers
) -> bool:
    """Returns whether every worker would read the same batches. All workers must call it."""
    # Python code may shard in a way that no fingerprint shows.
    may_shard_unseen = inputs.calls_python and context.was_asked
    own = dataclasses.asdict(fingerprint) | {"magnitudes": None, "column_sums": None}
    reports = workers.exchange([may_shard_unseen, own])
    if any(may_shard for may_shard, _ in reports):
        return False
    return all(report == reports[0] for report in reports)
