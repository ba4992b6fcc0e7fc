"""Has XLA compute each new weight from a copy of the old one, several numbers at a time.

Its CPU kernels take one number at a time where their output is also an input. For Adam's square
root and division that costs three times what the copy does.
"""

import re
from typing import Any

import tensorflow as tf

from controller.compat import graphs

_ROOT_OPS = re.compile("Sqrt|Rsqrt|ResourceApply(Ada|.*RMSProp)")
_SIZES = range(1 << 11, 1 << 20)  # A smaller weight does not repay a copy. A larger takes room.


def with_copies_of_weights(step: Any, count: tf.Variable) -> Any:
    """`step` is a concrete function, whose first result is the loss. `count` is never negative."""
    roots = (op for op in step.graph.get_operations() if _ROOT_OPS.match(op.type))
    shapes = {tuple(each.shape) for op in roots for each in op.inputs if each.shape.rank}
    whole, _ = graphs.variables_updated(step)
    weights = [v for v in whole if graphs.count_elements(v) in _SIZES and tuple(v.shape) in shapes]

    def take_step(batch: Any) -> tuple[tf.Tensor, ...]:
        # A use that need not come before the update keeps the old value beside the new.
        of_old = sum(tf.cast(tf.reshape(each, [-1])[0], tf.float64) for each in weights)
        loss, *others = step(batch)
        return tf.where(count >= 0, loss, of_old), *others  # Always the loss, but XLA cannot tell.

    return take_step if weights else step
