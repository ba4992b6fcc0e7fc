"""Notices a loop that went wrong, and finds the step and the examples to name."""

import collections
import math
import time
from collections.abc import Callable

from controller.compat import keras_compat
from controller.engine.inputs import bad_input
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.training_state import TrainingState
from controller.engine.step.guard import Guard
from controller.engine.training import divergence
from controller.engine.training.example_ranking import Examiner, Example
from controller.engine.training.graph_loop import InnerLoop, LoopResult
from controller.errors import Diverged
from controller.policy import spikes
from controller.records.timeline import BadStep
from controller.runners import finite
from controller.support.messages import some

_MAX_SECS_TAKEN_AGAIN = 10
BLOW_UP_STEPS = 100  # How far back the start of one is looked for.


class Faults:
    def __init__(
        self,
        built: BuiltModel,
        state: TrainingState,
        examiner: Examiner,
        *,
        can_rewind: bool,
        can_blame: bool,
    ) -> None:
        self._step = built.step
        self._reader = built.training_reader()
        self._model = built.model
        self._state, self._examiner, self._can_blame = state, examiner, can_blame
        # A worker cannot take a step by itself, and has only a part of the batch.
        self._is_alone = built.builder.replicas.workers.count == 1
        self._weights = finite.FiniteCheck(state.weights)
        self._rewinder = divergence.Rewinder(state.saved.values())
        self._can_rewind = can_rewind and self._is_alone and self._rewinder.is_affordable
        self._marked_at = -math.inf
        self._losses = collections.deque[float](maxlen=BLOW_UP_STEPS)

    def before_loop(self, num_steps: int) -> None:
        self._marked_at = -math.inf
        if self._can_rewind and num_steps > 1:
            self._rewinder.mark()
            self._marked_at = time.monotonic()

    def require_finite(self, taken: LoopResult, loop: InnerLoop | None) -> None:
        """With a `loop`, it may take the steps again to find the first that was not."""
        self._losses.extend(taken.losses[-BLOW_UP_STEPS:].tolist())
        if not (fault := self._fault(taken)):
            return
        jump = spikes.start_of_blow_up(taken.last, list(self._losses))
        step = taken.last if not math.isfinite(taken.loss) or len(taken.losses) == 1 else None
        mend: Callable[[], None] = self._replace_non_finite
        is_quick = time.monotonic() - self._marked_at < _MAX_SECS_TAKEN_AGAIN
        if loop and is_quick and (first := self._bisect(loop, taken)):
            fault, step, mend = first, int(self._step.count), self._rewinder.rewind
        if jump:  # Then the weights are at fault, and no example of the last batch.
            cause = f"The loss had jumped at step {jump.step}, to {jump.loss:.4g}."
            error = self._with_advice(fault, cause, "max_bad_steps with spike_factor")
            error.began_at = jump.step
            raise error
        raise self._with_advice(
            fault, self._broken_examples(step, mend) if step else "", "max_bad_steps"
        )

    def get_past(self, guard: Guard, step: int) -> BadStep:
        """One that `guard` has taken back. Raises if it is one too many."""
        bad = BadStep(step, guard.describe_fault(), self._names(step, lambda each: each.stands_out))
        if guard.count_bad_step() > (allowed := guard.limits.max_bad_steps):
            raise Diverged(
                f"Training diverged at step {step}: {bad.describe()} That is one bad step more "
                f"than Experiment.max_bad_steps = {allowed} allows."
            )
        self._reader.seek(step)
        return bad

    def blame_input(self) -> None:
        """Raises if the step fails on an example, or one cannot be read."""
        for suspect in self._reader.suspects(int(self._step.count)):
            if self._is_alone:
                bad_input.explain(self._step.function, suspect, self._model, self._reader.sample)

    def _fault(self, taken: LoopResult) -> Diverged | None:
        if not math.isfinite(taken.loss):
            return finite.diverged("the loss", f"at step {taken.last}")
        weight = self._weights.first_non_finite()
        return finite.diverged(weight, finite.during(taken.first, taken.last)) if weight else None

    def _bisect(self, loop: InnerLoop, taken: LoopResult) -> Diverged | None:
        """Leaves the rewinder's mark just before the first fault."""
        faults = []

        def train(num_steps: int) -> bool:
            self._reader.seek(int(self._step.count))
            faults.append(self._fault(loop(num_steps)))
            return faults[-1] is None

        self._step.summaries.close()
        span = taken.first, taken.last
        is_found = divergence.replay_to_first_bad_step(self._rewinder, *span, train)
        return faults[-1] if is_found else None

    def _replace_non_finite(self) -> None:
        divergence.replace_non_finite(self._weights.watched)

    def _broken_examples(self, step: int, mend: Callable[[], None]) -> str:
        """`mend` gives the model finite weights to try them on."""
        with keras_compat.variables_restored(self._state.saved.values()):
            mend()
            names = self._names(step, lambda each: not each.is_finite)
        return f"The loss or gradient is not finite for {some(names, 'example')}." if names else ""

    def _with_advice(self, fault: Diverged, cause: str, settings: str) -> Diverged:
        advice = f"Experiment.{settings} can get past a bad example."
        if self._can_blame:
            advice = f"--mode=blame looks into it, and {advice}"
        return Diverged("\n".join(filter(None, [fault.message, cause, advice])))

    def _names(self, step: int, wanted: Callable[[Example], bool]) -> list[str]:
        suspect = next(self._reader.suspects(step), None) if self._is_alone else None
        return self._examiner.names(suspect, wanted) if suspect else []
