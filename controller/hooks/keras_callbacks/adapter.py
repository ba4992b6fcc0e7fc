"""Calls Keras callbacks as `fit` would, and keeps their state."""

import collections
import logging
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from controller.compat import keras_compat, keras_private, tf_private
from controller.errors import ConfigError
from controller.hooks.base import Hook, State
from controller.hooks.evaluation import EvalHook
from controller.hooks.keras_callbacks import callback_states as states
from controller.hooks.keras_callbacks.callback_optimizer import StandInOptimizer
from controller.hooks.summary import SummaryHook
from controller.policy import durations
from controller.policy.cadence import Cadence
from controller.policy.epochs import Epochs
from controller.runners.base import Trainer
from controller.runners.listener import LoopListener
from controller.support import generators

_log = logging.getLogger("epicycle")

_REFUSED = {
    "BackupAndRestore": "The run directory does that already: leave it out.",
    "SwapEMAWeights": "The checkpoints would not hold what was scored. Use Solver's ema_decay.",
}


class KerasCallbacks(Hook, LoopListener):
    """An epoch ends after its checkpoint and its evaluation, so a restart may end it again."""

    _has_large_arrays = True

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self.callbacks = list(callbacks)
        for callback in callbacks:
            _require_supported(callback)
        self._per_step = [
            c for c in callbacks if states.needs_batches(c, states.TRAIN_BATCH_METHODS)
        ]
        self._per_test_batch = [
            each for each in callbacks if states.needs_batches(each, states.TEST_BATCH_METHODS)
        ]
        self.watches_batches = bool(self._per_test_batch)
        self._saved: dict[str, Any] = {}
        self._open_epoch: int | None = None
        self._evaluated_at: int | None = None
        self._last_logs: dict[str, Any] = {}

    def usual_cadences(self) -> dict[type[Hook], Cadence]:
        """For the built-in hooks that the user has given none."""
        return dict.fromkeys((SummaryHook, EvalHook), self._epochs.cadence())

    def require_usable(self, model: Any, workers: int) -> None:
        if model is None:
            raise ConfigError("Keras callbacks need a Task, or controller.fit.")
        if workers > 1:
            raise ConfigError("Keras callbacks need a run with one worker. Use Hooks instead.")
        for callback in self.callbacks:
            if isinstance(callback, keras.callbacks.Callback) != keras_compat.is_keras3(model):
                raise ConfigError(
                    f"The callback {type(callback).__name__} is from another Keras than the model. "
                    f"Take it from {'' if keras_compat.is_keras3(model) else 'tf_'}keras.callbacks."
                )

    def _count_steps(self, scale: durations.Scale) -> Cadence:
        epoch = durations.checked("The cadence of a Keras callback", "1 epoch")
        self._epochs = Epochs(scale.period(epoch))
        return Cadence(1) if self._per_step else self._epochs.cadence()

    def on_start(self, state: State) -> None:
        saved = self._saved
        self._request_stop, self._step = state.request_stop, state.step
        self._seed = state.config.get("Experiment.seed", 0)
        self._optimizer = StandInOptimizer(state, saved.get("multiplier", 1.0))
        self._open_epoch, self._evaluated_at = saved.get("open_epoch"), saved.get("evaluated_at")
        self._attach(state.model, state.train_steps)

    def begin_training(self, trainer: Trainer) -> None:
        saved, self._saved = self._saved, {}
        if saved:
            self._begin_again(saved["callbacks"], trainer)
        else:
            self._call("on_train_begin", None)
        self._unsaved = [states.UnsavedAttributes(each) for each in self.callbacks]
        if self._per_step:
            _log.info(
                "Each step returns to Python for the batch methods of %s, which slows a small "
                "model.",
                ", ".join(type(each).__name__ for each in self._per_step),
            )

    def before_steps(self, step: int) -> None:
        if self._open_epoch is None:
            self._open_epoch = self._epochs.after(step)
            self._call("on_epoch_begin", self._open_epoch, {})
        self._call("on_train_batch_begin", self._batch(step), {}, of=self._per_step)
        self._obey_stop()

    def keeps_averages(self, step: int, *, is_summary_pending: bool) -> bool:
        """Keras's averages cover the epoch so far."""
        return self._batch(step) > 0

    def after_steps(self, step: int, trainer: Trainer) -> None:
        self._step = step
        if self._per_step:
            keras_private.set_batch_count(self._model, step - self._epochs.first_step)
            logs = _as_keras_logs(trainer.logs())
            self._call("on_train_batch_end", self._batch(step - 1), logs, of=self._per_step)
            self._obey_stop()

    def is_epoch_over(self, step: int, *, is_ending: bool) -> bool:
        if self._open_epoch is None or step <= self._epochs.start_of(self._open_epoch):
            return False
        return is_ending or step >= self._epochs.start_of(self._open_epoch + 1)

    def has_seen_evaluation(self, step: int) -> bool:
        return self._evaluated_at == step

    def end_epoch(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        """`scores` are this step's, as `<split>/<name>`. Only one split can be `val_`."""
        assert self._open_epoch is not None
        splits = [key.partition("/")[0] for key in scores]
        prefix = min(splits, key=lambda split: split != "validation", default="") + "/"
        of_split = {
            f"val_{k.removeprefix(prefix)}": scores[k] for k in scores if k.startswith(prefix)
        }
        logs = _as_keras_logs(trainer.logs()) | _as_keras_logs(of_split)
        logs = dict(sorted(logs.items())) if keras_compat.is_keras3(self._model) else logs
        with trainer.as_scored():
            self._call("on_epoch_end", self._open_epoch, logs)
        self._note_epoch(self._open_epoch, logs)
        self._open_epoch, self._last_logs = None, logs
        for each in self._unsaved:
            each.check()
        self._obey_stop()

    def end_training(self, trainer: Trainer) -> None:
        """Not called after an interruption, since training will go on."""
        self._call("on_train_end", self._last_logs)

    def before_evaluation(self) -> None:
        self._call("on_test_begin", {})

    def before_test_batch(self, number: int) -> None:
        self._call("on_test_batch_begin", number, {}, of=self._per_test_batch)

    def after_test_batch(self, number: int, logs: Mapping[str, float]) -> None:
        self._call("on_test_batch_end", number, _as_keras_logs(logs), of=self._per_test_batch)

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._evaluated_at = step
        self._call("on_test_end", _as_keras_logs(metrics))

    def state_dict(self) -> dict[str, Any]:
        return {
            "open_epoch": self._open_epoch,
            "evaluated_at": self._evaluated_at,
            "multiplier": self._optimizer.multiplier,
            "callbacks": {name: states.save(each) for name, each in self._by_name().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state  # Until `on_train_begin` has reset the callbacks.

    def _attach(self, model: Any, train_steps: int) -> None:
        self._model, self._stopped_by = model, ""
        model.stop_training = False
        for callback in self.callbacks:
            callback.set_model(model)
            callback.set_params(self._params(train_steps))

    def _begin_again(self, saved: Mapping[str, Any], trainer: Trainer) -> None:
        """Callbacks make their attributes when they begin. The checkpoint has all other effects."""
        with trainer.variables_restored(), self._optimizer.in_the_model(keeps_rate=True):
            for name, callback in self._by_name().items():
                with generators.preserved():
                    states.begin_again(callback, saved.get(name, {}))
                    if self._open_epoch is not None:
                        callback.on_epoch_begin(self._open_epoch, {})
                if name in saved:
                    states.load(callback, saved[name])

    def _params(self, train_steps: int) -> dict[str, Any]:
        epochs = self._epochs.begun_by(train_steps)
        return {"verbose": 0, "epochs": epochs, "steps": math.ceil(self._epochs.steps)}

    def _note_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        """Once the callbacks have added to `logs`."""

    def _batch(self, step: int) -> int:
        return step - self._epochs.start_of(self._epochs.after(step))

    def _by_name(self) -> dict[str, Any]:
        seen: collections.Counter[str] = collections.Counter()
        named = {}
        for callback in self.callbacks:
            seen[name := type(callback).__name__] += 1
            named[f"{name}#{seen[name]}"] = callback
        return named

    def _call(self, method: str, *arguments: Any, of: Sequence[Any] | None = None) -> None:
        callbacks = self.callbacks if of is None else of
        if not callbacks:
            return
        # So that what they draw from np.random, random or tf.random is the same after a restart.
        key = zlib.crc32(repr([method, *(n for n in arguments if isinstance(n, int))]).encode())
        with (
            self._optimizer.in_the_model(),
            generators.seeded(self._seed, self._step, key // 2),
            tf_private.eager_draws_seeded(hash((self._seed, self._step, key))),
        ):
            for callback in callbacks:
                getattr(callback, method)(*arguments)
                if self._model.stop_training and not self._stopped_by:
                    self._stopped_by = type(callback).__name__

    def _obey_stop(self) -> None:
        if self._model.stop_training:
            self._request_stop(f"{self._stopped_by or 'a hook'} set stop_training")


def _require_supported(callback: Any) -> None:
    name = type(callback).__name__
    for kind, why in _REFUSED.items():
        if states.is_a(callback, kind):
            raise ConfigError(f"The callback {name} cannot be used. {why}")
    if hasattr(callback, "state_dict") and not hasattr(callback, "load_state_dict"):
        raise ConfigError(f"{name} has state_dict, so it needs load_state_dict(self, state) too.")


def _as_keras_logs(metrics: Mapping[str, float]) -> dict[str, Any]:
    """Puts the cells `f1/0` and `f1/1` together again."""
    logs: dict[str, Any] = {}
    cells = collections.defaultdict(list)
    for key, value in metrics.items():
        if match := re.fullmatch(r"(.+?)((?:/[0-9]+)+)", key):
            cells[match[1]].append((tuple(map(int, match[2].split("/")[1:])), key, value))
        else:
            logs[key] = value
    for name, found in cells.items():
        places, keys, values = zip(*sorted(found), strict=True)
        if list(places) == list(np.ndindex(shape := tuple(n + 1 for n in places[-1]))):
            logs[name] = np.reshape(values, shape).astype(np.float32)
        else:
            logs |= dict(zip(keys, values, strict=True))
    return logs
