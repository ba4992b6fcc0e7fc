"""Scores outputs that were computed elsewhere, by the Task's own losses and metrics.

Each batch is paired with its outputs. The Task's validation step then runs as always, but where it
calls the model, it gets those outputs. So masks, penalties and metrics of any kind apply as they do
to a checkpoint.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from controller.compat import export_private, keras_compat, keras_private, tf_private
from controller.engine.evaluation.distributed import ScoringDevices
from controller.engine.evaluation.evaluator import TaskEvaluator
from controller.engine.inputs.reader import PassReader
from controller.engine.model.built_model import BuiltModel
from controller.engine.step.factory import StepFactory
from controller.engine.step.validation_step import ValidationStep
from controller.jobs.export import runtime
from controller.jobs.export.model_call import ModelCall
from controller.jobs.export.runtime import Call
from controller.runners.summaries import SummaryGate
from controller.solver import steps, weighted
from controller.types import Batch, Logs, Model, Nest

Scores = dict[str, float]


def of_model(built: BuiltModel, batches: PassReader, num_steps: int | None) -> Scores:
    """Returns the model's own scores on the first `num_steps` batches, or on all."""
    evaluator = _evaluator(built, batches, built.builder.step_factory)
    return _score(evaluator, num_steps)


class OutputScorer:
    """Scores any function that stands for the model."""

    def __init__(self, built: BuiltModel, batches: PassReader, model_call: ModelCall) -> None:
        self._built = built
        self._batches = batches
        self._model_call = model_call
        self._pairs = _PairedBatches(batches, model_call)
        self._is_used = False
        factory = _SubstitutingFactory(
            task=built.task,
            usual=built.builder.step_factory,
            batches=batches,
            on_use=self._note_use,
        )
        self._evaluator = _evaluator(built, self._pairs, factory)

    def is_faithful(self) -> bool:
        """Returns whether the Task's step scores the model's outputs for the features as they are.

        It may instead change the features first, or call only parts of the model.
        """
        if not self._is_used:
            return False
        usual = of_model(self._built, self._batches, num_steps=1)
        try:
            substituted = self.score(self._model_call.peek, num_steps=1)
        except tf.errors.InvalidArgumentError:  # The step expects outputs of another size.
            return False
        return _are_close(usual, substituted)

    def score(self, call: Call, num_steps: int | None) -> Scores:
        """Returns the scores of what `call` gives, for the first `num_steps` batches or for all."""
        self._pairs.call = call
        return _score(self._evaluator, num_steps)

    def _note_use(self) -> None:
        self._is_used = True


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
      on_use: Is called whenever the model returns the given outputs.
    """

    usual: StepFactory
    batches: PassReader
    on_use: Callable[[], None]

    def runs_eagerly(self, model: Model) -> bool:
        return self.usual.runs_eagerly(model)

    def validation_step(self, model: Model, reader: PassReader) -> ValidationStep:
        step = self.usual.validation_step(model, self.batches)

        def call(pair: Batch) -> tuple[Logs, Sequence[weighted.Ratio]]:
            batch, given = pair
            with _giving(model, given, self.on_use):
                return step.call(batch)

        return dataclasses.replace(step, call=call)


@contextlib.contextmanager
def _giving(model: Model, given: Sequence[Nest], on_use: Callable[[], None]) -> Iterator[None]:
    """Has the model return `given` in place of any outputs of its own that have their shapes."""
    own_call = tf_private.with_autograph(model.call)
    states = keras_compat.recurrent_states(model)

    @tf.autograph.experimental.do_not_convert
    def call(*args: Nest, **kwargs: Nest) -> Nest:
        # The model still runs, for its masks and penalties. TensorFlow prunes the rest.
        with keras_compat.variables_restored(states):
            own = own_call(*args, **kwargs)
        outputs = _replaced(own, given)
        if outputs is not own:
            on_use()
        return outputs

    # A tf.function of the user's must neither reuse a usual trace, nor keep this one.
    purpose = object()
    with (
        export_private.calling_instead(model, call),
        tf_private.keeping_traces_apart(lambda: purpose),
    ):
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
        leaves[number] = output
    return tf.nest.pack_sequence_as(own, leaves)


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


def _score(evaluator: TaskEvaluator, num_steps: int | None) -> Scores:
    scores = evaluator.evaluate(num_steps or -1)
    assert scores is not None  # Only a stop token cuts an evaluation short, and there is none.
    return scores


def _are_close(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    def is_close(one: float, other: float) -> bool:
        are_both_nan = math.isnan(one) and math.isnan(other)
        return are_both_nan or math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-6)

    return first.keys() == second.keys() and all(is_close(first[key], second[key]) for key in first)
