"""Applies the functions given to `Source.map`, which take one example, to a whole batch."""

import functools
import inspect
from collections.abc import Callable, Sequence

import tensorflow as tf

from controller.errors import ConfigError
from controller.exact import functions
from controller.exact.identities import DrawNumbers
from controller.support import tf_errors
from controller.types import Batch, ConcreteFunction, Nest

MapFunction = Callable[..., Nest]

_SEED_STRIDE = 1 << 33  # It exceeds every Experiment.seed, so each `map` has seeds of its own.
_KEY_STRIDE = 0x5851F42D4C957F2D  # Being large and odd, it keeps the keys of two seeds apart.
_PARAMETERS_BY_PART_COUNT = {
    1: "example, seed",
    2: "features, labels, seed",
    3: "features, labels, weights, seed",
}


def trace(transforms: Sequence[MapFunction], batch: Batch) -> ConcreteFunction:
    """Returns a function of (example, seed) that passes one row of `batch` through them all."""

    def apply(example: Nest, seed: tf.Tensor) -> Nest:
        for number, function in enumerate(transforms, 1):
            arguments = example if isinstance(example, tuple) else (example,)
            own_seed = seed + tf.constant([number * _SEED_STRIDE, 0], tf.int64)
            try:
                example = function(*arguments, own_seed)
            except TypeError:
                _require_parameters(function, len(arguments))
                raise
        return tf.nest.map_structure(tf.convert_to_tensor, example)

    spec = tf.nest.map_structure(lambda rows: tf.TensorSpec(rows.shape[1:], rows.dtype), batch)
    return tf.function(apply).get_concrete_function(spec, tf.TensorSpec([2], tf.int64))


def drawing_from_the_seed(transform: ConcreteFunction) -> ConcreteFunction:
    """Returns a result of `trace` in which all that is random follows from the example's seed."""
    if not functions.draws(transform):
        return transform

    def apply(example: Nest, seed: tf.Tensor) -> Nest:
        key = seed[0] * _KEY_STRIDE + seed[1]
        outputs = functions.run(transform, [*tf.nest.flatten(example), seed], key, DrawNumbers())
        return tf.nest.pack_sequence_as(transform.structured_outputs, outputs)

    specs, _ = transform.structured_input_signature
    return tf.function(apply, autograph=False).get_concrete_function(*specs)


def apply_in_graph(transform: ConcreteFunction, batch: Batch, seeds: tf.Tensor) -> Batch:
    """Transforms every example in one op, which takes half as long as the loop of `tf.map_fn`."""
    leaves = tf.nest.flatten(transform.structured_outputs)
    stacked = tf.raw_ops.MapDefun(
        arguments=[*tf.nest.flatten(batch), seeds],
        captured_inputs=transform.captured_inputs,
        output_types=[leaf.dtype for leaf in leaves],
        output_shapes=[leaf.shape for leaf in leaves],
        f=transform,
    )
    return tf.nest.pack_sequence_as(transform.structured_outputs, stacked)


def apply_eagerly(
    transform: ConcreteFunction,
    batch: Batch,
    seeds: tf.Tensor,
    *,
    indices: tf.Tensor,
    describe: Callable[[int], str],
) -> Batch:
    """Transforms the examples one by one, so that an error can name the one that failed.

    Args:
      indices: Where each row of the batch stands in its source.
      describe: Names the example at such an index.
    """
    examples = []
    for row, index in enumerate(indices.numpy()):
        example = tf.nest.map_structure(functools.partial(tf.gather, indices=row), batch)
        try:
            examples.append(transform(example, seeds[row]))
        except tf.errors.InvalidArgumentError as error:
            cause = tf_errors.cause_in_map(error)
            raise ConfigError(f"Cannot read {describe(index)}: {cause}") from error
        expected = _shapes_of(examples[0])
        found = _shapes_of(examples[-1])
        if expected != found:
            raise ConfigError(
                f"A batch needs examples of one shape, but {describe(index)} has "
                f"{found} where another has {expected}. Resize or pad them in `map`."
            )
    return tf.nest.map_structure(lambda *rows: tf.stack(rows), *examples)


def _shapes_of(example: Nest) -> list[tf.TensorShape]:
    return [leaf.shape for leaf in tf.nest.flatten(example)]


@tf.autograph.experimental.do_not_convert
def _require_parameters(function: MapFunction, part_count: int) -> None:
    """Raises a ConfigError unless `function` takes the parts of an example, and a seed."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(part_count + 1))
    except TypeError as error:
        wanted = _PARAMETERS_BY_PART_COUNT.get(part_count, "*example, seed")
        raise ConfigError(
            f"The function given to this source's map must take ({wanted}): {error}."
        ) from error
