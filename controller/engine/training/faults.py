"""Notices a loop that went wrong, and finds the step and the examples to name."""

import collections
import math
import time
from collections.abc import Callable

from controller.compat import keras_compat
from controller.engine.inputs import bad_input
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.training_state import TrainingState
from controller.engine.step.guard import BadStepGuard
from controller.engine.training import divergence
from controller.engine.training.example_ranking import Example, ExampleRanker
from controller.engine.training.graph_loop import InnerLoop, LoopResult
from controller.errors import Diverged
from controller.policy import spikes
from controller.records.timeline import BadStep
from controller.runners import finite
from controller.support.messages import some

BLOW_UP_STEPS = 100  # The start of a blow-up is looked for this many steps back.
_MAX_SECS_TAKEN_AGAIN = 10  # A loop that took longer is not taken again to find its first fault.
_MAY_BE_AN_ID = (
    "On a GPU, an id or a label that is out of range also shows in this way. "
    "A launch with one worker would name the example."
)


class Faults:
    """Checks what each inner loop did, and explains a failure or a divergence.

    Args:
      can_rewind: Whether steps that are taken again would be the same steps.
      can_blame: Whether `--mode=blame` works on this run, so that a message may advise it.
    """

    def __init__(
        self,
        *,
        built: BuiltModel,
        state: TrainingState,
        example_ranker: ExampleRanker,
        can_rewind: bool,
        can_blame: bool,
    ) -> None:
        self._step = built.step
        self._reader = built.training_reader()
        self._model = built.model
        self._state = state
        self._example_ranker = example_ranker
        self._can_blame = can_blame
        # One of several workers cannot take a step by itself, and has only a part of the batch.
        self._is_alone = built.builder.replicas.workers.count == 1
        self._is_on_gpu = built.builder.replicas.kind == "GPU"
        self._weight_check = finite.FiniteCheck(state.weights)
        self._rewinder = divergence.Rewinder(state.saved.values())
        self._can_rewind = can_rewind and self._is_alone and self._rewinder.is_affordable
        self._marked_at = -math.inf
        self._losses = collections.deque[float](maxlen=BLOW_UP_STEPS)

    def before_loop(self, num_steps: int) -> None:
        """Marks the state, if it can, so that the coming loop can be taken again."""
        self._marked_at = -math.inf
        if self._can_rewind and num_steps > 1:
            self._rewinder.mark()
            self._marked_at = time.monotonic()

    def require_finite(self, result: LoopResult, loop: InnerLoop | None) -> None:
        """Raises Diverged if a loop has left the loss or a weight non-finite.

        Given the `loop`, it may take the steps again to find the first that did so.
        """
        self._losses.extend(result.losses[-BLOW_UP_STEPS:].tolist())
        fault = self._fault_in(result)
        if fault is None:
            return
        jump = spikes.start_of_blow_up(result.last, list(self._losses))

        is_last_step = not math.isfinite(result.loss) or len(result.losses) == 1
        step = result.last if is_last_step else None
        mend: Callable[[], None] = self._replace_non_finite
        was_quick = time.monotonic() - self._marked_at < _MAX_SECS_TAKEN_AGAIN
        first_fault = self._bisect(loop, result) if loop and was_quick else None
        if first_fault:
            fault = first_fault
            step = int(self._step.count)
            mend = self._rewinder.rewind

        if jump:  # Then the weights are at fault, and no example of the last batch.
            cause = f"The loss had jumped at step {jump.step}, to {jump.loss:.4g}."
            error = self._with_advice(fault, cause, settings="max_bad_steps with spike_factor")
            error.began_at = jump.step
            raise error
        cause = self._describe_broken_examples(step, mend) if step else ""
        if self._is_on_gpu and not self._is_alone and not math.isfinite(result.loss):
            cause = _MAY_BE_AN_ID
        raise self._with_advice(fault, cause, settings="max_bad_steps")

    def get_past(self, guard: BadStepGuard, step: int) -> BadStep:
        """Records a step that `guard` has taken back, or raises if it is one too many."""
        fault = guard.describe_fault()
        examples = self._name_examples(step, lambda example: example.stands_out)
        bad_step = BadStep(step, fault, examples)
        allowed = guard.limits.max_bad_steps
        if guard.count_bad_step() > allowed:
            raise Diverged(
                f"Training diverged at step {step}: {bad_step.describe()} That is one bad step "
                f"more than Experiment.max_bad_steps = {allowed} allows."
            )
        self._reader.seek(step)
        return bad_step

    def blame_input(self, step: int) -> None:
        """Raises if the step fails on an example at about `step`, or one cannot be read."""
        for suspect in self._reader.suspects(step):
            # An eager step's own traceback shows more.
            if self._is_alone and not self._step.tracer.is_eager:
                function = self._step.refusing_function
                bad_input.explain(function, suspect, self._model, self._reader.sample)

    def _fault_in(self, result: LoopResult) -> Diverged | None:
        if not math.isfinite(result.loss):
            return finite.diverged("the loss", f"at step {result.last}")
        if weight := self._weight_check.first_non_finite():
            return finite.diverged(weight, finite.during(result.first, result.last))
        return None

    def _bisect(self, loop: InnerLoop, result: LoopResult) -> Diverged | None:
        """Returns a loop's first fault, and leaves the rewinder's mark just before that."""
        faults = []

        def train(num_steps: int) -> bool:
            self._reader.seek(int(self._step.count))
            faults.append(self._fault_in(loop(num_steps)))
            return faults[-1] is None

        self._step.summaries.close()
        is_found = divergence.replay_to_first_bad_step(
            self._rewinder, good=result.first, bad=result.last, train=train
        )
        return faults[-1] if is_found else None

    def _replace_non_finite(self) -> None:
        divergence.replace_non_finite(self._weight_check.watched)

    def _describe_broken_examples(self, step: int, mend: Callable[[], None]) -> str:
        """Names a step's examples that are not finite, once `mend` has made the weights so."""
        with keras_compat.variables_restored(self._state.saved.values()):
            mend()
            names = self._name_examples(step, lambda example: not example.is_finite)
        return f"The loss or gradient is not finite for {some(names, 'example')}." if names else ""

    def _name_examples(self, step: int, wanted: Callable[[Example], bool]) -> list[str]:
        suspect = next(self._reader.suspects(step), None) if self._is_alone else None
        return self._example_ranker.names(suspect, wanted) if suspect else []

    def _with_advice(self, fault: Diverged, cause: str, *, settings: str) -> Diverged:
        advice = f"Experiment.{settings} can get past a bad example."
        if self._can_blame:
            advice = f"--mode=blame looks into it, and {advice}"
        lines = [fault.message, cause, advice]
        return Diverged("\n".join(line for line in lines if line))
