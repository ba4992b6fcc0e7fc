"""Refuses at launch what a TPU cannot run. TensorFlow would say so late, and not by name."""

from collections.abc import Sequence

import tensorflow as tf

from controller.compat import graphs
from controller.engine.inputs.reader import TrainingReader
from controller.errors import ConfigError
from controller.types import ConcreteFunction

_HOST_OPS = {
    "PyFunc": "tf.numpy_function",
    "PyFuncStateless": "tf.numpy_function",
    "EagerPyFunc": "tf.py_function",
    "LookupTableFindV2": "a lookup table, as in StringLookup or TextVectorization",
}


def require_runnable(
    step: ConcreteFunction, reader: TrainingReader, devices: Sequence[str]
) -> None:
    """Raises if a TPU cannot take the batches or run the step, or a pod cannot read them."""
    for spec in tf.nest.flatten(reader.spec):
        if kind := _unfit_kind(spec):
            raise ConfigError(
                f"A TPU takes only dense numbers, and the training batches hold {kind}. Turn them "
                "into padded numbers in build_inputs."
            )
    if ops := sorted(graphs.ops_in(step) & _HOST_OPS.keys()):
        raise ConfigError(
            f"The training step uses {_HOST_OPS[ops[0]]}, which a TPU cannot run. Move that to "
            "build_inputs."
        )
    hosts = {(spec.job, spec.task) for spec in map(tf.DeviceSpec.from_string, devices)}
    if len(hosts) > 1 and reader.calls_python:
        raise ConfigError(
            "The hosts of a TPU pod cannot run Python, which a source, a PyDataset, from_generator "
            "and py_function all need. Have build_inputs return a tf.data.Dataset without them."
        )


def _unfit_kind(spec: tf.TypeSpec | None) -> str | None:
    """Returns what the spec describes, unless that is dense numbers."""
    if isinstance(spec, tf.RaggedTensorSpec):
        return "a ragged tensor"
    if isinstance(spec, tf.SparseTensorSpec):
        return "a sparse tensor"
    return "strings" if getattr(spec, "dtype", None) == tf.string else None
