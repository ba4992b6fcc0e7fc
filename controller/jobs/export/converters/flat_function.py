"""The model as converters want it: a function from named tensors to named tensors."""

import dataclasses
import keyword
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf

from controller.compat import graphs
from controller.engine.inputs.dataset_position import PYTHON_OPS
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export import export_shapes, op_origins, runtime
from controller.jobs.export.model_call import ModelCall, NotCallable
from controller.jobs.export.runtime import Call, TensorInfo
from controller.support.messages import describe_failure
from controller.types import ConcreteFunction, Nest

Arrays = Mapping[str, np.ndarray]

_REMEDY = "Export a SavedModel, or change the model."
# A converted model has no place for Python, or for the contents of a lookup table.
_NEVER_CONVERTED = {*PYTHON_OPS, "LookupTableFindV2"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlatFunction:
    """A trace of the model for certain shapes.

    Attributes:
      format_name: Names the format in a message.
      specs: Those of the inputs, each with its name.
      function: Takes the inputs in that order, and returns a dict of the outputs.
      output_names: In the order of `runtime.flat_outputs`.
      batch_size: The only one that it takes, if it does not take any.
    """

    format_name: str
    scored: ScoredModel
    specs: Sequence[tf.TensorSpec]
    function: tf.types.experimental.PolymorphicFunction
    output_names: Sequence[str]
    batch_size: int | None

    @property
    def concrete(self) -> ConcreteFunction:
        return self.function.get_concrete_function()

    @property
    def inputs(self) -> list[TensorInfo]:
        return [TensorInfo.of(spec.name, spec) for spec in self.specs]

    @property
    def outputs(self) -> list[TensorInfo]:
        by_name = self.concrete.structured_outputs
        return [TensorInfo.of(name, by_name[name]) for name in self.output_names]

    def feeds(self, features: Nest) -> list[Arrays]:
        """Returns a batch as the arguments of one call, or of as many as its size needs."""
        leaves = runtime.leaves_of(features)
        arrays = {spec.name: np.asarray(x) for spec, x in zip(self.specs, leaves, strict=True)}
        if self.batch_size is None:
            return [arrays]
        count = len(next(iter(arrays.values())))
        return [
            {name: array[start : start + self.batch_size] for name, array in arrays.items()}
            for start in range(0, count, self.batch_size)
        ]

    def as_call(self, run: Callable[[Arrays], Arrays]) -> Call:
        """Returns a function of a batch of features, given one that runs the converted model."""

        def call(features: Nest) -> list[np.ndarray]:
            results = [run(feed) for feed in self.feeds(features)]
            if len(results) == 1:
                return [results[0][name] for name in self.output_names]
            return [np.concatenate([each[name] for each in results]) for name in self.output_names]

        return call

    def lacking(self, op_types: Collection[str]) -> ConfigError:
        """Returns the error for ops that the converter lacks."""
        op = op_origins.describe(op_types, self.concrete, self.scored)
        return ConfigError(f"The converter to {self.format_name} lacks {op}. {_REMEDY}")

    def failed(self, error: Exception) -> ConfigError:
        """Returns the error for any other failure of the converter or the runtime."""
        return ConfigError(
            f"{self.format_name} cannot take this model. {describe_failure(error)}\n{_REMEDY}"
        )


class Flattener:
    """Traces a model's flat functions, and refuses a model that can have none.

    Attributes:
      widest: The specs of the features, with every size open that the model leaves open.
    """

    def __init__(self, scored: ScoredModel, format_name: str) -> None:
        self._scored = scored
        self._format_name = format_name
        try:
            self.model_call = call = ModelCall(scored.built)
        except NotCallable as why:
            cause = why.__cause__
            detail = f" ({describe_failure(cause)})" if isinstance(cause, Exception) else ""
            raise ConfigError(
                f"An export to {format_name} calls the model on its features, but {why}{detail}. "
                "Give the Task a serving_signature, and export a SavedModel."
            ) from why
        for spec in runtime.leaves_of([call.spec, call.output_specs]):
            if not isinstance(spec, tf.TensorSpec):
                raise ConfigError(f"{format_name} has no ragged or sparse tensors. {_REMEDY}")
        declared = export_shapes.as_declared(call.model, call.spec)
        self.widest = export_shapes.widest_specs(call.serve, call.model, declared, call.sample)

    def trace(self, specs: Nest, batch_size: int | None) -> FlatFunction:
        """Returns the function for features of these specs, in batches of this size or of any."""
        input_names = _plain_names(runtime.names_in(specs, "features"))
        output_names = runtime.names_in(self.model_call.output_specs, "outputs")
        output_names = _plain_names(output_names, taken=input_names)
        flat_specs = [
            tf.TensorSpec([batch_size, *spec.shape[1:]], spec.dtype, name)
            for name, spec in zip(input_names, runtime.leaves_of(specs), strict=True)
        ]

        def call(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            remaining = iter(inputs)
            features = tf.nest.map_structure(lambda spec: spec and next(remaining), specs)
            outputs = runtime.leaves_of(self.model_call.serve(features))
            return dict(zip(output_names, outputs, strict=True))

        flat = FlatFunction(
            format_name=self._format_name,
            scored=self._scored,
            specs=flat_specs,
            function=tf.function(call, input_signature=flat_specs, autograph=False),
            output_names=output_names,
            batch_size=batch_size,
        )
        if ops := graphs.ops_in(flat.concrete) & _NEVER_CONVERTED:
            raise flat.lacking(ops)
        return flat


def _plain_names(names: Sequence[str], taken: Collection[str] = ()) -> list[str]:
    """Returns the names as distinct identifiers in lower case, which no converter alters."""
    plain: list[str] = []
    for name in names:
        candidate = re.sub(r"\W", "_", name.lower(), flags=re.ASCII)
        if not candidate[:1].isalpha():
            candidate = f"x{candidate}"
        while candidate in plain or candidate in taken or keyword.iskeyword(candidate):
            candidate += "_"
        plain.append(candidate)
    return plain
