"""Has an op that draws from a key for each of TensorFlow's random ops that keeps a state."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from controller.compat import draws_private
from controller.exact import candidate_classes

_PHILOX = tf.random.Algorithm.PHILOX.value
_BOX_SETTINGS = (
    "aspect_ratio_range",
    "area_range",
    "max_attempts",
    "use_image_if_no_bounding_boxes",
)


@dataclasses.dataclass(frozen=True)
class Draw:
    """Says which random numbers an op gets. Any two that differ are independent.

    Attributes:
      key: One unsigned 64-bit integer, in a vector.
      number: Tells apart the draws from one key.
    """

    key: tf.Tensor
    number: int = 0

    @property
    def arguments(self) -> dict[str, tf.Tensor | int]:
        """What most stateless ops take. They count up in the counter's first half."""
        counter = tf.constant([0, self.number], tf.uint64)
        return {"key": self.key, "counter": counter, "alg": _PHILOX}

    def integers(self, count: int, dtype: tf.DType = tf.int64) -> tf.Tensor:
        """Returns random integers of the whole range, as a seed or a generator's state."""
        shape = tf.constant([count])
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=shape, dtype=dtype, **self.arguments
        )


def as_key(number: tf.Tensor) -> tf.Tensor:
    """Returns the key that a random integer stands for."""
    return tf.cast(tf.reshape(number, [1]), tf.uint64)


def derived_key(key: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Returns a key for one pass of a loop, or for one element of a dataset in a function."""
    counter = tf.cast(tf.stack([tf.cast(index, tf.int64), -1]), tf.uint64)
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[1], key=key, counter=counter, alg=_PHILOX, dtype=tf.uint64
    )


def _of_shape(op: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda draw, shape, dtype, **_: op(shape=shape, dtype=dtype, **draw.arguments)


def _integers(
    draw: Draw, shape: tf.Tensor, minval: tf.Tensor, maxval: tf.Tensor, **_: object
) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformIntV2(
        shape=shape, minval=minval, maxval=maxval, **draw.arguments
    )


def _shuffled(draw: Draw, value: tf.Tensor, **_: object) -> tf.Tensor:
    return tf.raw_ops.StatelessShuffle(value=value, **draw.arguments)


def _categorical(
    draw: Draw,
    logits: tf.Tensor,
    num_samples: tf.Tensor,
    output_dtype: tf.DType | None = None,
    **_: object,
) -> tf.Tensor:
    return tf.raw_ops.StatelessMultinomial(
        logits=logits,
        num_samples=num_samples,
        seed=draw.integers(2),
        output_dtype=output_dtype or tf.int64,
    )


def _gamma(draw: Draw, shape: tf.Tensor, alpha: tf.Tensor, **_: object) -> tf.Tensor:
    whole_shape = _samples_of(alpha, shape)
    return tf.raw_ops.StatelessRandomGammaV2(shape=whole_shape, seed=draw.integers(2), alpha=alpha)


def _poisson(
    draw: Draw, shape: tf.Tensor, rate: tf.Tensor, dtype: tf.DType = tf.int64, **_: object
) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomPoisson(
        shape=_samples_of(rate, shape), seed=draw.integers(2), lam=rate, dtype=dtype
    )


def _truncated_normal(
    draw: Draw,
    shape: tf.Tensor,
    means: tf.Tensor,
    stdevs: tf.Tensor,
    minvals: tf.Tensor,
    maxvals: tf.Tensor,
    **_: object,
) -> tf.Tensor:
    """Draws with parameters for each row. The stateless op has them for each column."""
    transposed = tf.raw_ops.StatelessParameterizedTruncatedNormal(
        shape=tf.reverse(shape, [0]),
        seed=draw.integers(2),
        means=means,
        stddevs=stdevs,
        minvals=minvals,
        maxvals=maxvals,
    )
    return tf.transpose(transposed)


def _samples_of(parameters: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Returns the shape of `shape` samples for each of a distribution's parameters."""
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameters)], axis=0)


def _box(
    draw: Draw,
    image_size: tf.Tensor,
    bounding_boxes: tf.Tensor,
    min_object_covered: tf.Tensor | float = 0.1,
    **settings: object,
) -> Sequence[tf.Tensor]:
    return tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=image_size,
        bounding_boxes=bounding_boxes,
        min_object_covered=min_object_covered,
        seed=draw.integers(2),
        **{name: settings[name] for name in _BOX_SETTINGS if name in settings},
    )


class _Candidates(NamedTuple):
    """What a candidate sampler returns."""

    sampled_candidates: tf.Tensor
    true_expected_count: tf.Tensor
    sampled_expected_count: tf.Tensor


def _candidates(
    classes_for: Callable[..., candidate_classes.Classes],
    draw: Draw,
    true_classes: tf.Tensor,
    num_sampled: int,
    unique: bool,
    range_max: int,
    **settings: object,
) -> _Candidates:
    """Samples classes for `nce_loss` and its like, by the formulas of TensorFlow's samplers."""
    distribution = classes_for(range_max, **settings)
    if unique and num_sampled > distribution.possible:
        raise ValueError(
            f"Cannot sample {num_sampled} different classes out of {distribution.possible}."
        )

    def sample(tries: tf.Tensor) -> tf.Tensor:
        arguments = Draw(derived_key(draw.key, tries), draw.number).arguments
        shares = tf.raw_ops.StatelessRandomUniformV2(
            shape=[num_sampled], dtype=tf.float64, **arguments
        )
        return tf.cast(distribution.at_shares(shares), tf.int64) % range_max

    def expected_count(classes: tf.Tensor) -> tf.Tensor:
        chance = distribution.chances_of(classes)
        of_coming_up = -tf.math.expm1(tf.cast(tries, tf.float64) * tf.math.log1p(-chance))
        return tf.cast(
            tf.where(tries == num_sampled, chance * num_sampled, of_coming_up), tf.float32
        )

    tries = tf.constant(num_sampled)
    sampled, tries = _all_different(sample, num_sampled) if unique else (sample(tries), tries)
    return _Candidates(sampled, expected_count(true_classes), expected_count(sampled))


def _all_different(
    sample: Callable[[tf.Tensor], tf.Tensor], count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the first `count` different values that `sample` gives, and the tries it took."""

    def sample_more(found: tf.Tensor, tries: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        values, places = tf.unique(tf.concat([found, sample(tries)], axis=0))
        is_last = tf.concat([places[:-1] == count - 1, [True]], axis=0)
        used = tf.cast(tf.where(is_last)[0, 0], tf.int32) + 1 - tf.size(found)
        return values[:count], tries + used

    found, tries = tf.while_loop(
        lambda found, _: tf.size(found) < count,
        sample_more,
        (tf.zeros([0], tf.int64), tf.constant(0)),
        shape_invariants=(tf.TensorShape([None]), tf.TensorShape([])),
    )
    # From `ensure_shape`, Grappler would conclude that the loop has nothing to do.
    return tf.gather(found, tf.range(count)), tries


# Each takes a Draw, and then the stateful op's inputs and attributes by their names.
EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "FixedUnigramCandidateSampler": functools.partial(_candidates, candidate_classes.unigram),
    "LogUniformCandidateSampler": functools.partial(_candidates, candidate_classes.log_uniform),
    "Multinomial": _categorical,
    "ParameterizedTruncatedNormal": _truncated_normal,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "RandomShuffle": _shuffled,
    "RandomStandardNormal": _of_shape(tf.raw_ops.StatelessRandomNormalV2),
    "RandomUniform": _of_shape(tf.raw_ops.StatelessRandomUniformV2),
    "RandomUniformInt": _integers,
    "SampleDistortedBoundingBox": _box,
    "SampleDistortedBoundingBoxV2": _box,
    "TruncatedNormal": _of_shape(tf.raw_ops.StatelessTruncatedNormalV2),
    "UniformCandidateSampler": functools.partial(_candidates, candidate_classes.uniform),
}


def handlers(draw_for_op: Callable[[int, int], Draw | None]) -> dict[str, Callable[..., Any]]:
    """Returns a handler for each stateful op, which makes its equivalent instead.

    Args:
      draw_for_op: Takes an op's two seeds. It returns None to leave the op as it is.
    """

    def make(op_type: str, usual: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        given = draws_private.by_name(op_type, *args, **kwargs)
        draw = draw_for_op(given.get("seed") or 0, given.get("seed2") or 0)
        return usual(*args, **kwargs) if draw is None else EQUIVALENTS[op_type](draw, **given)

    return {op_type: functools.partial(make, op_type) for op_type in EQUIVALENTS}
