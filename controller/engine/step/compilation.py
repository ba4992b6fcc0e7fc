"""Decides whether XLA compiles the training step: from its graph, never from a timing."""

import enum
import re
from collections.abc import Callable

import tensorflow as tf

from controller.cluster import devices
from controller.compat import draws, graphs, lookups, tf_private
from controller.support import native_logs, tf_errors
from controller.types import Batch, BatchSpec, ConcreteFunction, Nest

# On a CPU, XLA's kernels for these are slower than TensorFlow's, or skip their checks.
_UNSUITED_OPS = re.compile("Conv|Pool|Resize|RNN|LSTM|GRU|TopK|Unique|Assert|CheckNum")
_CHECKING_OPS = re.compile("Assert|CheckNum")
_SHAPES_VARY = "the examples vary in shape"
# Beyond these a step's time goes into arithmetic, and no longer into the overhead that XLA removes.
_MAX_WEIGHTS = 1 << 20
_MAX_MULTIPLICATIONS = 1 << 31
_MAX_RECURRENT_MULTIPLICATIONS = 1 << 23  # In one time step. XLA falls behind sooner there.
_MAX_TABLE_WEIGHTS = 1 << 24  # A step touches only a few rows of a table.
_MAX_VARIABLES = 1000  # Slots count too. The time to compile grows faster than their number.


class Mode(enum.StrEnum):
    """How much of the training XLA compiles into one program.

    Each mode gives its own last bits, so a run keeps the one that it started with.
    """

    OFF = "off"
    STEP = "step"
    BLOCK = "block"  # Many steps in one call, which cannot be stopped part way.
    GRADIENTS = "gradients"  # Each replica's, with the update left outside.


def why_unsuited(step: ConcreteFunction, batch_spec: BatchSpec, batch_size: int) -> str | None:
    """Returns why XLA may not help, or None for a small dense step on a CPU, where it does."""
    if not devices.is_on_cpu():
        return "this process has an accelerator, and trains without it"
    unsuited_ops = set(filter(_UNSUITED_OPS.search, graphs.ops_in(step)))
    unsuited_ops.update(lookups.unchecked_in(step))
    if unsuited_ops:
        return f"the step has {min(unsuited_ops)}, which is better run without it"
    if _vary_in_shape(batch_spec):
        return _SHAPES_VARY
    if _is_large(step, batch_size):
        return "the step is large"
    return None


def why_unsuited_on_gpu(step: ConcreteFunction, batch_spec: BatchSpec) -> str | None:
    """Returns why the step is better run without XLA on a GPU, or None.

    Keras compiles on a GPU too, unless one of the first two reasons holds.
    """
    if tf_private.is_deterministic():
        return "it has no deterministic form of some kernels"
    ops = graphs.ops_in(step)
    if graphs.has_recurrence(step) or any("RNN" in op for op in ops):
        return "recurrent layers would lose cuDNN's kernels"
    if checking := sorted(filter(_CHECKING_OPS.search, ops)):
        return f"it would skip the step's {checking[0]}"
    return _SHAPES_VARY if _vary_in_shape(batch_spec) else None


def why_uncompilable(step: ConcreteFunction, sample: Batch) -> str | None:
    """Returns why XLA cannot compile the step for batches like `sample`, or None if it can."""
    if any("Summary" in op for op in graphs.ops_in(step)):
        return "the step writes summaries"
    if draws.has_fixed_draws(step):
        return "the step draws from a fixed seed, and it would draw other numbers"
    if not all(_is_dense_number(leaf) for leaf in tf.nest.flatten(sample)):
        return "the examples are not all dense numbers"

    # In a loop, a shape that depends on the data fails. Alone, it would compile for every batch.
    @compiled
    def loop(batches: Nest, count: tf.Tensor) -> tf.Tensor:
        def run(index: tf.Tensor) -> list[tf.Tensor]:
            step(tf.nest.map_structure(lambda rows: rows[index], batches))
            return [index + 1]

        return tf.while_loop(lambda index: index < count, run, [0])

    twice = tf.nest.map_structure(lambda leaf: tf.stack([leaf, leaf]), sample)
    try:
        loop.experimental_get_compiler_ir(twice, tf.constant(2))(stage="hlo_serialized")
    except (ValueError, TypeError, tf.errors.OpError) as error:
        return tf_errors.why_xla_refused(error)
    return None


def skip_announcement() -> None:
    """Hides the line that XLA prints on its first compilation, whatever the log level."""
    with native_logs.held_back():
        _negate(tf.constant(0.0))


def compiled(function: Callable[..., Nest]) -> tf.types.experimental.PolymorphicFunction:
    """Returns a `tf.function` that XLA compiles."""
    return tf.function(lambda *arguments: function(*arguments), jit_compile=True, autograph=False)


def _is_large(step: ConcreteFunction, batch_size: int) -> bool:
    whole, by_row = graphs.variables_updated(step)
    own, called = graphs.multiplications_in(step, batch_size)
    return (
        graphs.count_elements(*whole) > _MAX_WEIGHTS
        or graphs.count_elements(*by_row) > _MAX_TABLE_WEIGHTS
        or len(step.variables) > _MAX_VARIABLES
        or own + called > _MAX_MULTIPLICATIONS
        or (called > _MAX_RECURRENT_MULTIPLICATIONS and graphs.has_recurrence(step))
    )


def _vary_in_shape(batch_spec: BatchSpec) -> bool:
    return not all(
        isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined()
        for spec in tf.nest.flatten(batch_spec)
    )


def _is_dense_number(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string


_negate = compiled(tf.negative)
