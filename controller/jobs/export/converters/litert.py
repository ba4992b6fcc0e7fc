"""Writes a checkpoint's model as a LiteRT file that needs only LiteRT's built-in ops."""

import importlib.metadata
import pathlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from controller.compat import tf_private
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export.converters.flat_function import FlatFunction, Flattener
from controller.jobs.export.runtime import Call, Runtime
from controller.support import native_logs
from controller.types import Nest

NAME = "LiteRT"

Configure = Callable[[tf.lite.TFLiteConverter, FlatFunction], None]


def write(scored: ScoredModel, path: str) -> Runtime:
    """Converts the model in float32."""
    return write_configured(Flattener(scored, NAME), path, configure=lambda converter, flat: None)


def write_configured(flattener: Flattener, path: str, configure: Configure) -> Runtime:
    """Converts the model for the most open shapes that LiteRT can take.

    Args:
      configure: Sets the converter's options, each time that it is tried.
    """
    *attempts, last_attempt = _shapes_to_try(flattener)
    for specs, batch_size in attempts:
        try:
            return _write(flattener, flattener.trace(specs, batch_size), path, configure)
        except ConfigError:
            continue  # The last attempt reports whatever does not depend on the shapes.
    return _write(flattener, flattener.trace(*last_attempt), path, configure)


def _shapes_to_try(flattener: Flattener) -> Iterator[tuple[Nest, int | None]]:
    """Yields the features' specs and a batch size. The loop of an RNN needs a fixed one."""
    fixed_size = flattener.model_call.fixed_batch_size
    if not fixed_size:
        yield flattener.widest, None
    yield flattener.widest, fixed_size or 1
    if flattener.model_call.spec != flattener.widest:
        yield flattener.model_call.spec, fixed_size or 1


def _write(flattener: Flattener, flat: FlatFunction, path: str, configure: Configure) -> Runtime:
    holder = tf.Module()
    holder.used = tf_private.variables_used_by(flat.concrete)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([flat.concrete], holder)
    configure(converter, flat)
    try:
        with native_logs.held_back():
            content = converter.convert()
            _load(flat, content)(flattener.model_call.sample)  # Some faults show only in a call.
    except Exception as error:  # The converter raises errors of many kinds.
        if ops := _ops_named_by(error):
            raise flat.lacking(ops) from error
        raise flat.failed(error) from error
    pathlib.Path(path).write_bytes(content)
    return Runtime(
        name=f"{NAME} {importlib.metadata.version('ai-edge-litert')}",
        call=_load(flat, content),
        inputs=flat.inputs,
        outputs=flat.outputs,
        advice="Run it with the signature runner of LiteRT's Interpreter.",
    )


def _load(flat: FlatFunction, content: bytes) -> Call:
    runner = Interpreter(model_content=content).get_signature_runner()
    return flat.as_call(lambda feed: runner(**feed))


def _ops_named_by(error: Exception) -> set[str]:
    """Returns the types of op in the converter's report, which names them such as "tf.Lgamma"."""
    names = (each.operator.name for each in getattr(error, "errors", ()))
    return {name.removeprefix("tf.") for name in names if name.startswith("tf.")}
