"""Checks that a Task's own serving signature gives the same once it has been saved and loaded."""

import logging
from collections.abc import Callable

import tensorflow as tf

from controller.compat import graphs, tf_private
from controller.engine.model.loader import ScoredModel
from controller.jobs.export import agreement, runtime
from controller.solver import steps
from controller.support.messages import describe_failure
from controller.types import Nest

_log = logging.getLogger("epicycle")

_FILE_WRITING_OPS = {"Save", "SaveSlices", "SaveV2", "WriteFile"}


def require_same(
    name: str,
    signature: tf.types.experimental.PolymorphicFunction,
    loaded: Callable[..., Nest],
    scored: ScoredModel,
) -> None:
    """Compares the two on a batch's features if they take those, and else on made-up inputs."""
    if _has_side_effects(signature):
        _log.debug("The signature %r is not checked, since it writes to a variable or file.", name)
        return
    arguments = _arguments_for(signature.input_signature, scored)
    try:
        expected = runtime.leaves_of(signature(*arguments))
    except (tf.errors.OpError, TypeError) as error:  # It may want a JPEG, for one.
        _log.debug("The signature %r is not checked. %s", name, describe_failure(error))
        return
    is_random = not agreement.are_same(expected, runtime.leaves_of(signature(*arguments)))
    found = runtime.leaves_of(loaded(*arguments))
    if not (is_random or agreement.are_same(expected, found)):
        scored.acceptance.require(
            f"Saved and loaded again, the signature {name!r} gives other outputs.",
            "Keep all that it computes with in variables or layers of the model or the Task.",
        )


def _has_side_effects(signature: tf.types.experimental.PolymorphicFunction) -> bool:
    """Returns whether a call would change something, as a stateful RNN or a training step does."""
    graph = signature.get_concrete_function()
    written = tf_private.variables_used_by(graph, written=True)
    return bool(written or graphs.ops_in(graph) & _FILE_WRITING_OPS)


def _arguments_for(specs: Nest, scored: ScoredModel) -> Nest:
    sample = scored.built.reader.sample
    features = sample[0] if steps.has_labels(sample) else sample
    wanted = tf.nest.flatten(specs)
    at_hand = runtime.leaves_of(features)
    pairs = zip(wanted, at_hand, strict=False)
    if len(wanted) == len(at_hand) and all(spec.is_compatible_with(leaf) for spec, leaf in pairs):
        return tf.nest.pack_sequence_as(specs, at_hand)
    return tf.nest.map_structure(_made_up, specs)


def _made_up(spec: tf.TypeSpec) -> tf.Tensor:
    shape = [1 if size is None else size for size in spec.shape] if spec.shape.rank else []
    return tf.fill(shape, "a word") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)
