"""Decides whether XLA compiles the training step: from its graph, never from a timing."""

import enum
import re
from typing import Any

import tensorflow as tf

from controller.compat import draws, graphs, lookups, tf_private
from controller.support import checks, native_logs, tf_errors

# On a CPU, XLA's kernels for these are slower than TensorFlow's, or skip their checks.
_UNSUITED_OPS = re.compile("Conv|Pool|Resize|RNN|LSTM|GRU|TopK|Unique|Assert|CheckNum")
_CHECKING_OPS = re.compile("Assert|CheckNum")
_SHAPES_VARY = "the examples vary in shape"
# Beyond these a step's time goes into arithmetic, and no longer into the overhead that XLA removes.
_MAX_WEIGHTS = 1 << 20
_MAX_MULTIPLICATIONS = 1 << 31
_MAX_MULTIPLICATIONS_IN_A_TURN = 1 << 23  # Of recurrent layers, where XLA falls behind sooner.
_MAX_TABLE_WEIGHTS = 1 << 24  # Those of which a step touches a few rows.
_MAX_VARIABLES = 1000  # With slots. The time to compile grows faster than their number.


class Mode(enum.StrEnum):
    """Each gives its own last bits, so a run keeps the one that it started with."""

    OFF = "off"
    STEP = "step"
    BLOCK = "block"  # Many steps in one call, which cannot be stopped part way.
    GRADIENTS = "gradients"  # Each replica's, with the update left outside.


def checked(setting: Any) -> Any:
    if not isinstance(setting, bool) and setting != "auto":
        raise checks.reject("Experiment.jit_compile", setting, "'auto', True or False")
    return setting


def why_unsuited(step: Any, batch_spec: Any, batch_size: int) -> str | None:
    """None for a small dense step on a CPU, which is where XLA is known to help."""
    if not is_on_cpu():
        return "this process has an accelerator, and trains without it"
    if ops := sorted(
        {*filter(_UNSUITED_OPS.search, graphs.ops_in(step)), *lookups.unchecked_in(step)}
    ):
        return f"the step has {ops[0]}, which is better run without it"
    if _vary_in_shape(batch_spec):
        return _SHAPES_VARY
    whole, by_row = graphs.variables_updated(step)
    own, called = graphs.multiplications_in(step, batch_size)
    if (
        graphs.count_elements(*whole) > _MAX_WEIGHTS
        or graphs.count_elements(*by_row) > _MAX_TABLE_WEIGHTS
        or len(step.variables) > _MAX_VARIABLES
        or own + called > _MAX_MULTIPLICATIONS
        or (called > _MAX_MULTIPLICATIONS_IN_A_TURN and graphs.has_recurrence(step))
    ):
        return "the step is large"
    return None


def why_unsuited_on_gpu(step: Any, batch_spec: Any) -> str | None:
    """Keras compiles on a GPU too, but for the first two of these."""
    if tf_private.is_deterministic():
        return "it has no deterministic form of some kernels"
    ops = graphs.ops_in(step)
    if graphs.has_recurrence(step) or any("RNN" in op for op in ops):
        return "recurrent layers would lose cuDNN's kernels"
    if checking := sorted(filter(_CHECKING_OPS.search, ops)):
        return f"it would skip the step's {checking[0]}"
    return _SHAPES_VARY if _vary_in_shape(batch_spec) else None


def _vary_in_shape(batch_spec: Any) -> bool:
    return not all(
        isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined()
        for spec in tf.nest.flatten(batch_spec)
    )


def why_uncompilable(step: Any, sample: Any) -> str | None:
    if any("Summary" in op for op in graphs.ops_in(step)):
        return "the step writes summaries"
    if draws.has_fixed_draws(step):
        return "the step draws from a fixed seed, and it would draw other numbers"
    if not all(_is_dense_number(leaf) for leaf in tf.nest.flatten(sample)):
        return "the examples are not all dense numbers"

    # In a loop, a shape that depends on the data fails. Alone, it would compile for every batch.
    @compiled
    def loop(batches: Any, count: tf.Tensor) -> tf.Tensor:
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
    """XLA prints a line on its first compilation, whatever the log level."""
    with native_logs.held_back():
        _negate(tf.constant(0.0))


def _is_dense_number(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string


def is_on_cpu() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def compiled(function: Any) -> Any:
    return tf.function(lambda *arguments: function(*arguments), jit_compile=True, autograph=False)


_negate = compiled(tf.negative)
