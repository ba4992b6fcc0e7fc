"""Switches TensorFlow to kernels that give the same bits each time, for the whole process."""

import logging

import tensorflow as tf

from controller.cluster import devices
from controller.compat import tf_private

_log = logging.getLogger("epicycle")

_is_ours = False  # Whether an Experiment turned it on, and not the program.


def set_to(is_wanted: bool) -> None:
    """Turns determinism on or off, but leaves it on if the user's program turned it on."""
    global _is_ours
    if is_wanted and not tf_private.is_deterministic():
        tf.config.experimental.enable_op_determinism()
        _is_ours = True
    elif _is_ours and not is_wanted:
        tf_private.disable_determinism()
        _is_ours = False


def scatters_on_host() -> bool:
    """Returns whether a scatter copies its whole variable to the host and back, to keep order."""
    return tf_private.is_deterministic() and not devices.is_on_cpu()


def warn_if_off() -> None:
    """Warns that a GPU's results will vary, unless determinism is on."""
    if not tf_private.is_deterministic():
        _log.warning(
            "A GPU's kernels vary in their last bits, so the weights will differ from run to run, "
            "and after a restart from an unbroken run's. Experiment.deterministic = True makes "
            "them repeat, at some cost in speed."
        )
