"""Scores outputs that were computed elsewhere, by the Task's own losses and metrics.

Each batch is paired with its outputs. The Task's validation step then runs as always, but where it
calls the model, it gets those outputs. So masks, penalties and metrics of any kind apply as they do
to a checkpoint.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from controller.compat import export_private, keras_compat, keras_private, tf_private
from controller.engine.evaluation.distributed import ScoringDevices
from controller.engine.evaluation.evaluator import TaskEvaluator
from controller.engine.inputs.reader import PassReader
from controller.engine.model.built_model import BuiltModel
from controller.engine.step.factory import StepFactory
from controller.engine.step.validation_step import ValidationStep
from controller.jobs.export import portable, runtime
from controller.jobs.export.model_call import ModelCall
from controller.jobs.export.runtime import Call
from controller.runners.summaries import SummaryGate
from controller.solver import steps, weighted
from controller.support.messages import describe_failure
from controller.types import Batch, Logs, Model, Nest

Scores = dict[str, float]

_log = logging.getLogger("epicycle")

# Two passes over the same outputs differ by no more than this share of a score.
_TOLERANCE = 1e-4
# A model's own `evaluate` may use other kernels, and so round otherwise in 16 bits.
_TOLERANCE_OF_OWN_EVALUATE = 1e-2


class Unscorable(Exception):
    """The validation step cannot score an export. The message says why."""


def of_model(built: BuiltModel, batches: PassReader, num_steps: int | None) -> Scores:
    """Returns the model's own scores on the first `num_steps` batches, or on all."""
    evaluator = _evaluator(built, batches, built.builder.step_factory)
    return _score(evaluator, num_steps)


def of_own_evaluate(
    built: BuiltModel, batches: PassReader, num_steps: int | None, usual: Scores
) -> Scores | None:
    """Returns the scores of a model's own `evaluate`, if it has one that changes the `usual` ones.

    Such a method may prepare the data first, and then only its scores are the checkpoint's.
    """
    factory = built.builder.step_factory
    if not factory.describe_evaluation(built.model):
        return None
    own = _score(_evaluator(built, batches, factory), num_steps, is_whole=True)
    has_the_usual = usual.keys() & own.keys() and _are_close(usual, own, _TOLERANCE_OF_OWN_EVALUATE)
    return None if has_the_usual else own


class OutputScorer:
    """Scores any function that stands for the model.

    Raises:
      Unscorable: If the Task's step does not score the model's outputs for the features as they
        are. It may instead change the features first, or call only parts of the model.
    """

    def __init__(self, built: BuiltModel, batches: PassReader, model_call: ModelCall) -> None:
        self._pairs = _PairedBatches(batches, model_call)
        try:
            self._evaluator = self._make_evaluator(built, batches, gives_own=False)
            with_own = _score(self._make_evaluator(built, batches, gives_own=True), num_steps=1)
            with_same = self._score(model_call.peek, num_steps=1)
            with_other = self._score(lambda x: _made_different(model_call.peek(x)), num_steps=1)
        except Exception as error:  # The user's step may expect another size or type of output.
            _log.info("The validation step fails on given outputs. %s", describe_failure(error))
            raise Unscorable("the validation step does not take the export's outputs") from error
        if not _are_close(with_own, with_same, _TOLERANCE):
            raise Unscorable(
                "the validation step does not call the model on the features as they are"
            )
        if _are_close(with_same, with_other, tolerance=0):
            raise Unscorable("the validation step does not compute its scores from the outputs")
        # A loss that all comes from `add_loss` would be the checkpoint's, and not the export's.
        self._has_own_loss = with_same.get("loss") == with_other.get("loss")

    def score(self, call: Call, num_steps: int | None) -> Scores:
        """Returns the scores of what `call` gives, for the first `num_steps` batches or for all."""
        scores = self._score(call, num_steps)
        if self._has_own_loss:
            scores.pop("loss", None)
        return scores

    def _score(self, call: Call, num_steps: int | None) -> Scores:
        self._pairs.call = call
        return _score(self._evaluator, num_steps)

    def _make_evaluator(
        self, built: BuiltModel, batches: PassReader, *, gives_own: bool
    ) -> TaskEvaluator:
        factory = _SubstitutingFactory(
            task=built.task, usual=built.builder.step_factory, batches=batches, gives_own=gives_own
        )
        return _evaluator(built, self._pairs, factory)


class _PairedBatches(PassReader):
    """Yields each batch with the outputs that `call` gives for its features."""

    def __init__(self, batches: PassReader, model_call: ModelCall) -> None:
        super().__init__(batches.split, batches.batch_size)
        self._batches = batches
        self.call: Call = model_call.peek
        self.num_batches = batches.num_batches
        self.spec = (batches.spec, runtime.leaves_of(model_call.output_specs))

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._batches:
            yield batch, [tf.identity(output) for output in self.call(batch[0])]


@dataclasses.dataclass(frozen=True)
class _SubstitutingFactory(StepFactory):
    """Makes the Task's usual validation step, for `_PairedBatches`.

    Attributes:
      usual: The Task's own factory.
      batches: The batches without their outputs.
      gives_own: Whether the model returns its own outputs after all, as plain values. Keras would
        otherwise compute a loss from the exact logits behind a sigmoid, which no export returns.
    """

    usual: StepFactory
    batches: PassReader
    gives_own: bool

    def runs_eagerly(self, model: Model) -> bool:
        return self.usual.runs_eagerly(model)

    def validation_step(self, model: Model, reader: PassReader) -> ValidationStep:
        step = self.usual.validation_step(model, self.batches)

        def call(pair: Batch) -> tuple[Logs, Sequence[weighted.Ratio]]:
            batch, given = pair
            with _giving(model, None if self.gives_own else given):
                return step.call(batch)

        return dataclasses.replace(step, call=call)


@contextlib.contextmanager
def _giving(model: Model, given: Sequence[Nest] | None) -> Iterator[None]:
    """Has the model return `given` in place of any outputs of its own that have their shapes.

    With None, it returns copies of its own.
    """
    own_call = tf_private.with_autograph(model.call)
    states = keras_compat.recurrent_states(model)

    @tf.autograph.experimental.do_not_convert
    def call(*args: Nest, **kwargs: Nest) -> Nest:
        # The model still runs, for its masks and penalties. TensorFlow prunes the rest.
        with keras_compat.variables_restored(states):
            own = own_call(*args, **kwargs)
        if given is None:
            return _replaced(own, [tf.identity(output) for output in runtime.flat_outputs(own)])
        return _replaced(own, given)

    with export_private.calling_instead(model, call), portable.with_fresh_traces():
        yield


def _replaced(own: Nest, given: Sequence[Nest]) -> Nest:
    """Returns `given`, nested and masked as `own` is. If they do not fit, it returns `own`."""
    leaves = tf.nest.flatten(own)
    numbers = [None if leaf is None else number for number, leaf in enumerate(leaves)]
    order = runtime.flat_outputs(tf.nest.pack_sequence_as(own, numbers))
    if len(order) != len(given):
        return own
    for number, output in zip(order, given, strict=True):
        original = steps.in_full_precision(leaves[number])
        if not (original.dtype == output.dtype and original.shape.is_compatible_with(output.shape)):
            return own
        if isinstance(output, tf.Tensor):
            output = tf.ensure_shape(output, original.shape)
        keras_private.copy_mask(original, output)
        export_private.give_logits_like(original, output)
        leaves[number] = output
    return tf.nest.pack_sequence_as(own, leaves)


def _made_different(outputs: Sequence[Nest]) -> list[Nest]:
    """Returns outputs of the same shapes, with other values that any loss can take."""
    draws = np.random.default_rng(0)

    def different(output: Nest) -> Nest:
        if isinstance(output, tf.RaggedTensor):
            return output.with_flat_values(different(output.flat_values))
        if isinstance(output, tf.SparseTensor):
            return output.with_values(different(output.values))
        if output.dtype.is_floating:
            return tf.constant(draws.uniform(0.1, 0.9, output.shape), output.dtype)
        return tf.zeros_like(output)

    return [different(output) for output in outputs]


def _evaluator(built: BuiltModel, batches: PassReader, factory: StepFactory) -> TaskEvaluator:
    builder = dataclasses.replace(built.builder, step_factory=factory)
    with built.building():
        return TaskEvaluator(
            builder=builder,
            model=built.model,
            batches=batches,
            summaries=SummaryGate(),
            spared=(),
            as_scored=contextlib.nullcontext,
            listener=None,
            devices=ScoringDevices(
                devices=builder.devices[:1], replicas=builder.replicas, held_step=lambda: None
            ),
        )


def _score(evaluator: TaskEvaluator, num_steps: int | None, *, is_whole: bool = False) -> Scores:
    scores = evaluator.evaluate(num_steps or -1, is_whole=is_whole)
    assert scores is not None  # Only a stop token cuts an evaluation short, and there is none.
    return scores


def _are_close(first: Mapping[str, float], second: Mapping[str, float], tolerance: float) -> bool:
    """Returns whether the scores that both have differ by at most this share."""

    def is_close(one: float, other: float) -> bool:
        are_both_nan = math.isnan(one) and math.isnan(other)
        return are_both_nan or math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100)

    return all(is_close(first[key], second[key]) for key in first.keys() & second.keys())
