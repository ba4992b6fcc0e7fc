"""Dynamic loss scaling, which keeps float16 gradients from underflowing.

The two Keras libraries each have one, but they disagree on whether a skipped update counts, and
both unscale too late for clipping and weight decay.
"""

import tensorflow as tf

_FIRST_SCALE = 2.0**15
_LARGEST_SCALE = 2.0**24
_STEPS_BEFORE_DOUBLING = 2000


class LossScale(tf.Module):
    """Halves the scale after a step that overflows, and doubles it after many that do not."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = tf.Variable(_FIRST_SCALE, trainable=False)
        self.good_steps = tf.Variable(0, dtype=tf.int64, trainable=False)

    def adapt(self, is_finite: tf.Tensor) -> tf.Tensor:
        """Adapts to whether this step's gradients are finite, and returns whether to apply them."""
        scale = self.scale.read_value()
        good_steps = tf.where(is_finite, self.good_steps + 1, tf.constant(0, tf.int64))
        growth = tf.where(good_steps < _STEPS_BEFORE_DOUBLING, 1.0, 2.0)
        factor = tf.where(is_finite, growth, 0.5)
        self.scale.assign(tf.clip_by_value(scale * factor, 1.0, _LARGEST_SCALE))
        self.good_steps.assign(good_steps % _STEPS_BEFORE_DOUBLING)
        # Gradients that overflow even unscaled have diverged, which must not be skipped for ever.
        return is_finite | (scale <= 1)
