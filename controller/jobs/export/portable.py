"""Has a model compute as any CPU can, whatever it was trained on."""

import contextlib
from collections.abc import Collection, Iterator

import tensorflow as tf

from controller.compat import export_private, tf_private
from controller.types import Layer


@contextlib.contextmanager
def computing(layers: Collection[Layer]) -> Iterator[None]:
    """Within it, a model's layers compute in float32, and without cuDNN or TensorFloat-32."""
    recurrent = [layer for layer in layers if getattr(layer, "use_cudnn", False)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(export_private.computing_in_float32(layers))
        for layer in recurrent:
            stack.enter_context(export_private.without_cudnn(layer))
        stack.enter_context(_without_tf32())
        # A tf.function of the user's would otherwise reuse what it traced in training.
        purpose = object()
        stack.enter_context(tf_private.keeping_traces_apart(lambda: purpose))
        yield


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Keeps a GPU from rounding its products, which would look like a fault in the export."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
