"""Gives each worker other examples, if the user's pipeline gives them all the same."""

import dataclasses
import logging
from typing import Any

import tensorflow as tf

from controller.cluster.workers import Workers
from controller.compat import graphs, tf_private
from controller.errors import ConfigError
from controller.fingerprints.data import DataFingerprint
from controller.task import InputContext

_log = logging.getLogger("epicycle")

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


class WatchedContext(InputContext):
    """Notes whether `build_inputs` asks which shard it is."""

    was_asked = False

    def __getattribute__(self, name: str) -> Any:
        if name == "shard_index":
            vars(self)["was_asked"] = True
        return super().__getattribute__(name)


def is_same_everywhere(
    inputs: Any, fingerprint: DataFingerprint, context: WatchedContext, workers: Workers
) -> bool:
    """Returns whether every worker would read the same batches. All workers must call it."""
    is_pipeline = isinstance(inputs, tf.data.Dataset)
    calls_python = not is_pipeline or graphs.ops_in(*tf_private.functions_in(inputs)) & _PYTHON_OPS
    # Python code may shard in a way that no fingerprint shows.
    may_shard_unseen = bool(calls_python and context.was_asked)
    own = dataclasses.asdict(fingerprint) | {"magnitudes": None, "column_sums": None}
    reports = workers.exchange([may_shard_unseen, own])
    return all(each == reports[0] and not each[0] for each in reports)


def dealt(inputs: Any, workers: Workers) -> tf.data.Dataset:
    """Returns this worker's share of the batches, which are dealt out in turn."""
    if not isinstance(inputs, tf.data.Dataset):
        raise ConfigError(
            "Every worker's PyDataset gives the same examples, so a global batch would be made of "
            "copies. Give each its own part, by context.shard_index and context.num_shards."
        )
    if workers.is_chief:
        _log.info(
            "The training pipeline does not shard itself, so its batches are dealt out to the "
            "workers. Each reads them all. To save that work, shard it by context.shard_index."
        )
    # Repeated first, so that no worker comes to the next epoch before the others.
    return inputs.repeat().shard(workers.count, workers.index)
