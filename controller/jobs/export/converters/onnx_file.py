"""Writes a checkpoint's model as an ONNX file that needs only the standard's own ops."""

import contextlib
import logging
import pathlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from controller.compat import keras_compat
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export.converters.flat_function import Arrays, FlatFunction, Flattener
from controller.jobs.export.runtime import Call, Runtime
from controller.support import extras, native_logs
from controller.types import ConcreteFunction

if TYPE_CHECKING:
    import onnx

OPSET = 17


def write(scored: ScoredModel, path: str) -> Runtime:
    """Converts the model with tf2onnx, and loads it in ONNX Runtime."""
    for module in ("tf2onnx", "onnxruntime"):
        extras.require(module, "onnx", "An export to ONNX")
    import onnxruntime

    if keras_compat.recurrent_states(scored.model):
        raise ConfigError(
            "ONNX has no variables, in which a stateful RNN could keep its state from one call to "
            "the next. Export it to LiteRT or as a SavedModel."
        )
    flattener = Flattener(scored, "ONNX")
    flat = flattener.trace(flattener.widest, flattener.model_call.fixed_batch_size)
    try:
        converted = _convert(flat)
    except Exception as error:  # The converter raises errors of many kinds.
        raise flat.failed(error) from error
    if ops := set(_foreign_ops(converted.graph)):
        raise flat.lacking(ops)
    try:
        content = converted.SerializeToString()
        call = _load(flat, content)
        call(flattener.model_call.sample)  # Some faults show only in a call.
    except Exception as error:
        raise flat.failed(error) from error
    pathlib.Path(path).write_bytes(content)
    return Runtime(
        name=f"ONNX Runtime {onnxruntime.__version__}",
        call=call,
        inputs=flat.inputs,
        outputs=flat.outputs,
        advice="Run it with onnxruntime.InferenceSession.",
    )


def _convert(flat: FlatFunction) -> "onnx.ModelProto":
    import tf2onnx

    with native_logs.held_back(), _silenced("tf2onnx"):
        converted, _ = tf2onnx.convert.from_function(
            flat.function,
            input_signature=flat.specs,
            opset=OPSET,
            custom_op_handlers={"Erfc": (_convert_erfc, [])},
        )
    _embed_captured_tensors(converted.graph, flat.concrete)
    return converted


def _embed_captured_tensors(graph: "onnx.GraphProto", function: ConcreteFunction) -> None:
    """Turns captured tensors, such as a Normalization's mean, from inputs into constants."""
    from onnx import numpy_helper

    values = function.captured_inputs
    placeholders = function.inputs[len(function.inputs) - len(values) :]
    captured = {each.name: value for each, value in zip(placeholders, values, strict=True)}
    for given in list(graph.input):
        if given.name in captured:
            value = np.asarray(captured[given.name])
            graph.initializer.append(numpy_helper.from_array(value, given.name))
            graph.input.remove(given)


def _convert_erfc(graph: Any, node: Any, name: str, _arguments: object) -> None:
    """Writes erfc(x) as 1 - erf(x). The exact GELU uses that op, and tf2onnx lacks it."""
    from tf2onnx import utils

    (argument,) = node.input
    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(argument))
    one = graph.make_const(utils.make_name(name), np.ones((), dtype))
    erf = graph.make_node("Erf", [argument])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _foreign_ops(graph: "onnx.GraphProto") -> Iterator[str]:
    """Yields the ops that ONNX does not define. tf2onnx leaves those that it lacks as they are."""
    import onnx

    for node in graph.node:
        if not onnx.defs.has(node.op_type, node.domain):
            yield node.op_type
        for attribute in node.attribute:
            yield from _foreign_ops(attribute.g)


def _load(flat: FlatFunction, content: bytes) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised as well.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    used = [each.name for each in session.get_inputs()]

    def run(feed: Arrays) -> Arrays:
        outputs = session.run(list(flat.output_names), {name: feed[name] for name in used})
        return dict(zip(flat.output_names, outputs, strict=True))

    return flat.as_call(run)


@contextlib.contextmanager
def _silenced(library: str) -> Iterator[None]:
    """Hides a library's log, whose findings the checks of the export report in their own words."""
    log = logging.getLogger(library)
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
