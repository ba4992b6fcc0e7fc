"""Gives a variable that begins to train late the bias correction of a new optimizer.

Adam and its kin correct their averages by the optimizer's one count of steps. A variable that thaws
has averages of zero when that count is high, so its first updates would be several times too large.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import tensorflow as tf

from controller.compat import keras_compat, optimizers_private
from controller.compat.variables import handles_of
from controller.types import Optimizer

# An optimizer with one of these attributes corrects for bias.
_DECAY_RATES = ("beta_2", "beta_2_decay", "adam_beta_2")
_NADAM_TERMS = 256  # By then their product is zero in float32.


@contextlib.contextmanager
def counting_from(
    first_steps: Mapping[int, int],
    optimizers: Iterable[Optimizer],
    steps_taken: Callable[[Optimizer], tf.Tensor],
) -> Iterator[None]:
    """Makes a step that is traced within it count each late variable's updates from its first.

    Args:
      first_steps: By the id of its handle, the step after which each late variable first trains.
      steps_taken: Takes an optimizer, and returns how many steps the run took before this one.
    """

    def age_of(optimizer: Optimizer, variable: tf.Variable) -> tf.Tensor | None:
        """Returns how many updates a late variable has had, or None for any other."""
        handles = handles_of([variable]) & first_steps.keys()
        if not handles:
            return None
        return tf.maximum(steps_taken(optimizer) - first_steps[handles.pop()], 0)

    with contextlib.ExitStack() as cleanup:
        for optimizer in keras_compat.distinct_parts(optimizers):
            if first_steps and any(hasattr(optimizer, name) for name in _DECAY_RATES):
                ages = functools.partial(age_of, optimizer)
                product = functools.partial(_nadam_product, optimizer)
                cleanup.enter_context(optimizers_private.updating_by_age(optimizer, ages, product))
        yield


def _nadam_product(optimizer: Optimizer, age: tf.Tensor, decay: float) -> tf.Tensor:
    """Returns the product of the first `age` momentum rates, of which Nadam keeps only one."""
    steps = tf.range(1, _NADAM_TERMS + 1, dtype=tf.float32)
    rates = tf.cast(optimizer.beta_1, tf.float32) * (1 - 0.5 * 0.96 ** (decay * steps))
    return tf.reduce_prod(tf.where(steps <= tf.cast(age, tf.float32), rates, 1.0))
