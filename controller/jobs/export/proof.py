"""Runs an export on the validation split, and finds whether it does what the model does."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from controller.compat import keras_compat
from controller.engine import microbatches
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export import agreement, export_shapes, runtime, scoring
from controller.jobs.export.agreement import Agreement
from controller.jobs.export.formats import ExportFormat
from controller.jobs.export.model_call import ModelCall, NotCallable
from controller.jobs.export.runtime import Call, Runtime, TensorInfo
from controller.jobs.export.scoring import OutputScorer, Scores, Unscorable
from controller.policy.objective import Objective
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.solver import steps
from controller.types import Nest

MAX_LOSS_OF_SCORE = 0.05  # The share of its score that a quantised export may lose.

_TIMED_CALLS = 25
_MAX_TIMING_SECS = 1.0
_USE_FLOATS = "Export it in float32, with --export_format=litert."
_USE_SAVED_MODEL = "Export a SavedModel."
_IS_RANDOM = "the model's outputs are random"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Proof:
    """What was measured of an export.

    Attributes:
      runtime: The library that ran it.
      split: The split that it ran on.
      scores, checkpoint_scores: The export's and the checkpoint's, on the same examples.
      why_unscored: Why it has no `scores`, if it has none.
      quantised: What it holds as 8-bit integers, if anything.
      examples: The number of examples for which the outputs were compared.
      differing_examples: For how many of them the outputs differ by more than rounding.
      largest_difference: That between one of its outputs and the model's.
      latency_ms: The median time of a call on one example.
    """

    runtime: str
    split: str
    scores: Scores | None = None
    checkpoint_scores: Scores | None = None
    why_unscored: str | None = None
    quantised: str | None = None
    examples: int = 0
    differing_examples: int = 0
    largest_difference: float | None = None
    latency_ms: float | None = None
    inputs: Sequence[TensorInfo] = ()
    outputs: Sequence[TensorInfo] = ()
    class_names: Sequence[str] | None = None


class Fault(NamedTuple):
    """Why an export must not be published, and what the user can do instead."""

    problem: str
    remedy: str


class Prover:
    """Scores the checkpoint when it is made, in the run's own precision, and later its export.

    Args:
      objective: The run's, which judges a quantised export.
      eval_steps: How many batches the run's evaluations take, if not all.
    """

    def __init__(
        self, scored: ScoredModel, objective: Objective | None, eval_steps: int | None
    ) -> None:
        self._built = built = scored.built
        self._objective = objective
        self._batches = built.builder.one_pass(built.split, built.builder.inputs(built.split))
        self._has_validation = built.split != TRAIN_SPLIT
        self._num_steps = eval_steps if self._has_validation else 1
        self._checkpoint_scores: Scores | None = None
        self._why_unscorable: str | None = None
        if self._has_validation:
            self._score_checkpoint()
        else:
            self._why_unscorable = "the run has no validation split"

    def _score_checkpoint(self) -> None:
        if self._batches.is_endless and self._num_steps is None:
            raise ConfigError(
                f"An export is scored on the {self._built.split!r} data set, which never ends. "
                "Remove its repeat(), or set EvalHook.eval_steps."
            )
        usual = scoring.of_model(self._built, self._batches, self._num_steps)
        own = scoring.of_own_evaluate(self._built, self._batches, self._num_steps, usual)
        self._checkpoint_scores = own or usual
        if own:
            self._why_unscorable = "the model's own evaluate changes the data or the scores"

    def measure(self, loaded: Runtime) -> Proof:
        """Runs the export, and returns what that shows."""
        source = self._batches.source
        proof = Proof(
            runtime=loaded.name,
            split=self._built.split,
            checkpoint_scores=self._checkpoint_scores,
            quantised=loaded.quantised,
            inputs=loaded.inputs or (),
            outputs=loaded.outputs or (),
            class_names=source.class_names if source else None,
        )
        try:
            model_call = ModelCall(self._built)
        except NotCallable as why:
            return dataclasses.replace(proof, why_unscored=str(why))
        if loaded.call is None:
            return dataclasses.replace(
                proof, why_unscored="it has no signature that only calls the model"
            )

        proof = self._with_scores(proof, model_call, loaded.call)
        spec = export_shapes.resized(model_call.spec, model_call.fixed_batch_size)
        return dataclasses.replace(
            proof,
            latency_ms=_latency_ms(loaded.call, model_call),
            inputs=loaded.inputs or runtime.describe(spec, "features"),
            outputs=loaded.outputs or runtime.describe(model_call.output_specs, "outputs"),
        )

    def find_fault(self, proof: Proof, export_format: ExportFormat) -> Fault | None:
        """Returns why an export that was measured so must not be published, if there is a cause."""
        if proof.quantised:
            return self._loss_of_score(proof)
        if export_format.is_converted and not proof.examples:
            return Fault(
                f"The export cannot be checked, since {proof.why_unscored}.", _USE_SAVED_MODEL
            )
        if not Agreement(proof.examples, proof.differing_examples).holds:
            return Fault(
                f"In {proof.runtime}, the export gives other outputs than the model for "
                f"{proof.differing_examples:,} of {proof.examples:,} examples of the "
                f"{proof.split!r} split. The largest difference is "
                f"{proof.largest_difference:.3g}.",
                "Export it in another format.",
            )
        return None

    def _with_scores(self, proof: Proof, model_call: ModelCall, call: Call) -> Proof:
        """Makes one pass, which both compares the outputs and scores them."""
        if _is_random(model_call):
            return dataclasses.replace(proof, why_unscored=_IS_RANDOM)

        compared = Agreement()

        def call_and_compare(features: Nest) -> Sequence[Nest]:
            found = call(features)
            compared.add(model_call(features), found, int(steps.count_examples(features)))
            return found

        scores = None
        why_unscored = None
        with keras_compat.variables_restored(keras_compat.recurrent_states(model_call.model)):
            try:
                scorer = self._scorer(model_call)
            except Unscorable as why:
                why_unscored = str(why)
                for batch in itertools.islice(self._batches, self._num_steps):
                    call_and_compare(batch[0])
            else:
                scores = scorer.score(call_and_compare, self._num_steps)
        # A draw may seldom change an output, as when a confident policy samples its action.
        if model_call.draws and not compared.holds and not proof.quantised:
            return dataclasses.replace(proof, why_unscored=_IS_RANDOM)
        return dataclasses.replace(
            proof,
            scores=scores,
            why_unscored=why_unscored,
            examples=compared.examples,
            differing_examples=compared.differing,
            largest_difference=compared.largest_difference,
        )

    def _scorer(self, model_call: ModelCall) -> OutputScorer:
        """Returns what scores the export's outputs, or raises Unscorable."""
        if self._why_unscorable:
            raise Unscorable(self._why_unscorable)
        return OutputScorer(self._built, self._batches, model_call)

    def _loss_of_score(self, proof: Proof) -> Fault | None:
        """Returns the fault of a quantised export that loses too much, or whose loss is unknown."""
        if not (proof.scores and proof.checkpoint_scores):
            problem = f"What quantising costs cannot be measured, since {proof.why_unscored}."
            return Fault(problem, _USE_FLOATS)
        modes = _deciding_metrics(proof.scores, self._objective, proof.split)
        if not modes:
            return Fault(
                "What quantising costs cannot be judged, since the export's scores have no loss "
                "and no accuracy.",
                f"Name one of {', '.join(proof.scores)} as best_metric, or export it in float32.",
            )
        for name, mode in modes.items():
            before = proof.checkpoint_scores[name]
            after = proof.scores[name]
            lost = before - after if mode == "max" else after - before
            is_within_limit = lost <= MAX_LOSS_OF_SCORE * abs(before)  # A NaN is not.
            if not is_within_limit:
                return Fault(
                    f"Quantising takes {proof.split}/{name} from {before:.4g} to {after:.4g}, "
                    f"which is worse by more than {MAX_LOSS_OF_SCORE:.0%}.",
                    _USE_FLOATS,
                )
        return None


def _deciding_metrics(scores: Scores, objective: Objective | None, split: str) -> dict[str, str]:
    """Returns the mode of each metric that a quantised export is judged by, by name.

    Accuracies go before the loss, since a small loss moves by a large share for no harm.
    """
    if objective and objective.split == split:
        name = objective.metric.partition("/")[2]
        if name != "loss" and name in scores:
            return {name: objective.mode}
    if accuracies := [name for name in scores if name == "acc" or name.endswith("accuracy")]:
        return dict.fromkeys(accuracies, "max")
    return {"loss": "min"} if "loss" in scores else {}


def _is_random(model_call: ModelCall) -> bool:
    """Returns whether the model gives other outputs each time, as a VAE does."""
    return not agreement.are_same(model_call.sample_outputs, model_call.peek(model_call.sample))


def _latency_ms(call: Call, model_call: ModelCall) -> float | None:
    """Returns the time of one example, or None if the model cannot take one by itself."""
    if (model_call.fixed_batch_size or 1) > 1:
        return None
    features = microbatches.rows(model_call.sample, 0, 1)
    try:
        model_call(features)
    except tf.errors.InvalidArgumentError:  # Its code has the batch size written into it.
        return None
    call(features)  # The first call of a shape allocates.
    secs: list[float] = []
    while len(secs) < _TIMED_CALLS and sum(secs) < _MAX_TIMING_SECS:
        began = time.perf_counter()
        call(features)
        tf.test.experimental.sync_devices()  # A GPU may not have finished yet.
        secs.append(time.perf_counter() - began)
    return 1000 * statistics.median(secs)
