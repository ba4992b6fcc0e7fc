"""The model as a function of its features, which is what an export is compared with."""

import re
from collections.abc import Callable

import tensorflow as tf

from controller.compat import graphs, keras_compat
from controller.engine.model.built_model import BuiltModel
from controller.jobs.export import export_shapes, runtime
from controller.solver import steps
from controller.types import Model, Nest

_DRAWING_OP = re.compile("Random|Multinomial|TruncatedNormal")


class NotCallable(Exception):
    """The model cannot be called on a batch's features alone.

    The message says why, and may go into an export's note. So it leaves out any error that was the
    cause, whose text may quote an example.
    """


class ModelCall:
    """Calls a model for inference, on the features that a Task's inputs yield.

    Args:
      model: The built model's own, or a copy of it.

    Attributes:
      fixed_batch_size: The only batch size that the model takes, if it does not take any.
      spec: That of the features.
      sample: A batch of features.
      sample_outputs: The outputs for it, as `runtime.flat_outputs` lists them.
      output_specs: The specs of the outputs, nested as a SavedModel gives them.
      draws: Whether its graph draws random numbers, which may or may not reach the outputs.

    Raises:
      NotCallable: As for a GAN, whose model only holds others.
    """

    def __init__(self, built: BuiltModel, model: Model | None = None) -> None:
        self.model = built.model if model is None else model
        if not steps.has_labels(built.reader.spec):
            raise NotCallable("the Task's inputs are not (features, labels) pairs")
        self.fixed_batch_size = export_shapes.batch_size_of(self.model)
        self.spec = built.reader.spec[0]
        self.sample = built.reader.sample[0]
        self.draws = False
        self._states = keras_compat.recurrent_states(self.model)
        try:
            self._function, self.output_specs = self._make_function(built.tracer.is_eager)
            self.sample_outputs = self.peek(self.sample)
        except Exception as error:  # It is the user's code, which the Task may call in other ways.
            raise NotCallable("the model does not take the features alone") from error

    def __call__(self, features: Nest) -> list[Nest]:
        """Returns the outputs for a batch, as `runtime.flat_outputs` lists them."""
        return runtime.leaves_of(self._function(features))

    def peek(self, features: Nest) -> list[Nest]:
        """Returns the outputs for a batch, and leaves a stateful RNN's state as it was."""
        with keras_compat.variables_restored(self._states):
            return self(features)

    def serve(self, features: Nest) -> Nest:
        """Calls the model directly, for a caller that is tracing a function of its own."""
        return steps.for_serving(steps.call_model(self.model, features, training=False))

    def _make_function(self, is_eager: bool) -> tuple[Callable[[Nest], Nest], Nest]:
        """Returns the function that calls the model, and the specs of its outputs."""
        if is_eager:
            with keras_compat.variables_restored(self._states):
                outputs = self.serve(self.sample)
            return self.serve, tf.nest.map_structure(_spec_for_any_size, outputs)
        spec = export_shapes.resized(self.spec, self.fixed_batch_size)
        traced = tf.function(self.serve, autograph=False).get_concrete_function(spec)
        self.draws = any(map(_DRAWING_OP.search, graphs.ops_in(traced)))
        return traced, tf.nest.map_structure(_spec_of, traced.structured_outputs)


def _spec_of(output: Nest) -> tf.TypeSpec | None:
    return None if output is None else tf.type_spec_from_value(output)


def _spec_for_any_size(output: Nest) -> tf.TypeSpec | None:
    """Returns a spec with every size open, since one batch cannot show which of them vary."""
    if not isinstance(output, tf.Tensor):
        return _spec_of(output)
    return tf.TensorSpec([None] * output.shape.rank, output.dtype)
