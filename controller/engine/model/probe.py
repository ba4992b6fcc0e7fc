"""A checkpoint records what the model gave for a few made-up inputs, and every load checks it.

That catches whatever else the outputs depend on: state that is not saved, and edited code.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.checkpoints.tensors import TensorReader
from controller.compat import adapted, graphs, keras_compat, tf_private
from controller.compat.variables import MODELS
from controller.engine import microbatches
from controller.engine.model import computations, made_up
from controller.engine.parts import ModelParts
from controller.engine.rollback import Rollback
from controller.fingerprints import graphs as graph_digests
from controller.solver import steps
from controller.support import generators
from controller.support.messages import describe_failure

_log = logging.getLogger("epicycle")

_MAX_EXAMPLES, _MAX_INPUT_BYTES, _MAX_VALUES = 8, 32 << 10, 512
# As shares of the largest output. TF32 on a GPU moves a deep network's outputs by about 3e-3. Where
# the graph is known to have changed, only the rounding of another formula is allowed for.
_ROUNDING, _ROUNDING_OF_A_REWRITE, _ROUNDING_IN_HALF_PRECISION = 2e-2, 1e-4, 0.1
_GRAPH = "probe/graph"
_PLAIN_CALLS = (keras.Model.call, tf_keras.Model.call)

Inputs = Mapping[str, Any]  # By the path of the layer to call: "model", or one of its parts.


class Probe:
    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts
        self._states = keras_compat.recurrent_states(parts.model)
        self._is_half = any("16" in str(each.compute_dtype) for each in parts.layers.values())
        self._traced: dict[bytes, tuple[Any, Rollback]] = {}
        self._descriptions: dict[int, list[str]] = {}  # By the id of a traced function.
        self._offered: Iterator[Inputs] | None = None  # Until one is chosen.
        self._inputs: Inputs = {}
        self._stored: dict[str, tf.Tensor] = {}

    @property
    def has_choice_to_make(self) -> bool:
        return self._offered is not None

    def offer(self, sample: Any) -> None:
        """Only traces. A launch goes on to seed TensorFlow, which drops what it has made ready."""
        candidates = self._candidates(sample)
        likeliest = list(itertools.islice(candidates, 1))
        self._offered = itertools.chain(likeliest, candidates)
        for inputs in likeliest:
            with contextlib.suppress(Exception):  # `choose_inputs` meets it again.
                self._trace(microbatches.spec_of(inputs))

    def choose_inputs(self) -> None:
        """Takes the first that the model will run on. A Task's own step may call it in any way."""
        offered, self._offered = self._offered or (), None
        why = "it has no call that takes the features, and no part with an Input"
        for inputs in offered:
            try:
                self._outputs(inputs)
            except Exception as error:
                why = describe_failure(error)
                if tf_private.serialize_specs(microbatches.spec_of(inputs)) in self._traced:
                    self._stored = self._describe_call(inputs)  # As for encoded images.
                continue
            if (
                graphs.ops_in(self._trace(microbatches.spec_of(inputs))[0])
                & graphs.STATEFUL_RANDOM_OPS
            ):
                why = "its outputs are random"
                self._stored = self._describe_call(inputs)
                break
            leaves = tf.nest.flatten(inputs, expand_composites=True)
            self._inputs = inputs
            self._stored = {f"probe/inputs/{place}": leaf for place, leaf in enumerate(leaves)}
            self._stored |= self._describe_call(inputs)
            self._stored["probe/is_half"] = tf.constant(self._is_half)
            return
        _log.info("Loading a checkpoint will not check the model's outputs: %s.", why)

    def record(self) -> dict[str, tf.Tensor]:
        outputs = self._outputs(self._inputs) if self._inputs else []
        return self._stored | {f"probe/outputs/{n}": each for n, each in enumerate(outputs)}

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
        if "probe/specs" not in reader.shapes:
            return None
        specs = tf_private.parse_specs(reader.read("probe/specs").numpy())
        inputs = None
        if leaves := _read_all(reader, "inputs"):
            inputs = tf.nest.pack_sequence_as(specs, leaves, expand_composites=True)
        try:
            specs = _with_names(specs, renamed)
            rollback = self._trace(specs)[1]
            found = [] if inputs is None else self._outputs(_with_names(inputs, renamed))
        except Exception as error:
            why = describe_failure(error)
            return None if is_warm_start else f"it no longer runs on the recorded inputs ({why})"
        if is_warm_start and (rollback.advances_seeds or inputs is None):
            return None
        is_rewritten, has_other_limits = self._compare_graph(reader, specs)
        if inputs is None:
            return "it computes its outputs in another way" if is_rewritten else None
        rounding = _ROUNDING_OF_A_REWRITE if is_rewritten else _ROUNDING
        if self._is_half or reader.read("probe/is_half"):
            rounding = _ROUNDING_IN_HALF_PRECISION
        difference = _compare_outputs(found, _read_all(reader, "outputs"), rounding)
        if has_other_limits and not difference:  # The few inputs need not reach a limit.
            return "it clips or compares its values at other limits"
        return difference

    def _describe_call(self, inputs: Inputs) -> dict[str, tf.Tensor]:
        specs = microbatches.spec_of(inputs)
        return {
            "probe/specs": tf.constant(tf_private.serialize_specs(specs)),
            _GRAPH: tf.constant(self._describe_graph(specs)),
        }

    def _describe_graph(self, specs: Any) -> list[str]:
        """Returns the platform, a digest of the graph, and one of its limits."""
        function = self._trace(specs)[0]
        if id(function) not in self._descriptions:
            found = graph_digests.describe(function, self._parts.variables)
            platform = computations.describe_platform(self._parts)
            self._descriptions[id(function)] = [platform, found.whole, found.limits]
        return self._descriptions[id(function)]

    def _compare_graph(self, reader: TensorReader, specs: Any) -> tuple[bool, bool]:
        """Returns whether the graph is known to have changed, and whether its limits have."""
        if _GRAPH not in reader.shapes:
            return False, False
        platform, whole, limits = (each.decode() for each in reader.read(_GRAPH).numpy())
        now = self._describe_graph(specs)
        return (whole != now[1], limits != now[2]) if platform == now[0] else (False, False)

    def _candidates(self, sample: Any) -> Iterator[Inputs]:
        model, layers = self._parts.model, self._parts.layers
        if model.built and type(model).call not in _PLAIN_CALLS:
            features = sample[0] if steps.has_labels(sample) else sample
            leaves = tf.nest.flatten(features, expand_composites=True)
            size = sum(np.asarray(leaf).nbytes for leaf in leaves if leaf is not None)
            count = int(steps.count_examples(features))
            rows = max(min(count, _MAX_EXAMPLES, count * _MAX_INPUT_BYTES // max(size, 1)), 1)
            states = map(adapted.state_of, self._parts.adaptable.values())
            tokens = [each["vocabulary"].numpy() for each in states if "vocabulary" in each]
            for part in [microbatches.take(features, range(rows))] * (rows < count) + [features]:
                yield {"model": made_up.like(features, part, tokens)}
        wired = {
            path: _made_up(layer.inputs)
            for path, layer in layers.items()
            if path.count("/") == 1 and _is_wired(layer)
        }
        if wired:
            yield wired

    def _outputs(self, inputs: Inputs) -> list[tf.Tensor]:
        function, rollback = self._trace(microbatches.spec_of(inputs))
        with rollback.undoing(), tf_private.unoptimized():
            return function(inputs)

    def _trace(self, specs: Any) -> tuple[Any, Rollback]:
        def call(inputs: Inputs) -> list[tf.Tensor]:
            outputs = [
                steps.call_model(self._parts.layers[path], inputs[path], training=False)
                for path in sorted(inputs)
            ]
            leaves = tf.nest.flatten(steps.in_full_precision(outputs), expand_composites=True)
            return [_thinned(leaf) for leaf in leaves if tf.is_tensor(leaf)]

        if (key := tf_private.serialize_specs(specs)) not in self._traced:
            # So that a layer which draws on Keras's global seed draws the same in every process.
            with (
                generators.preserved(),
                keras_compat.seeded(0),
                tf.variable_creator_scope(_only_seeds),
            ):
                function = tf.function(call, autograph=False).get_concrete_function(specs)
                self._traced[key] = function, Rollback(function, zeroed=self._states)
        return self._traced[key]


def recorded_feature_names(reader: TensorReader) -> set[str]:
    """Returns the keys of the features that a checkpoint's probe has, if they are a dict."""
    if "probe/specs" not in reader.shapes:
        return set()
    features = tf_private.parse_specs(reader.read("probe/specs").numpy()).get("model")
    return set(features) if isinstance(features, Mapping) else set()


def _with_names(inputs: Inputs, renamed: Mapping[str, str] | None) -> Inputs:
    if not renamed:
        return inputs
    return {"model": {renamed.get(name, name): each for name, each in inputs["model"].items()}}


def _compare_outputs(
    found: Sequence[tf.Tensor], expected: Sequence[tf.Tensor], rounding: float
) -> str | None:
    if [each.shape for each in found] != [each.shape for each in expected]:
        return "its outputs have other shapes"
    # Rounding can tip a choice between two classes, and the floats behind it then tell.
    may_tip = rounding == _ROUNDING and any(each.dtype.is_floating for each in expected)
    may_tip |= rounding == _ROUNDING_IN_HALF_PRECISION
    for now, then in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        if now.dtype.kind != "f" or then.dtype.kind != "f":
            if not (may_tip or np.array_equal(now, then)):
                return "its outputs for the same inputs differ"
            continue
        allowed = rounding * np.abs(then[np.isfinite(then)]).max(initial=0) + 1e-7
        if not (is_close := np.isclose(now, then, rtol=0, atol=allowed, equal_nan=True)).all():
            worst = np.where(is_close, 0, np.abs(now - then)).argmax()
            return f"an output that was {then[worst]:.4g} is now {now[worst]:.4g}"
    return None


def _only_seeds(create: Any, **options: Any) -> tf.Variable:
    if "seed_generator_state" not in (options.get("name") or ""):
        raise ValueError("calling it would build layers that training does not use")
    return create(**options)


def _is_wired(layer: Any) -> bool:
    """A subclassed model may have `inputs` of its own, which are no tensors."""
    inputs = getattr(layer, "inputs", None) if isinstance(layer, MODELS) else None
    return isinstance(inputs, list) and bool(inputs) and all(hasattr(x, "shape") for x in inputs)


def _made_up(inputs: list[Any]) -> Any:
    def value(each: Any) -> tf.Tensor:
        shape = [size or (16 if axis else 2) for axis, size in enumerate(each.shape)]
        if not tf.as_dtype(each.dtype).is_floating:
            return tf.zeros(shape, each.dtype)
        return tf.cast(np.sin(np.arange(np.prod(shape))).reshape(shape), each.dtype)

    return value(inputs[0]) if len(inputs) == 1 else list(map(value, inputs))


def _thinned(output: tf.Tensor) -> tf.Tensor:
    """At most _MAX_VALUES. The stride is odd, so that it does not stay on a few channels."""
    values = tf.reshape(output, [-1])
    return values[:: tf.size(values) // _MAX_VALUES + 1 | 1]


def _read_all(reader: TensorReader, kind: str) -> list[tf.Tensor]:
    count = sum(key.startswith(f"probe/{kind}/") for key in reader.shapes)
    return [reader.read(f"probe/{kind}/{place}") for place in range(count)]
