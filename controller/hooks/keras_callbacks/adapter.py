"""Calls Keras callbacks as `fit` would, and keeps their state."""

import collections
import contextlib
import logging
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from controller.compat import keras_compat, keras_private, tf_private
from controller.errors import ConfigError
from controller.fingerprints import attributes
from controller.hooks.base import Hook, State
from controller.hooks.evaluation import EvalHook
from controller.hooks.keras_callbacks import callback_states as states
from controller.hooks.keras_callbacks import missing_results, model_saves, renames
from controller.hooks.keras_callbacks.callback_optimizer import StandInOptimizer
from controller.hooks.keras_callbacks.log_files import LogCopies, LogFiles
from controller.hooks.keras_callbacks.own_attributes import OwnAttributes
from controller.hooks.summary import SummaryHook
from controller.policy import durations
from controller.policy.cadence import Cadence
from controller.policy.epochs import Epochs
from controller.runners.base import Trainer
from controller.runners.listener import LoopListener
from controller.support import generators
from controller.types import Callback, MetricValues, Model

_log = logging.getLogger("epicycle")

KerasLogs = dict[str, float | np.ndarray]

_CELL_NAME = re.compile(r"(.+?)((?:/[0-9]+)+)")  # A metric's name and indices, as in `f1/0`.
_NOT_KEPT = (
    "Part of it came from an earlier launch, and the run could not keep that. To have it, give the "
    "callback state_dict(self) and load_state_dict(self, state), and train in another directory."
)


class KerasCallbacks(Hook, LoopListener):
    """The one hook that calls all of a run's Keras callbacks.

    An epoch ends after its checkpoint and its evaluation, so a restart may end it again.
    """

    _has_large_arrays = True
    # The stock callbacks that cannot be used beside a Task, and why.
    _refused: Mapping[str, str] = {
        "BackupAndRestore": "The run directory does that already: leave it out.",
        "SwapEMAWeights": "The checkpoints would not hold what was scored. Use Solver's ema_decay.",
    }

    # A launch sets these: the first in `_count_steps`, and the others in `on_start`.
    _epochs: Epochs
    _model: Model
    _optimizer: StandInOptimizer
    _request_stop: Callable[[str], None]
    _step: int
    _seed: int
    _given_params: dict[str, int]
    _log_copies: LogCopies

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks = list(callbacks)
        for callback in callbacks:
            _require_supported(callback, self._refused)
        self._per_train_batch = _needing_batches(callbacks, states.TRAIN_BATCH_METHODS)
        self._per_test_batch = _needing_batches(callbacks, states.TEST_BATCH_METHODS)
        self.watches_batches = bool(self._per_test_batch)
        self._saved: dict[str, Any] = {}  # A checkpoint's state, until training begins.
        self._attributes: dict[str, OwnAttributes] = {}  # By the name of their callback.
        # By callback's name, the attributes that lack what earlier launches put in them.
        self._incomplete: dict[str, dict[str, object]] = {}
        self._saved_files: dict[int, list[str]] = {}  # By the id of a callback that saves models.
        self._log_files: dict[int, LogFiles] = {}  # By the id of one that opens files.
        self._open_epoch: int | None = None  # The epoch that has begun and not ended.
        # The open epoch's training logs, once it has had its steps. An edit before a restart may
        # change what the restored metrics would give.
        self._epoch_logs: MetricValues | None = None
        self._evaluated_at: int | None = None
        self._last_logs: KerasLogs = {}
        self._stopped_by = ""  # The name of the first callback to set `stop_training`.

    def usual_cadences(self) -> dict[type[Hook], Cadence]:
        """Returns cadences for the built-in hooks, to be used where the user has given none."""
        return dict.fromkeys((SummaryHook, EvalHook), self._epochs.cadence())

    def require_usable(self, model: Model | None, workers: int) -> None:
        if model is None:
            raise ConfigError("Keras callbacks need a Task, or controller.fit.")
        if workers > 1:
            raise ConfigError("Keras callbacks need a run with one worker. Use Hooks instead.")
        for callback in self.callbacks:
            is_keras3 = keras_compat.is_keras3(model)
            if isinstance(callback, keras.callbacks.Callback) != is_keras3:
                library = "keras" if is_keras3 else "tf_keras"
                raise ConfigError(
                    f"The callback {type(callback).__name__} is from another Keras than the model. "
                    f"Take it from {library}.callbacks."
                )

    def _count_steps(self, scale: durations.StepConverter) -> Cadence:
        epoch = durations.checked("The cadence of a Keras callback", "1 epoch")
        self._epochs = Epochs(scale.period(epoch))
        return Cadence(1) if self._per_train_batch else self._epochs.cadence()

    def on_start(self, state: State) -> None:
        saved = self._saved
        self._request_stop = state.request_stop
        self._step = state.step
        self._seed = state.config.get("Experiment.seed", 0)
        self._optimizer = StandInOptimizer(state, saved.get("multiplier", 1.0))
        self._open_epoch = saved.get("open_epoch")
        self._epoch_logs = saved.get("epoch_logs")
        self._evaluated_at = saved.get("evaluated_at")
        self._log_copies = LogCopies(
            state.model_dir, self._epochs.first_step, saves=saved.get("log_saves", 0)
        )
        self._attach(state.model, state.train_steps)

    def begin_training(self, trainer: Trainer) -> None:
        saved = self._saved
        self._saved = {}
        self._incomplete = {}
        self._watch_attributes()
        self._watch_log_files()
        self._put_back_log_files()
        if saved:
            self._begin_again(saved["callbacks"], trainer)
        else:
            for callback in self.callbacks:
                states.reset_header(callback)
            self._call("on_train_begin", {})
            for own in self._attributes.values():
                own.note_beginning()
        if self._per_train_batch:
            _log.info(
                "Each step returns to Python for the batch methods of %s, which slows a small "
                "model.",
                ", ".join(type(callback).__name__ for callback in self._per_train_batch),
            )

    def before_steps(self, step: int) -> None:
        if self._open_epoch is None:
            self._begin_epoch(self._epochs.after(step))
        self._call("on_train_batch_begin", self._batch_in_epoch(step), {}, on=self._per_train_batch)
        self._obey_stop()

    def _begin_epoch(self, epoch: int) -> None:
        self._open_epoch = epoch
        self._call("on_epoch_begin", epoch, {})

    def keeps_averages(self, step: int, *, is_summary_pending: bool) -> bool:
        """Returns True within an epoch, since Keras's averages cover the epoch so far."""
        return self._batch_in_epoch(step) > 0

    def after_steps(self, step: int, trainer: Trainer) -> None:
        self._step = step
        is_over = self.is_epoch_over(step, is_ending=False)
        self._epoch_logs = dict(trainer.logs()) if is_over else None
        if self._per_train_batch:
            keras_private.set_batch_count(self._model, step - self._epochs.first_step)
            logs = as_keras_logs(trainer.logs())
            batch = self._batch_in_epoch(step - 1)
            self._call("on_train_batch_end", batch, logs, on=self._per_train_batch)
            self._obey_stop()

    def is_epoch_over(self, step: int, *, is_ending: bool) -> bool:
        if self._open_epoch is None or step <= self._epochs.start_of(self._open_epoch):
            return False
        return is_ending or step >= self._epochs.start_of(self._open_epoch + 1)

    def has_seen_evaluation(self, step: int) -> bool:
        return self._evaluated_at == step

    def end_epoch(self, trainer: Trainer, scores: MetricValues) -> None:
        """Calls `on_epoch_end`. `scores` are this step's, named `<split>/<name>`."""
        assert self._open_epoch is not None
        logs = as_keras_logs(self._epoch_logs or trainer.logs())
        logs |= as_keras_logs(_as_val_metrics(scores))
        if keras_compat.is_keras3(self._model):
            logs = dict(sorted(logs.items()))
        self._last_logs = dict(logs)
        with trainer.as_scored():
            self._call("on_epoch_end", self._open_epoch, logs)
        self._note_epoch(self._open_epoch, logs)
        self._open_epoch = None
        self._epoch_logs = None
        self._obey_stop()

    def end_training(self, trainer: Trainer) -> None:
        """Calls `on_train_end`. An interrupted launch never does, since training will go on."""
        self._call("on_train_end", self._last_logs)
        self._log_copies.is_closed = True
        for name, callback in self._by_name().items():
            missing_results.mark(callback, self._still_incomplete(name), why=_NOT_KEPT)

    def before_evaluation(self) -> None:
        self._call("on_test_begin", {})

    def before_test_batch(self, number: int) -> None:
        self._call("on_test_batch_begin", number, {}, on=self._per_test_batch)

    def after_test_batch(self, number: int, logs: MetricValues) -> None:
        self._call("on_test_batch_end", number, as_keras_logs(logs), on=self._per_test_batch)

    def after_evaluation(self, step: int, metrics: MetricValues) -> None:
        self._evaluated_at = step
        self._call("on_test_end", as_keras_logs(metrics))

    def state_dict(self) -> dict[str, Any]:
        if self._log_files:
            self._log_copies.count_save()
        for log_files in self._log_files.values():
            log_files.copy_open_files()
        return {
            "log_saves": self._log_copies.saves if self._log_files else 0,
            "open_epoch": self._open_epoch,
            "epoch_logs": self._epoch_logs,
            "evaluated_at": self._evaluated_at,
            "multiplier": self._optimizer.multiplier,
            "callbacks": {name: self._state_of(name) for name in self._by_name()},
        }

    def _state_of(self, name: str) -> dict[str, Any]:
        callback = self._by_name()[name]
        log_files = self._log_files.get(id(callback))
        return {
            **states.save(callback),
            **self._attributes[name].save(),
            "incomplete": self._still_incomplete(name),
            "saves": self.saved_files(callback),
            "log_files": log_files.measure() if log_files else {},
            "identity": renames.identity_of(callback, self._attributes[name].effects),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state  # It has to wait until `on_train_begin` has reset the callbacks.

    def _private_state(self) -> dict[str, Any]:
        private = {name: own.save_private() for name, own in self._attributes.items()}
        return {name: values for name, values in private.items() if values}

    def _load_private_state(self, state: dict[str, Any]) -> None:
        for name, values in state.items():
            self._saved["callbacks"][name]["private"] = values
        self._saved["callbacks"] = renames.under_present_names(
            self._saved["callbacks"], self._by_name()
        )

    def lost_attributes(self) -> Iterator[tuple[Callback, list[str], list[str]]]:
        """Yields each callback that reads state which the loaded checkpoint lacks.

        With it come the names of those attributes, and of the ones among them that are data.
        """
        for name, callback in self._by_name().items():
            saved = self._saved.get("callbacks", {}).get(name, {})
            lost = [path for path in saved.get("lost", ()) if path not in saved.get("private", ())]
            if lost and not self._can_catch_up(callback):
                yield callback, lost, [path for path in lost if path not in saved.get("tools", ())]

    def saved_files(self, callback: Callback) -> list[str]:
        """Returns the last paths to which a callback of the user's has saved the model."""
        return self._saved_files.get(id(callback), [])

    def _attach(self, model: Model, train_steps: int) -> None:
        """Gives each callback its model and its `params`."""
        self._model = model
        self._stopped_by = ""
        self._given_params = self._params(train_steps)
        model.stop_training = False
        for callback in self.callbacks:
            callback.set_model(model)
            callback.set_params(dict(self._given_params))

    def _begin_again(self, saved: Mapping[str, Any], trainer: Trainer) -> None:
        """Begins each callback after a restart, and then restores its state.

        Callbacks make their attributes when they begin. All other effects of that are undone, since
        the checkpoint has them already.
        """
        with trainer.variables_restored(), self._optimizer.in_the_model(keeps_rate=True):
            for name, callback in self._by_name().items():
                state = saved.get(name, {})
                with (
                    generators.in_turn(),
                    generators.preserved(),
                    self._log_files_kept(name, state),
                ):
                    states.begin_again(callback, state)
                    self._attributes[name].note_beginning()
                    has_caught_up = self._catch_up(name, state)
                    if self._open_epoch is not None:
                        callback.on_epoch_begin(self._open_epoch, {})
                if state and not has_caught_up:
                    self._load_callback(name, state)
                    present = self._attributes[name].namespace
                    self._incomplete[name] = {
                        path: present.get(path.partition(".")[0]) for path in not_restored(state)
                    }
                    self._warn_of_outer_state(name, state)

    def _log_files_kept(
        self, name: str, saved: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a context after which a callback's files are as its checkpoint measured them."""
        log_files = self._log_files.get(id(self._by_name()[name]))
        if not log_files:
            return contextlib.nullcontext()
        measured = {} if self._writes_files_anew(name) else saved.get("log_files", {})
        return log_files.put_back_after(measured)

    def _put_back_log_files(self) -> None:
        """Undoes what was written since the checkpoint, but to files that were cut back to it."""
        cut_back: set[str] = set()
        for log_files in self._log_files.values():
            log_files.flush()
            cut_back |= log_files.cut_back
        if self._log_files:
            self._log_copies.put_back(except_for=cut_back)

    def _writes_files_anew(self, name: str) -> bool:
        """Returns whether `_catch_up` has a callback write the whole of its files again."""
        return False

    def _warn_of_outer_state(self, name: str, saved: Mapping[str, Any]) -> None:
        """Says so if a callback fills something of the script's that lacks the earlier epochs."""
        callback = self._by_name()[name]
        effects = self._attributes[name].effects
        given = attributes.made_of_arguments(type(callback))
        is_given_unfilled = not given.isdisjoint(not_restored(saved))
        is_unsaved = bool(saved) and "code" not in saved  # Format 2 kept no such variables.
        if is_given_unfilled or (is_unsaved and effects.fills_the_scripts_variables):
            _log.warning(
                "%s fills a variable of the script's, which the run has not kept. That lacks what "
                "earlier launches put in it.",
                type(callback).__name__,
            )

    def _can_catch_up(self, callback: Callback) -> bool:
        """Returns whether `_catch_up` could give a callback all of its state."""
        return False

    def _catch_up(self, name: str, saved: Mapping[str, Any]) -> bool:
        """Lets a subclass show a callback the epochs so far. Returns whether it has done so."""
        return False

    def _still_incomplete(self, name: str) -> list[str]:
        """Returns those of a callback's incomplete attributes that it has not made anew."""
        present = self._attributes[name].namespace
        return [
            path
            for path, value in self._incomplete.get(name, {}).items()
            if present.get(path.partition(".")[0]) is value
        ]

    def _watch_attributes(self) -> None:
        self._attributes = {
            name: OwnAttributes(callback, self._given_params)
            for name, callback in self._by_name().items()
        }
        # Several callbacks may fill one dict, each under the keys that its own code names.
        safe_keys = set().union(*(own.safe_keys for own in self._attributes.values()))
        for own in self._attributes.values():
            own.safe_keys |= safe_keys
        self._saved_files = {
            id(callback): []
            for name, callback in self._by_name().items()
            if self._attributes[name].effects.saves_the_model
        }

    def _watch_log_files(self) -> None:
        self._log_files = {}
        for name, callback in self._by_name().items():
            effects = self._attributes[name].effects
            given = [] if self._writes_files_anew(name) else effects.reading.open_files
            if effects.opens_files or given:
                self._log_files[id(callback)] = LogFiles(
                    self._log_copies, given, rewrites=effects.builds_on_files
                )

    def _load_callback(self, name: str, saved: Mapping[str, Any]) -> None:
        self.saved_files(self._by_name()[name]).extend(saved.get("saves", ()))
        self._attributes[name].load(saved)
        states.load(self._by_name()[name], saved)

    def _params(self, train_steps: int) -> dict[str, Any]:
        epochs = self._epochs.begun_by(train_steps)
        return {"verbose": 0, "epochs": epochs, "steps": math.ceil(self._epochs.steps)}

    def _note_epoch(self, epoch: int, logs: KerasLogs) -> None:
        """Lets a subclass record an epoch, once the callbacks have added to its `logs`."""

    def _batch_in_epoch(self, step: int) -> int:
        """Returns the index within its epoch of the batch that follows `step`."""
        return step - self._epochs.start_of(self._epochs.after(step))

    def _by_name(self) -> dict[str, Callback]:
        """Returns the callbacks by the names that key their state, such as "EarlyStopping#1"."""
        seen: collections.Counter[str] = collections.Counter()
        named = {}
        for callback in self.callbacks:
            name = type(callback).__name__
            seen[name] += 1
            named[f"{name}#{seen[name]}"] = callback
        return named

    def _call(self, method: str, *arguments: object, on: Sequence[Callback] | None = None) -> None:
        """Calls a method on these callbacks, or by default on all."""
        callbacks = self.callbacks if on is None else on
        if not callbacks:
            return
        # Each call is seeded, so that what callbacks draw from np.random, random or tf.random is
        # the same after a restart.
        numbers = [argument for argument in arguments if isinstance(argument, int)]
        key = zlib.crc32(repr([method, *numbers]).encode())
        with (
            self._optimizer.in_the_model(),
            generators.seeded(self._seed, self._step, key // 2),
            tf_private.eager_draws_seeded(hash((self._seed, self._step, key))),
        ):
            for callback in callbacks:
                with self._noting_files(callback, is_beginning=method == "on_train_begin"):
                    getattr(callback, method)(*arguments)
                if self._model.stop_training and not self._stopped_by:
                    self._stopped_by = type(callback).__name__
        if method != "on_train_begin":  # What that makes is judged apart.
            for own in self._attributes.values():
                own.note_call(logs=arguments[-1])

    def _noting_files(self, callback: Callback, *, is_beginning: bool) -> contextlib.ExitStack:
        """Returns a context in which it sees the files that a callback of the user's writes."""
        stack = contextlib.ExitStack()
        if id(callback) in self._saved_files:
            stack.enter_context(model_saves.noting(self._model, self.saved_files(callback)))
        if log_files := self._log_files.get(id(callback)):
            stack.enter_context(log_files.watching(is_beginning=is_beginning))
        return stack

    def _obey_stop(self) -> None:
        if self._model.stop_training:
            self._request_stop(f"{self._stopped_by or 'a hook'} set stop_training")


def not_restored(saved: Mapping[str, Any]) -> list[str]:
    """Returns the attributes of a callback that its saved state cannot make whole."""
    left_out = set(saved.get("left_out", ())) - {*saved.get("private", ()), *saved.get("tools", ())}
    return sorted({*left_out, *saved.get("incomplete", ())})


def _needing_batches(callbacks: Sequence[Callback], methods: tuple[str, ...]) -> list[Callback]:
    return [callback for callback in callbacks if states.needs_batches(callback, methods)]


def _require_supported(callback: Callback, refused: Mapping[str, str]) -> None:
    name = type(callback).__name__
    for kind, why in refused.items():
        if states.is_a(callback, kind):
            raise ConfigError(f"The callback {name} cannot be used. {why}")
    if hasattr(callback, "state_dict") and not hasattr(callback, "load_state_dict"):
        raise ConfigError(f"{name} has state_dict, so it needs load_state_dict(self, state) too.")


def _as_val_metrics(scores: MetricValues) -> dict[str, float]:
    """Returns one split's scores as `val_<name>`: those of "validation", or else of the first."""
    splits = [key.partition("/")[0] for key in scores]
    split = "validation" if "validation" in splits else next(iter(splits), "")
    prefix = f"{split}/"
    return {
        f"val_{key.removeprefix(prefix)}": value
        for key, value in scores.items()
        if key.startswith(prefix)
    }


def as_keras_logs(metrics: MetricValues) -> KerasLogs:
    """Returns the metrics with cells such as `f1/0` and `f1/1` put together again as arrays."""
    logs: KerasLogs = {}
    cells_by_name = collections.defaultdict(list)
    for key, value in metrics.items():
        if match := _CELL_NAME.fullmatch(key):
            index = tuple(map(int, match[2].split("/")[1:]))
            cells_by_name[match[1]].append((index, key, value))
        else:
            logs[key] = value
    for name, cells in cells_by_name.items():
        indices, keys, values = zip(*sorted(cells), strict=True)
        shape = tuple(last + 1 for last in indices[-1])
        is_whole_array = list(indices) == list(np.ndindex(shape))
        if is_whole_array:
            logs[name] = np.reshape(values, shape).astype(np.float32)
        else:
            logs.update(zip(keys, values, strict=True))
    return logs
