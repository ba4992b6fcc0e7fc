"""Has XLA compute each new weight from a copy of the old one, several numbers at a time.

Its CPU kernels take one number at a time where their output is also an input. For Adam's square
root and division that costs three times what the copy does.
"""

import re
from collections.abc import Callable

import tensorflow as tf

from controller.compat import graphs
from controller.types import Batch, ConcreteFunction

_ROOT_OPS = re.compile("Sqrt|Rsqrt|ResourceApply(Ada|.*RMSProp)")
_SIZES = range(1 << 11, 1 << 20)  # A smaller weight does not repay a copy. A larger takes room.


def with_copies_of_weights(
    step: ConcreteFunction, count: tf.Variable
) -> Callable[[Batch], tuple[tf.Tensor, ...]]:
    """Returns a step with the same results, for which XLA copies the weights that repay it.

    Args:
      step: Its first result is the loss.
      count: Any variable that is never negative.
    """
    weights = _worth_copying(step)
    if not weights:
        return step

    def take_step(batch: Batch) -> tuple[tf.Tensor, ...]:
        # A use that need not come before the update keeps the old value beside the new.
        of_old = sum(tf.cast(tf.reshape(weight, [-1])[0], tf.float64) for weight in weights)
        loss, *others = step(batch)
        loss = tf.where(count >= 0, loss, of_old)  # This is always the loss, but XLA cannot tell.
        return loss, *others

    return take_step


def _worth_copying(step: ConcreteFunction) -> list[tf.Variable]:
    """Returns the updated variables of a middling size, if the step takes a root of their shape."""
    roots = (op for op in step.graph.get_operations() if _ROOT_OPS.match(op.type))
    shapes = {tuple(tensor.shape) for op in roots for tensor in op.inputs if tensor.shape.rank}
    updated_whole, _ = graphs.variables_updated(step)
    return [
        variable
        for variable in updated_whole
        if graphs.count_elements(variable) in _SIZES and tuple(variable.shape) in shapes
    ]
