"""Has a model compute as any CPU can, whatever it was trained on."""

import contextlib
import logging
from collections.abc import Collection, Iterator

import keras
import tensorflow as tf
import tf_keras

from controller.compat import draws_private, export_private
from controller.engine.model.built_model import BuiltModel
from controller.jobs.export.model_call import ModelCall, NotCallable
from controller.support.messages import describe_failure
from controller.types import Layer

_log = logging.getLogger("epicycle")


@contextlib.contextmanager
def computing(built: BuiltModel) -> Iterator[None]:
    """Within it, a model's layers compute in float32, and without cuDNN or TensorFloat-32."""
    layers = built.parts().layers.values()
    recurrent = [layer for layer in layers if getattr(layer, "use_cudnn", False)]
    with contextlib.ExitStack() as stack:
        if not _needs_16_bits(built, layers):
            stack.enter_context(_in_float32(layers))
        for layer in recurrent:
            stack.enter_context(export_private.without_cudnn(layer))
        stack.enter_context(_without_tf32())
        stack.enter_context(with_fresh_traces())
        yield


def _needs_16_bits(built: BuiltModel, layers: Collection[Layer]) -> bool:
    """Returns whether a model of mixed precision fails in float32, and warns if so."""
    if not any(map(export_private.is_mixed, layers)):
        return False
    with _in_float32(layers), with_fresh_traces():
        failure = _failure_of_call(built)
    if failure is None or _failure_of_call(built):
        return False
    _log.warning(
        "The export keeps the run's mixed precision, since the model fails in float32. Where its "
        "code names a 16-bit type, use the layer's compute_dtype. %s",
        failure,
    )
    return True


def _failure_of_call(built: BuiltModel) -> str | None:
    """Returns why the model cannot be called on its features, or None if it can."""
    try:
        ModelCall(built)
    except NotCallable as why:
        return describe_failure(why.__cause__ if isinstance(why.__cause__, Exception) else why)
    return None


@contextlib.contextmanager
def _in_float32(layers: Collection[Layer]) -> Iterator[None]:
    """Has these layers compute in float32, and also those that loading a `.keras` file makes."""
    with contextlib.ExitStack() as stack:
        for module in (keras.mixed_precision, tf_keras.mixed_precision):
            policy = module.global_policy()
            if policy.name.startswith("mixed_"):
                stack.callback(module.set_global_policy, policy)
                module.set_global_policy("float32")
        stack.enter_context(export_private.computing_in_float32(layers))
        yield


def with_fresh_traces() -> contextlib.AbstractContextManager[object]:
    """Keeps a tf.function of the user's from reusing earlier traces, or keeping those made here."""
    return draws_private.with_traces_of_its_own()


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Keeps a GPU from rounding its products, which would look like a fault in the export."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
