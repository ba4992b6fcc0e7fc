"""Chooses how the runtime prepares a traced function: oneDNN's kernels, and Grappler's passes."""

import tensorflow as tf

from controller.cluster import devices
from controller.compat import functions_private, graphs
from controller.engine.kernels.choice import Kernels
from controller.types import ConcreteFunction

# oneDNN's kernels for other ops, such as softmax and batch norm, gain a step little.
_QUICKER_IN_ONEDNN = frozenset(
    {
        "BatchMatMulV2",
        "Conv2D",
        "Conv2DBackpropFilter",
        "Conv2DBackpropInput",
        "Conv3D",
        "Conv3DBackpropFilterV2",
        "Conv3DBackpropInputV2",
        "DepthwiseConv2dNative",
        "DepthwiseConv2dNativeBackpropFilter",
        "DepthwiseConv2dNativeBackpropInput",
        "MatMul",
    }
)


# TensorFlow makes a dozen passes twice. On a heavy step, these five made once leave it as quick,
# in little more than half the time.
_PASSES_THAT_PAY = ("function", "constfold", "arithmetic", "remap", "dependency")
# The work of a step is counted in multiplications, of which two cores make 2^30 in about 30 ms.
_HEAVY_WORK = 1 << 30
_WORK_OF_A_VARIABLE = 1 << 19  # It takes several ops, however small it is.


def is_heavy(step: ConcreteFunction, batch_size: int) -> bool:
    """Returns whether a step takes so long that the overhead of calling it does not matter."""
    work = sum(graphs.multiplications_in(step, batch_size))
    work += _WORK_OF_A_VARIABLE * len(step.variables)
    return work >= _HEAVY_WORK


def tuned(
    function: ConcreteFunction, kernels: Kernels, *, is_heavy: bool = False
) -> ConcreteFunction:
    """Returns the function as it is best called from Python. Within a graph it is unchanged."""
    if kernels is Kernels.STOCK or not devices.is_on_cpu():
        return function
    # Where oneDNN is on already, TensorFlow makes the same change itself.
    needs_onednn = kernels is Kernels.ONEDNN and not functions_private.is_onednn_on()
    return functions_private.variant(
        function,
        passes=_PASSES_THAT_PAY if is_heavy and not _has_user_set_grappler() else None,
        onednn_ops=_QUICKER_IN_ONEDNN if needs_onednn else (),
    )


def _has_user_set_grappler() -> bool:
    """Returns whether `tf.config.optimizer` has settings, which a list of passes would overrule."""
    options = tf.config.optimizer.get_experimental_options()
    return any(value or not name.startswith("disable_") for name, value in options.items())
