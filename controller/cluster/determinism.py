"""TensorFlow's switch for kernels that give the same bits each time. It is one for the process."""

import logging

import tensorflow as tf

from controller.compat import tf_private

_log = logging.getLogger("epicycle")

_is_ours = False  # Whether an Experiment turned it on, and not the program.


def set_to(is_wanted: bool) -> None:
    global _is_ours
    if is_wanted and not tf_private.is_deterministic():
        tf.config.experimental.enable_op_determinism()
        _is_ours = True
    elif _is_ours and not is_wanted:
        tf_private.disable_determinism()
        _is_ours = False


def warn_if_off() -> None:
    if not tf_private.is_deterministic():
        _log.warning(
            "A GPU's kernels vary in their last bits, so the weights will differ from run to run, "
            "and after a restart from an unbroken run's. Experiment.deterministic = True makes "
            "them repeat, at some cost in speed."
        )
