"""Checks the arguments of `controller.fit`, and works out what they leave to the data."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.errors import ConfigError
from controller.exact import stages
from controller.hooks.base import Hook
from controller.hooks.keras_callbacks import callback_states
from controller.hooks.keras_callbacks.callback_states import CALLBACKS
from controller.keras_fit import descriptions, inputs
from controller.keras_fit.inputs import GivenData
from controller.keras_fit.keras_task import KerasTask, require_fittable
from controller.support import checks
from controller.types import Callback, Model, Optimizer

_log = logging.getLogger("epicycle")

_SETTINGS_WITH_SLOTS = ("amsgrad", "centered", "gradient_accumulation_steps", "momentum", "use_ema")
_OFF = ("0", "0.0", "False", "None")

_DEFAULT_BATCH_SIZE = 32
# The arguments that only tf_keras's `fit` has, and their defaults there.
_TF_KERAS_DEFAULTS = {"max_queue_size": 10, "workers": 1, "use_multiprocessing": False}


class FitArguments:
    """The checked arguments of one call, named as `Model.fit` names them.

    Attributes:
      settings: The arguments that are for the Experiment, other than `hooks`.
      callbacks, hooks: The Keras callbacks and the Hooks, whichever argument each came in.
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
        _require_one_replica(model)
        self.initial_epoch = checks.integer("initial_epoch", initial_epoch, minimum=0)
        self.epochs = checks.integer("epochs", epochs, minimum=max(self.initial_epoch, 1))
        batch_size = checks.optional_integer("batch_size", batch_size)
        self.steps_per_epoch = _checked_steps("steps_per_epoch", steps_per_epoch)
        self.validation_steps = _checked_steps("validation_steps", validation_steps)
        validation_batch_size = checks.optional_integer(
            "validation_batch_size", validation_batch_size
        )
        self.verbose = _checked_verbosity(verbose)
        self.validation_freq = _checked_frequency(validation_freq)
        self.shuffle = shuffle
        self.class_weight = class_weight
        self.settings = _without_tf_keras_arguments(settings)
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
            shuffle=bool(shuffle) if shuffle in (0, 1) else shuffle,
        )
        self.data = self.task.data()
        self.validation_batch_size = self._choose_batch_size(
            "validation", validation_batch_size or batch_size, self.validation_steps
        )
        self.batch_size = self._choose_batch_size("train", batch_size, self.steps_per_epoch)
        if not self.steps_per_epoch:
            self._require_end("train", remedy="steps_per_epoch")
        if not self.validation_steps:
            self._require_end("validation", remedy="validation_steps")

    def count_steps_per_epoch(self) -> int:
        """Returns the length of an epoch. If nothing else tells it, this reads all the data."""
        data = self.data["train"]
        batches = inputs.count_batches(data, self.batch_size)
        if self.steps_per_epoch:
            if batches is not None:
                self._warn_of_epochs_unlike_keras(self.steps_per_epoch, batches)
            return self.steps_per_epoch
        if batches is None:
            _log.info("Counting the dataset's batches. To save that pass, give steps_per_epoch.")
            # Training reads such a copy too, so the script's own cache would be filled in vain.
            batches = sum(1 for _ in stages.made_exact(data, seed="counting"))
        return batches or 1  # If the data is empty, its reader says so.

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

    def _warn_of_epochs_unlike_keras(self, steps: int, batches: int) -> None:
        runs_out = (self.epochs - self.initial_epoch) * steps > batches
        if runs_out and batches % steps:
            _log.warning(
                "The data has %s batches, which steps_per_epoch=%s does not divide. Keras cuts "
                "an epoch short when they run out. Here it goes on into the next pass.",
                f"{batches:,}",
                steps,
            )
        if batches != steps and inputs.is_py_dataset(self.data["train"]):
            _log.warning(
                "The PyDataset's on_epoch_end is called after each pass over its %s batches, where "
                "Keras calls it after every steps_per_epoch.",
                f"{batches:,}",
            )

    def _choose_batch_size(self, split: str, given: int | None, steps: int | None) -> int:
        if given is None and steps and inputs.is_arrays(self.data.get(split)):
            return math.ceil(len(self.data[split]) / steps)
        return given or _DEFAULT_BATCH_SIZE

    def _require_end(self, split: str, *, remedy: str) -> None:
        """Refuses a split that may never end, and names the argument that would limit it."""
        data = self.data.get(split)
        if data is None:
            return
        if isinstance(data, tf.data.Dataset):
            has_end = data.cardinality() != tf.data.INFINITE_CARDINALITY
        else:
            has_end = inputs.count_batches(data, 1) is not None
        if not has_end:
            why = "is a generator" if inputs.is_generator(data) else "never ends"
            raise ConfigError(f"The {split!r} data {why}, so fit needs {remedy}.")


def _require_one_replica(model: Model) -> None:
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise ConfigError(
            "The model was made in the scope of a strategy, whose replicas hold state that no "
            "checkpoint would. To train on replicas, give an Experiment that strategy, and a "
            "KerasTask with a function that makes the model."
        )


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


def _without_tf_keras_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the arguments that only tf_keras has, and refuses any that is not at its default."""
    rest = dict(settings)
    for name, default in _TF_KERAS_DEFAULTS.items():
        if rest.pop(name, default) != default:
            raise ConfigError(
                f"{name} cannot be honoured: each batch is read when its step needs it. Leave "
                "it out, or use tf.data to read ahead."
            )
    return rest


def _listed_callbacks_and_hooks(callbacks: object, hooks: object) -> list[Callback | Hook]:
    """Returns both arguments as one flat list, with an instance in the place of each class."""
    given = callback_states.flattened([*checks.as_list(callbacks), *checks.as_list(hooks)])
    listed = [item() if isinstance(item, type) else item for item in given]
    for item in listed:
        if not isinstance(item, (Hook, *CALLBACKS)):
            raise checks.reject("callbacks", item, "a list of Keras callbacks or of Hooks")
    return listed
