"""Checks the arguments of `controller.fit`, and works out what they leave to the data."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import keras

from controller.compat import keras_compat, keras_fit_private, tf_private
from controller.errors import ConfigError
from controller.hooks.base import Hook
from controller.hooks.keras_callbacks import callback_states
from controller.hooks.keras_callbacks.callback_states import CALLBACKS
from controller.keras_fit import descriptions, inputs
from controller.keras_fit.inputs import GivenData
from controller.keras_fit.keras_task import KerasTask, require_fittable
from controller.keras_fit.readers.layout import Layout
from controller.keras_fit.readers.py_datasets import Workers
from controller.support import checks
from controller.types import Callback, Model, Optimizer

_log = logging.getLogger("epicycle")

_SETTINGS_WITH_SLOTS = ("amsgrad", "centered", "gradient_accumulation_steps", "momentum", "use_ema")
_OFF = ("0", "0.0", "False", "None")

_DEFAULT_BATCH_SIZE = 32


class FitArguments:
    """The checked arguments of one call, named as `Model.fit` names them.

    Attributes:
      settings: The arguments that are for the Experiment, other than `hooks`.
      callbacks, hooks: The Keras callbacks and the Hooks, whichever argument each came in.
      workers: The arguments for reading ahead, which only tf_keras's `fit` has.
      layout: Works out the lengths of the epochs.
      global_seed: TensorFlow's seed, if the script has set one.
      task: The model and the data, as a Task.
      data: The data of each split.
    """

    def __init__(
        self,
        *,
        model: Model,
        x: GivenData,
        y: GivenData,
        batch_size: int | None,
        epochs: int,
        verbose: int | str,
        callbacks: object,
        validation_split: float,
        validation_data: GivenData,
        shuffle: bool,
        class_weight: Mapping[int, float] | None,
        sample_weight: GivenData,
        initial_epoch: int,
        steps_per_epoch: int | None,
        validation_steps: int | None,
        validation_batch_size: int | None,
        validation_freq: int | Collection[int],
        settings: dict[str, Any],
    ) -> None:
        self.model = require_fittable(model)
        self.initial_epoch = checks.integer("initial_epoch", initial_epoch, minimum=0)
        self.epochs = checks.integer("epochs", epochs, minimum=0)
        batch_size = checks.optional_integer("batch_size", batch_size)
        self.steps_per_epoch = _checked_steps("steps_per_epoch", steps_per_epoch)
        self.validation_steps = _checked_steps("validation_steps", validation_steps)
        validation_batch_size = checks.optional_integer(
            "validation_batch_size", validation_batch_size
        )
        if keras_compat.is_keras3(model):
            self._obey_limits()
        self.verbose = _checked_verbosity(verbose)
        self.validation_freq = _checked_frequency(validation_freq)
        # "batch" shuffles the rows within each batch, which changes no step.
        self.shuffle = False if shuffle == "batch" else shuffle
        self.class_weight = class_weight
        self.settings = dict(settings)
        self.workers = _taken_workers(self.settings)
        self.steps_per_execution = keras_fit_private.steps_per_execution(model)
        self.global_seed = tf_private.global_seed()

        listed = _listed_callbacks_and_hooks(callbacks, self.settings.pop("hooks", None))
        self.hooks = [item for item in listed if isinstance(item, Hook)]
        self.callbacks: list[Callback] = [item for item in listed if isinstance(item, CALLBACKS)]

        self.task = KerasTask(
            model,
            (x, y, sample_weight),
            validation_data,
            validation_split=validation_split,
            class_weight=class_weight,
            shuffle=bool(self.shuffle) if self.shuffle in (0, 1) else self.shuffle,
        )
        self.data = self.task.data()
        self.validation_batch_size = self._choose_batch_size(
            "validation", validation_batch_size or batch_size, self.validation_steps
        )
        self.batch_size = self._choose_batch_size("train", batch_size, self.steps_per_epoch)
        if keras_compat.is_keras3(model):
            self._round_up_validation()
        if not self.steps_per_epoch:
            self._require_end("train", remedy="steps_per_epoch")
        if not self.validation_steps:
            self._require_end("validation", remedy="validation_steps")
        self.layout = Layout(
            data=self.data["train"],
            batch_size=self.batch_size,
            steps_per_epoch=self.steps_per_epoch,
            steps_per_execution=self.steps_per_execution,
            num_epochs=self.epochs - self.initial_epoch,
            is_keras3=keras_compat.is_keras3(model),
        )

    def params(self) -> dict[str, int | None]:
        """Returns what Keras gives each callback as its `params`."""
        steps = self.steps_per_epoch or inputs.count_batches(self.data["train"], self.batch_size)
        return {"verbose": self.verbose, "epochs": self.epochs, "steps": steps}

    def optimizers(self) -> dict[str, Optimizer]:
        """Returns the model's optimizers, by their paths in it."""
        return descriptions.optimizers_of(self.model)

    def describe(self) -> dict[str, str]:
        """Returns as text those settings of the model and the call that shape the weights."""
        of_call = {
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "class_weight": self.class_weight,
        }
        return descriptions.describe_call(self.model, of_call)

    def settings_with_other_slots(self, earlier: Mapping[str, str]) -> list[str]:
        """Returns what makes an optimizer keep other state than in an `earlier` description."""
        now = self.describe()
        differing = []
        for path in self.optimizers():
            if earlier.get(path, now[path]) != now[path]:
                differing.append(path)
                continue
            for name in (f"{path}.{setting}" for setting in _SETTINGS_WITH_SLOTS):
                was_off = earlier.get(name, now.get(name)) in _OFF
                if was_off != (now.get(name) in _OFF):
                    differing.append(name)
        return differing

    def _round_up_validation(self) -> None:
        """Has validation take whole executions, even beyond `validation_steps`, as Keras 3 does."""
        if self.validation_steps:
            executions = math.ceil(self.validation_steps / self.steps_per_execution)
            self.validation_steps = executions * self.steps_per_execution

    def _obey_limits(self) -> None:
        """Applies the limits for debugging that `keras.config` may hold."""
        max_epochs = keras.config.max_epochs()
        if max_epochs and max_epochs < self.epochs:
            _log.warning("keras.config limits the epochs to %d.", max_epochs)
            self.epochs = max_epochs
        if max_steps := keras.config.max_steps_per_epoch():
            _log.warning("keras.config limits the steps of an epoch to %d.", max_steps)
            self.steps_per_epoch = min(self.steps_per_epoch or max_steps, max_steps)
            self.validation_steps = min(self.validation_steps or max_steps, max_steps)

    def _choose_batch_size(self, split: str, given: int | None, steps: int | None) -> int:
        if given is None and steps and inputs.is_arrays(self.data.get(split)):
            return math.ceil(len(self.data[split]) / steps)
        return given or _DEFAULT_BATCH_SIZE

    def _require_end(self, split: str, *, remedy: str) -> None:
        """Refuses a split that never ends, and names the argument that would limit it."""
        data = self.data.get(split)
        if data is None or inputs.may_end_unannounced(data):
            return
        if inputs.count_batches(data, 1) is None:
            raise ConfigError(f"The {split!r} data never ends, so fit needs {remedy}.")


def _checked_steps(name: str, steps: int | None) -> int | None:
    is_unlimited = steps == -1  # That is how tf_keras writes it.
    return None if is_unlimited else checks.optional_integer(name, steps)


def _checked_verbosity(verbose: int | str) -> int:
    if verbose not in ("auto", 0, 1, 2):
        raise checks.reject("verbose", verbose, "'auto', 0, 1 or 2")
    return 1 if verbose == "auto" else int(verbose)


def _checked_frequency(frequency: object) -> int | list[int]:
    if isinstance(frequency, Collection) and not isinstance(frequency, str):
        return [checks.integer("validation_freq", epoch) for epoch in frequency]
    return checks.integer("validation_freq", frequency)


def _taken_workers(settings: dict[str, Any]) -> Workers:
    """Takes the arguments for reading ahead out of `settings`."""
    usual = Workers()
    count = settings.pop("workers", usual.workers)
    in_processes = settings.pop("use_multiprocessing", usual.use_multiprocessing)
    queue_size = settings.pop("max_queue_size", usual.max_queue_size)
    return Workers(
        workers=checks.integer("workers", count, minimum=0),
        use_multiprocessing=checks.boolean("use_multiprocessing", in_processes),
        max_queue_size=checks.integer("max_queue_size", queue_size),
    )


def _listed_callbacks_and_hooks(callbacks: object, hooks: object) -> list[Callback | Hook]:
    """Returns both arguments as one flat list, with an instance in the place of each class."""
    given = callback_states.flattened([*checks.as_list(callbacks), *checks.as_list(hooks)])
    listed = [item() if isinstance(item, type) else item for item in given]
    for item in listed:
        if not isinstance(item, (Hook, *CALLBACKS)):
            raise checks.reject("callbacks", item, "a list of Keras callbacks or of Hooks")
    return listed
