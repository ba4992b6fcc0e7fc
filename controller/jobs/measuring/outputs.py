"""Has a step show the outputs of its layers to Python."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import keras_private, tf_private
from controller.compat.variables import LAYERS, MODELS
from controller.jobs.measuring.record import LayerInfo, OnOutput, Output
from controller.types import Layer, Nest


def send(receive: Callable[..., None], *tensors: tf.Tensor) -> None:
    """Has `receive` called with the tensors' values, whenever the step gets here.

    That works in a branch, in a loop and on a replica. XLA cannot call Python, so nothing is sent
    from a function that it compiles.
    """
    if tf.executing_eagerly():
        receive(*(tensor.numpy() for tensor in tensors))
    elif not tf_private.is_traced_for_xla():
        tf.numpy_function(receive, [tf.stop_gradient(tensor) for tensor in tensors], [])


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """Casts a 16-bit tensor to float32, in which NumPy can add it up."""
    return tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor


class _Calls(threading.local):
    """The calls of layers on one thread. Each replica is traced on a thread of its own.

    Attributes:
      under_way: The layers whose calls have begun and not returned, the outermost first.
      returned: Each layer that has returned within the outermost call, with its tensors.
    """

    def __init__(self) -> None:
        self.under_way: list[Layer] = []
        self.returned: list[tuple[LayerInfo, list[tf.Tensor]]] = []


class OutputTap:
    """Sends the outputs of each layer that is called while it is `attached` to `on_output`.

    Args:
      layers: The layers to watch, by their ids.
      is_eager: Whether the step runs without a graph.

    Attributes:
      called: The layers that were called by path, in the order in which they first returned.
      heads: The paths of those that give a model's final outputs.
    """

    def __init__(self, layers: Mapping[int, LayerInfo], *, is_eager: bool) -> None:
        self.on_output: OnOutput | None = None
        self.called: dict[str, LayerInfo] = {}
        self.heads: set[str] = set()
        self._layers = layers
        self._is_eager = is_eager
        self._thread = threading.current_thread()
        self._calls = _Calls()
        self._sites = itertools.count()
        self._lock = threading.Lock()  # TensorFlow may send two tensors at once.

    def attached(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to trace the step, or to run an eager one."""
        return keras_private.wrapping_layer_calls(LAYERS, self._call)

    def _call(self, layer: Layer, call: Callable[[], Nest]) -> Nest:
        info = self._layers.get(id(layer))
        if info is None or not self._is_watching():
            return call()
        calls = self._calls
        calls.under_way.append(layer)
        try:
            outputs = call()
        finally:
            calls.under_way.pop()
        tensors = _floats_in(outputs)
        if tensors:
            self.called.setdefault(info.path, info)
            calls.returned.append((info, tensors))
        for index, tensor in enumerate(tensors):
            details = {"layer": info, "site": next(self._sites), "dtype": tensor.dtype.name}
            send(functools.partial(self._receive, is_main=index == 0, **details), widened(tensor))
        if not calls.under_way:
            if isinstance(layer, MODELS):
                self._note_heads(tensors)
            calls.returned.clear()
        return outputs

    def _is_watching(self) -> bool:
        """Returns False within a recurrent layer, and on a thread that prepares the data."""
        if self._is_eager and threading.current_thread() is not self._thread:
            return False
        if not self._is_eager and tf.executing_eagerly():
            return False
        recurrent = (keras.layers.RNN, tf_keras.layers.RNN)
        return not any(isinstance(layer, recurrent) for layer in self._calls.under_way)

    def _note_heads(self, final: list[tf.Tensor]) -> None:
        """Notes the layers that gave the `final` tensors, and all from the last with weights on."""
        final_ids = set(map(id, final))
        has_passed_weights = False
        for info, tensors in reversed(self._calls.returned):
            if not has_passed_weights or not final_ids.isdisjoint(map(id, tensors)):
                self.heads.add(info.path)
            has_passed_weights = has_passed_weights or bool(info.keys)

    def _receive(
        self, values: np.ndarray, *, layer: LayerInfo, site: int, is_main: bool, dtype: str
    ) -> None:
        if self.on_output is None:
            return
        copied = np.array(values)  # TensorFlow will use its buffer again.
        with self._lock:
            self.on_output(
                Output(layer=layer, values=copied, site=site, is_main=is_main, dtype=dtype)
            )


def _floats_in(outputs: Nest) -> list[tf.Tensor]:
    """Returns the dense floating-point tensors among a layer's outputs."""
    leaves = [
        leaf.flat_values if isinstance(leaf, tf.RaggedTensor) else leaf
        for leaf in tf.nest.flatten(outputs)
    ]
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]
