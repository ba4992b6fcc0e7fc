"""Chooses how the runtime prepares a traced function: oneDNN's kernels, and Grappler's passes."""

import os

from controller.compat import functions_private, graphs
from controller.engine.kernels import choice
from controller.engine.kernels.choice import Kernels
from controller.types import ConcreteFunction

# oneDNN's kernels for matrix products, softmax and the like are no quicker than TensorFlow's.
_CONVOLUTIONS = frozenset(
    {
        "Conv2D",
        "Conv2DBackpropFilter",
        "Conv2DBackpropInput",
        "Conv3D",
        "Conv3DBackpropFilterV2",
        "Conv3DBackpropInputV2",
        "DepthwiseConv2dNative",
        "DepthwiseConv2dNativeBackpropFilter",
        "DepthwiseConv2dNativeBackpropInput",
    }
)


# The work of a step is counted in multiplications, of which two cores make 2^30 in about 30 ms.
_HEAVY_WORK = 1 << 30
_WORK_OF_A_VARIABLE = 1 << 19  # It takes several ops, however small it is.


def is_heavy(step: ConcreteFunction, batch_size: int) -> bool:
    """Returns whether a step takes so long that the overhead of calling it does not matter."""
    work = sum(graphs.multiplications_in(step, batch_size))
    work += _WORK_OF_A_VARIABLE * len(step.variables)
    return work >= _HEAVY_WORK


def tuned(function: ConcreteFunction, kernels: Kernels) -> ConcreteFunction:
    """Returns the function as it is best called from Python. Within a graph it is unchanged."""
    if kernels is Kernels.STOCK or not choice.is_on_cpu():
        return function
    # Where oneDNN is on already, TensorFlow makes the same change itself.
    needs_onednn = kernels is Kernels.ONEDNN and not functions_private.is_onednn_on()
    text = os.environ.get("PASSES")
    return functions_private.variant(
        function,
        passes=None if text is None else text.split(),
        onednn_ops=_CONVOLUTIONS if needs_onednn else (),
    )
