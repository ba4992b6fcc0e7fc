"""A checkpoint records what the model gave for a few made-up inputs, and every load checks it.

That catches whatever else the outputs depend on: state that is not saved, and edited code.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.checkpoints.tensors import TensorReader
from controller.compat import adapted, functions_private, graphs, keras_compat, tf_private
from controller.compat.variables import MODELS
from controller.engine import microbatches
from controller.engine.model import computations, made_up
from controller.engine.parts import ModelParts
from controller.engine.rollback import Rollback
from controller.fingerprints import graphs as graph_digests
from controller.solver import steps
from controller.support import garbage, generators
from controller.support.messages import describe_failure
from controller.types import Batch, BatchSpec, ConcreteFunction, Layer, Nest

_log = logging.getLogger("epicycle")

_MAX_EXAMPLES = 8
_MAX_INPUT_BYTES = 32 << 10
_MAX_WEIGHTS_TIMES_EXAMPLES = 1 << 26  # Each save waits for the model to run on them.
_MAX_VALUES = 512  # Of each output.

# These tolerances are shares of the largest output.
_ROUNDING = 2e-2  # TF32 on a GPU moves a deep network's outputs by about 3e-3.
# Where the graph is known to have changed, only the rounding of another formula is allowed for.
_ROUNDING_OF_A_REWRITE = 1e-4
_ROUNDING_IN_HALF_PRECISION = 0.1

_SPECS_KEY = "probe/specs"
_GRAPH_KEY = "probe/graph"
_IS_HALF_KEY = "probe/is_half"
_PLAIN_CALLS = (keras.Model.call, tf_keras.Model.call)

Inputs = Mapping[str, Nest]  # By the path of the layer to call: "model", or one of its parts.


class _TracedCall(NamedTuple):
    """A call of the model on inputs of one spec, and what undoes its side effects."""

    function: ConcreteFunction
    rollback: Rollback


class CallDigests(NamedTuple):
    """Digests of a call's whole graph and of its limits, which compare on one platform only."""

    platform: str
    whole: str
    limits: str


class Probe:
    """Records a model's outputs in a checkpoint, and compares them with a checkpoint's.

    To record, call `offer` and then `choose_inputs` once, and `record` for each checkpoint.
    """

    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts
        self._recurrent_states = keras_compat.recurrent_states(parts.model)
        self._is_half = any("16" in str(layer.compute_dtype) for layer in parts.layers.values())
        self._num_weights = graphs.count_elements(*parts.variables.values())
        self._traced: dict[bytes, _TracedCall] = {}  # By the serialized specs of the inputs.
        self._digests: dict[int, CallDigests] = {}  # By the id of a traced function.
        self._offered: Iterator[Inputs] | None = None  # Until one is chosen.
        self._inputs: Inputs = {}
        self._stored: dict[str, tf.Tensor] = {}  # What is the same in every checkpoint.

    @property
    def has_choice_to_make(self) -> bool:
        """Whether `offer` has been called, and `choose_inputs` not yet."""
        return self._offered is not None

    def offer(self, sample: Batch) -> None:
        """Makes up candidate inputs from a batch, and traces the model for the likeliest.

        It only traces. A launch goes on to seed TensorFlow, which drops what it has made ready.
        """
        candidates = self._candidates(sample)
        likeliest = list(itertools.islice(candidates, 1))
        self._offered = itertools.chain(likeliest, candidates)
        for inputs in likeliest:
            with contextlib.suppress(Exception):  # `choose_inputs` meets it again.
                self._prepare(microbatches.spec_of(inputs))

    def choose_inputs(self) -> None:
        """Takes the first candidate that the model runs on, since a Task may call it in any way."""
        offered = self._offered or ()
        self._offered = None
        why_not = "it has no call that takes the features, and no part with an Input"
        for inputs in offered:
            try:
                self._outputs(inputs)
            except Exception as error:
                why_not = describe_failure(error)
                if self._is_traced(inputs):  # It traces but does not run, as for encoded images.
                    self._stored = self._describe_call(inputs)
                continue
            if self._has_random_outputs(inputs):
                why_not = "its outputs are random"
                self._stored = self._describe_call(inputs)
                break
            self._keep(inputs)
            return
        _log.info("Loading a checkpoint will not check the model's outputs: %s.", why_not)

    def record(self) -> dict[str, tf.Tensor]:
        """Returns the tensors for a checkpoint, with the outputs that the model gives now."""
        outputs = self._outputs(self._inputs) if self._inputs else []
        return self._stored | _numbered("outputs", outputs)

    def difference_from(
        self,
        reader: TensorReader,
        *,
        renamed: Mapping[str, str] | None = None,
        is_warm_start: bool = False,
    ) -> str | None:
        """Returns how the model differs from the one that a checkpoint recorded, if it does.

        Args:
          renamed: Today's name of each feature that has another.
          is_warm_start: It may bring the weights to inputs of another shape, and leaves the seeds.
        """
        if _SPECS_KEY not in reader.shapes:
            return None
        specs = _read_specs(reader)
        inputs = None
        if tensors := _read_numbered(reader, "inputs"):
            places = tf.nest.flatten(specs, expand_composites=True)  # An input may be None.
            leaves = [None if place is None else tensors.pop(0) for place in places]
            inputs = tf.nest.pack_sequence_as(specs, leaves, expand_composites=True)
        try:
            specs = _with_names(specs, renamed)
            self._prepare(specs)
            outputs = [] if inputs is None else self._outputs(_with_names(inputs, renamed))
        except Exception as error:
            why = describe_failure(error)
            return None if is_warm_start else f"it no longer runs on the recorded inputs ({why})"
        if is_warm_start and (self._advances_seeds(specs) or inputs is None):
            return None

        is_rewritten, has_other_limits = self._compare_graph(reader, specs)
        if inputs is None:
            return "it computes its outputs in another way" if is_rewritten else None
        rounding = _ROUNDING_OF_A_REWRITE if is_rewritten else _ROUNDING
        if self._is_half or reader.read(_IS_HALF_KEY):
            rounding = _ROUNDING_IN_HALF_PRECISION
        difference = _compare_outputs(outputs, _read_numbered(reader, "outputs"), rounding)
        if has_other_limits and not difference:  # The few inputs need not reach a limit.
            return "it clips or compares its values at other limits"
        return difference

    def _candidates(self, sample: Batch) -> Iterator[Inputs]:
        """Yields inputs for the whole model, and then for those of its parts that have an Input."""
        model = self._parts.model
        if model.built and type(model).call not in _PLAIN_CALLS:
            features = sample[0] if steps.has_labels(sample) else sample
            yield from self._candidates_like(features)
        for_parts = {
            path: _values_for(layer.inputs)
            for path, layer in self._parts.layers.items()
            if path.count("/") == 1 and _has_symbolic_inputs(layer)
        }
        if for_parts:
            yield for_parts

    def _candidates_like(self, features: Batch) -> Iterator[Inputs]:
        """Yields a few made-up examples, and then a whole batch, for a model that needs one."""
        leaves = tf.nest.flatten(features, expand_composites=True)
        num_bytes = sum(np.asarray(leaf).nbytes for leaf in leaves if leaf is not None)
        batch_size = int(steps.count_examples(features))
        rows_that_fit = batch_size * _MAX_INPUT_BYTES // max(num_bytes, 1)
        rows_in_time = _MAX_WEIGHTS_TIMES_EXAMPLES // max(self._num_weights, 1)
        rows = max(min(batch_size, _MAX_EXAMPLES, rows_that_fit, rows_in_time), 1)

        states = map(adapted.state_of, self._parts.adaptable.values())
        vocabularies = [state["vocabulary"].numpy() for state in states if "vocabulary" in state]
        if rows < batch_size:
            first_rows = microbatches.take(features, range(rows))
            yield {"model": made_up.like(features, first_rows, vocabularies)}
        yield {"model": made_up.like(features, features, vocabularies)}

    def _prepare(self, specs: BatchSpec) -> None:
        """Traces the model for inputs of these specs, and raises if it does not take them."""
        self._trace(specs)

    def _advances_seeds(self, specs: BatchSpec) -> bool:
        return self._trace(specs).rollback.advances_seeds

    def _is_traced(self, inputs: Inputs) -> bool:
        return tf_private.serialize_specs(microbatches.spec_of(inputs)) in self._traced

    def _has_random_outputs(self, inputs: Inputs) -> bool:
        function = self._trace(microbatches.spec_of(inputs)).function
        return bool(graphs.ops_in(function) & graphs.STATEFUL_RANDOM_OPS)

    def _keep(self, inputs: Inputs) -> None:
        """Makes these the inputs that every checkpoint records."""
        self._inputs = inputs
        leaves = tf.nest.flatten(inputs, expand_composites=True)
        self._stored = _numbered("inputs", [leaf for leaf in leaves if leaf is not None])
        self._stored |= self._describe_call(inputs)
        self._stored[_IS_HALF_KEY] = tf.constant(self._is_half)

    def _describe_call(self, inputs: Inputs) -> dict[str, tf.Tensor]:
        """Returns the tensors that record the inputs' specs and the graph for them."""
        specs = microbatches.spec_of(inputs)
        return {
            _SPECS_KEY: tf.constant(tf_private.serialize_specs(specs)),
            _GRAPH_KEY: tf.constant(list(self._digest_graph(specs))),
        }

    def _digest_graph(self, specs: BatchSpec) -> CallDigests:
        function = self._trace(specs).function
        if id(function) not in self._digests:
            computation = graph_digests.describe(function, self._parts.variables)
            self._digests[id(function)] = CallDigests(
                platform=computations.describe_platform(self._parts),
                whole=computation.whole,
                limits=computation.limits,
            )
        return self._digests[id(function)]

    def _compare_graph(self, reader: TensorReader, specs: BatchSpec) -> tuple[bool, bool]:
        """Returns whether the graph is known to have changed, and whether its limits have."""
        if _GRAPH_KEY not in reader.shapes:
            return False, False
        then = CallDigests._make(text.decode() for text in reader.read(_GRAPH_KEY).numpy())
        now = self._digest_graph(specs)
        if then.platform != now.platform:
            return False, False
        return then.whole != now.whole, then.limits != now.limits

    def _outputs(self, inputs: Inputs) -> list[tf.Tensor]:
        """Runs the model, and leaves its variables as they were."""
        function, rollback = self._trace(microbatches.spec_of(inputs))
        with rollback.undoing():
            return function(inputs)

    def _call_model(self, inputs: Inputs) -> list[tf.Tensor]:
        outputs = [
            steps.call_model(self._parts.layers[path], inputs[path], training=False)
            for path in sorted(inputs)
        ]
        leaves = tf.nest.flatten(steps.in_full_precision(outputs), expand_composites=True)
        return [_thinned(leaf) for leaf in leaves if tf.is_tensor(leaf)]

    def _trace(self, specs: BatchSpec) -> _TracedCall:
        """Returns the model's call for inputs of these specs, which is traced only once."""
        key = tf_private.serialize_specs(specs)
        if key not in self._traced:
            # A layer that draws on Keras's global seed must draw the same in every process.
            with (
                garbage.collection_paused(),
                generators.in_turn(),
                generators.preserved(),
                keras_compat.seeded(0),
                tf.variable_creator_scope(create_only_seeds),
            ):
                traceable = tf.function(self._call_model, autograph=False)
                function = traceable.get_concrete_function(specs)
                rollback = Rollback(function, zeroed=self._recurrent_states)
            # Only for a large model does Grappler save more than it costs, as on a tied embedding.
            if self._num_weights <= _MAX_WEIGHTS_TIMES_EXAMPLES:
                function = functions_private.variant(function, passes=())
            self._traced[key] = _TracedCall(function, rollback)
        return self._traced[key]


def recorded_feature_names(reader: TensorReader) -> set[str]:
    """Returns the keys of the features that a checkpoint's probe has, if they are a dict."""
    if _SPECS_KEY not in reader.shapes:
        return set()
    features = _read_specs(reader).get("model")
    return set(features) if isinstance(features, Mapping) else set()


def _with_names(inputs: Inputs, renamed: Mapping[str, str] | None) -> Inputs:
    """Returns the inputs, or their specs, with today's names for the features."""
    if not renamed:
        return inputs
    return {"model": {renamed.get(name, name): value for name, value in inputs["model"].items()}}


def _compare_outputs(
    found: Sequence[tf.Tensor], expected: Sequence[tf.Tensor], rounding: float
) -> str | None:
    """Returns how the outputs differ by more than `rounding`, if they do."""
    if [output.shape for output in found] != [output.shape for output in expected]:
        return "its outputs have other shapes"
    # Rounding can tip a choice between two classes, and the floats behind it then tell.
    has_floats = any(output.dtype.is_floating for output in expected)
    may_tip = rounding == _ROUNDING_IN_HALF_PRECISION or (rounding == _ROUNDING and has_floats)
    for now, then in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        if now.dtype.kind == then.dtype.kind == "f":
            if difference := _compare_floats(now, then, rounding):
                return difference
        elif not (may_tip or np.array_equal(now, then)):
            return "its outputs for the same inputs differ"
    return None


def _compare_floats(now: np.ndarray, then: np.ndarray, rounding: float) -> str | None:
    largest = np.abs(then[np.isfinite(then)]).max(initial=0)
    is_close = np.isclose(now, then, rtol=0, atol=rounding * largest + 1e-7, equal_nan=True)
    if is_close.all():
        return None
    worst = np.where(is_close, 0, np.abs(now - then)).argmax()
    return f"an output that was {then[worst]:.4g} is now {now[worst]:.4g}"


def create_only_seeds(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Creates a variable if it is a seed generator's state, and refuses any other."""
    if "seed_generator_state" not in (options.get("name") or ""):
        raise ValueError("calling it would build layers that training does not use")
    return create(**options)


def _has_symbolic_inputs(layer: Layer) -> bool:
    """Returns whether the layer is a model that was made from an Input."""
    inputs = getattr(layer, "inputs", None) if isinstance(layer, MODELS) else None
    if not (isinstance(inputs, list) and inputs):
        return False
    # A subclassed model may have `inputs` of its own, which are no tensors.
    return all(hasattr(tensor, "shape") for tensor in inputs)


def _values_for(inputs: list[keras.KerasTensor]) -> Nest:
    """Returns made-up values for a model's symbolic inputs."""

    def value_for(symbolic: keras.KerasTensor) -> tf.Tensor:
        # Where a size is unknown, there are 2 examples, and 16 along any other axis.
        shape = [size or (16 if axis else 2) for axis, size in enumerate(symbolic.shape)]
        if not tf.as_dtype(symbolic.dtype).is_floating:
            return tf.zeros(shape, symbolic.dtype)
        return tf.cast(np.sin(np.arange(np.prod(shape))).reshape(shape), symbolic.dtype)

    values = [value_for(symbolic) for symbolic in inputs]
    return values[0] if len(values) == 1 else values


def _thinned(output: tf.Tensor) -> tf.Tensor:
    """Returns at most `_MAX_VALUES` of an output's values, evenly spaced."""
    values = tf.reshape(output, [-1])
    # The stride is odd, so that it does not stay on a few channels.
    stride = (tf.size(values) // _MAX_VALUES + 1) | 1
    return values[::stride]


def _numbered(kind: str, tensors: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    """Returns the "inputs" or the "outputs" by their keys in a checkpoint."""
    return {f"probe/{kind}/{place}": tensor for place, tensor in enumerate(tensors)}


def _read_numbered(reader: TensorReader, kind: str) -> list[tf.Tensor]:
    count = sum(key.startswith(f"probe/{kind}/") for key in reader.shapes)
    return [reader.read(f"probe/{kind}/{place}") for place in range(count)]


def _read_specs(reader: TensorReader) -> BatchSpec:
    return tf_private.parse_specs(reader.read(_SPECS_KEY).numpy())
