"""The number of threads that share one op. It decides the order of sums, and so the last bits."""

import logging
import os

import tensorflow as tf

from controller.compat import tf_private

_log = logging.getLogger("epicycle")


def count() -> int:
    """Returns the number of threads, worked out as TensorFlow does."""
    if chosen := tf.config.threading.get_intra_op_parallelism_threads():
        return int(chosen)
    given = os.environ.get("TF_NUM_INTRAOP_THREADS", "").strip()
    if given.isdecimal() and int(given):
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def warn_if_not(began_with: int) -> None:
    """Warns if the number is no longer the one that the run began with."""
    if count() != began_with:
        _log.warning(
            "This run began with %d threads an op, and now has %d, so the last bits of its weights "
            "may differ from an unbroken run's. To keep them, set TF_NUM_INTRAOP_THREADS=%d.",
            began_with,
            count(),
            began_with,
        )


def set_if_possible(wanted: int) -> None:
    """Sets the number, unless TensorFlow has started and so has fixed it."""
    if wanted != count() and not tf_private.has_started():
        tf.config.threading.set_intra_op_parallelism_threads(wanted)
