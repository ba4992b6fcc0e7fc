"""Calls the callbacks of one call of `controller.fit` in Keras's order, with Keras's numbers."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from controller.compat import keras_compat, keras_private
from controller.engine.training.trainer import TaskTrainer
from controller.hooks.base import Hook
from controller.hooks.checkpoint import DEFAULT_EVERY_SECS, CheckpointHook
from controller.hooks.evaluation import EvalHook
from controller.hooks.keras_callbacks import callback_states as states
from controller.hooks.keras_callbacks.adapter import KerasCallbacks, as_keras_logs
from controller.hooks.summary import SummaryHook
from controller.keras_fit.epochs import AfterTheEnd, CallEpochs, StepsFound
from controller.policy.cadence import Cadence
from controller.policy.durations import StepConverter
from controller.runners.base import Trainer
from controller.types import Callback, MetricValues

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Validation:
    """When a call validates, and on how much.

    Attributes:
      frequency: `validation_freq`, or None if an EvalHook's own cadence takes its place.
      steps: The most batches that a validation scores.
      hides_length: Whether Keras learns of the data's end only by trying one more execution.
    """

    frequency: int | list[int] | None
    steps: int | None
    hides_length: bool

    def is_due_in(self, epoch: int) -> bool:
        every = self.frequency
        if not every:
            return False
        return epoch + 1 in every if isinstance(every, list) else (epoch + 1) % every == 0


class CallSequence(KerasCallbacks):
    """Follows the epochs and the executions of one call.

    Args:
      last_epoch: The call's argument `epochs`.
    """

    _refused: Mapping[str, str] = {}
    _epochs: CallEpochs

    def __init__(
        self,
        callbacks: Sequence[Callback],
        *,
        epochs: CallEpochs,
        last_epoch: int,
        validation: Validation,
    ) -> None:
        super().__init__(callbacks)
        self._epochs = epochs
        self._last_epoch = last_epoch
        self._validation = validation
        self._test_batches = 0  # How many the evaluation that is under way has scored.
        self._untold_test_logs: MetricValues | None = None  # Those of an unfinished execution.
        self._has_warned_of_the_end = False

    def usual_cadences(self) -> dict[type[Hook], Cadence]:
        each_epoch = self._epochs.cadence()
        return {
            SummaryHook: each_epoch,
            CheckpointHook: dataclasses.replace(each_epoch, every_secs=DEFAULT_EVERY_SECS),
            EvalHook: self._epochs.cadence(self._validation.frequency or 1),
        }

    def last_step(self, planned: int) -> int:
        return self._epochs.start_of(self._last_epoch)

    def _count_steps(self, scale: StepConverter) -> Cadence:
        each_epoch = self._epochs.cadence()

        def find_next(step: int) -> int | None:
            # Keras looks at `stop_training` only after an execution.
            if self._per_train_batch or self._model.stop_training:
                return self._epochs.end_of_execution(max(step, self._epochs.first_step))
            return each_epoch.next_after(step)

        period = 1 if self._per_train_batch else each_epoch.every_steps
        return StepsFound(period, find_next=find_next)

    def state_dict(self) -> dict[str, Any]:
        step = self._step
        has_begun = step > self._epochs.first_step
        is_within_execution = has_begun and step != self._epochs.end_of_execution(step - 1)
        stop_waits = is_within_execution and bool(self._model.stop_training)
        return super().state_dict() | {"stop_waits": stop_waits}

    # Training.

    def begin_training(self, trainer: Trainer) -> None:
        stop_waits = self._saved.get("stop_waits")
        super().begin_training(trainer)
        if stop_waits:
            self._model.stop_training = True

    def before_steps(self, step: int) -> None:
        if self._open_epoch is None:
            self._begin_epoch(self._epochs.after(step))
        batch = self._batch_in_epoch(step)
        if batch % self._epochs.steps_per_execution == 0:
            self._call("on_train_batch_begin", batch, {}, on=self._per_train_batch)

    def after_steps(self, step: int, trainer: Trainer) -> None:
        self._step = step
        is_over = self.is_epoch_over(step, is_ending=False)
        self._epoch_logs = dict(trainer.logs()) if is_over else None
        if step != self._epochs.end_of_execution(step - 1):
            return
        if self._per_train_batch:
            self._end_execution(step, trainer.logs(), on=self._per_train_batch)
        if is_over and not self._model.stop_training:
            self._meet_the_end_of_the_data()
        self._obey_stop()

    def is_epoch_over(self, step: int, *, is_ending: bool) -> bool:
        epoch = self._open_epoch
        if epoch is not None and self._epochs.length_of(epoch) == 0:
            return True
        return super().is_epoch_over(step, is_ending=is_ending)

    def end_epoch(self, trainer: Trainer, scores: MetricValues) -> None:
        assert self._open_epoch is not None
        following = self._open_epoch + 1
        last_logs = self._epoch_logs or trainer.logs()
        super().end_epoch(trainer, scores if self._is_reported() else {})
        goes_on = following < min(self._last_epoch, self._epochs.limit)
        if goes_on and not self._model.stop_training and self._epochs.length_of(following) == 0:
            self._begin_epoch_with_no_steps(following, trainer, last_logs)

    def end_diverged(self, trainer: TaskTrainer, validate: Callable[[int], MetricValues]) -> None:
        """Ends as Keras does under TerminateOnNaN, except that no ModelCheckpoint saves.

        Args:
          validate: Scores the model as it is, given the step.
        """
        step = self._step = int(trainer.step)
        logs = trainer.accumulator.results()
        if math.isfinite(logs.get("loss", 0.0)):  # The weights went first, and Keras's next loss.
            logs["loss"] = math.nan
        # The last good file may be all that the script has of its work.
        self.callbacks = [each for each in self.callbacks if not _saves_each_time(each)]
        needs_batch = [
            callback
            for callback in self.callbacks
            if callback in self._per_train_batch or states.is_a(callback, "TerminateOnNaN")
        ]
        self._end_execution(step, logs, on=needs_batch)
        self._request_stop = lambda reason: None  # The run's record is closed.
        self._model.stop_training = True
        self._epoch_logs = logs
        assert self._open_epoch is not None
        is_validated = self._validation.is_due_in(self._open_epoch)
        self.end_epoch(trainer, validate(step) if is_validated else {})
        self._call("on_train_end", self._last_logs)

    def _end_execution(self, step: int, logs: MetricValues, on: Sequence[Callback]) -> None:
        keras_private.set_batch_count(self._model, step - self._epochs.first_step)
        last_batch = self._last_of_execution(self._batch_in_epoch(step - 1) + 1)
        self._call("on_train_batch_end", last_batch, as_keras_logs(logs), on=on)

    def _last_of_execution(self, batches_taken: int) -> int:
        """Returns the number that Keras gives to the last batch of an execution."""
        if keras_compat.is_keras3(self._model):  # It counts a short execution as a whole one.
            return self._epochs.round_up(batches_taken) - 1
        return batches_taken - 1

    def _begin_epoch_with_no_steps(
        self, epoch: int, trainer: Trainer, last_logs: MetricValues
    ) -> None:
        """Begins an epoch whose first execution finds that the data has ended."""
        assert isinstance(trainer, TaskTrainer)
        trainer.accumulator.reset()
        self._epoch_logs = trainer.accumulator.results() or dict(last_logs)
        self._evaluated_at = None
        self._begin_epoch(epoch)
        self._meet_the_end_of_the_data()

    def _meet_the_end_of_the_data(self) -> None:
        """Does what Keras does after an epoch's last batch, if the data has ended there."""
        epochs = self._epochs
        epoch = self._open_epoch
        assert epoch is not None
        length = epochs.length_of(epoch)
        # After one pass tf_keras knows the length, and Keras 3 never does.
        knows_length = epochs.is_one_pass_each and epochs.after_the_end != AfterTheEnd.STOP
        knows_length &= epoch > epochs.first and not keras_compat.is_keras3(self._model)
        if epochs.runs_out_in(epoch) and not knows_length:
            batch = epochs.round_up(length)
            self._call("on_train_batch_begin", batch, {}, on=self._per_train_batch)
        is_as_asked = epochs.is_one_pass_each and epoch == epochs.first
        if length < epochs.steps and not (is_as_asked or self._has_warned_of_the_end):
            self._has_warned_of_the_end = True
            _log.warning(
                "The training data ran out, so epoch %d has %s steps, as in Keras. For whole "
                "epochs, make it repeat for ever, and give steps_per_epoch.",
                epoch + 1,
                f"{length:,}",
            )

    # Validation.

    def has_seen_evaluation(self, step: int) -> bool:
        return not self._is_reported() or super().has_seen_evaluation(step)

    def lets_evaluation_last(self, step: int) -> bool:
        return self._open_epoch is not None and self._validation.is_due_in(self._open_epoch)

    def before_evaluation(self) -> None:
        self._test_batches = 0
        self._untold_test_logs = None
        self._model.stop_evaluating = False
        self._call("on_test_begin", {}, on=self._following_evaluation(self.callbacks))

    def before_test_batch(self, number: int) -> None:
        if number % self._epochs.steps_per_execution == 0:
            self._begin_test_execution(number)

    def after_test_batch(self, number: int, logs: MetricValues) -> None:
        self._test_batches = number + 1
        self._untold_test_logs = logs
        if self._test_batches % self._epochs.steps_per_execution == 0:
            self._end_test_execution()

    def ends_evaluation(self) -> bool:
        return self._untold_test_logs is None and bool(self._model.stop_evaluating)

    def after_evaluation(self, step: int, metrics: MetricValues) -> None:
        self._end_test_execution()
        tried = self._epochs.round_up(self._test_batches)
        if self._tries_another_test_execution(tried):
            self._begin_test_execution(tried)
        self._evaluated_at = step
        following = self._following_evaluation(self.callbacks)
        self._call("on_test_end", as_keras_logs(metrics), on=following)

    def _begin_test_execution(self, number: int) -> None:
        following = self._following_evaluation(self._per_test_batch)
        self._call("on_test_batch_begin", number, {}, on=following)

    def _end_test_execution(self) -> None:
        logs = self._untold_test_logs
        self._untold_test_logs = None
        if logs is not None:
            last_batch = self._last_of_execution(self._test_batches)
            following = self._following_evaluation(self._per_test_batch)
            self._call("on_test_batch_end", last_batch, as_keras_logs(logs), on=following)

    def _tries_another_test_execution(self, batches_tried: int) -> bool:
        """Returns whether Keras would begin one more execution, and find no batch for it."""
        validation = self._validation
        if self._model.stop_evaluating or batches_tried >= (validation.steps or math.inf):
            return False
        if keras_compat.is_keras3(self._model):
            return validation.hides_length
        if validation.steps:
            return True
        earlier_epochs = range(self._epochs.first, self._open_epoch or 0)
        return validation.hides_length and not any(map(validation.is_due_in, earlier_epochs))

    def _is_reported(self) -> bool:
        """Returns whether callbacks get this epoch's scores. The last step always has some."""
        epoch = self._open_epoch
        return epoch is None or not self._validation.frequency or self._validation.is_due_in(epoch)

    def _following_evaluation(self, callbacks: Sequence[Callback]) -> Sequence[Callback]:
        """Returns those of the callbacks that hear of the evaluation which is under way."""
        if self._is_reported():
            return callbacks
        # This one decides which weights are scored.
        return [callback for callback in callbacks if states.is_a(callback, "SwapEMAWeights")]


def _saves_each_time(callback: Callback) -> bool:
    return states.is_a(callback, "ModelCheckpoint") and not callback.save_best_only
