"""The number of threads that share one op. It decides the order of sums, and so the last bits."""

import logging
import os

import tensorflow as tf

from controller.compat import tf_private

_log = logging.getLogger("epicycle")


def count() -> int:
    """As TensorFlow decides it."""
    chosen = tf.config.threading.get_intra_op_parallelism_threads()
    given = os.environ.get("TF_NUM_INTRAOP_THREADS", "").strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(chosen or (given.isdecimal() and int(given)) or cores or 1)


def warn_if_not(began_with: int) -> None:
    if count() != began_with:
        _log.warning(
            "This run began with %d threads an op, and now has %d, so the last bits of its weights "
            "may differ from an unbroken run's. To keep them, set TF_NUM_INTRAOP_THREADS=%d.",
            began_with,
            count(),
            began_with,
        )


def set_if_possible(wanted: int) -> None:
    if wanted != count() and not tf_private.has_started():
        tf.config.threading.set_intra_op_parallelism_threads(wanted)
