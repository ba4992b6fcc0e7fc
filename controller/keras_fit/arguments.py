"""Checks the arguments of `controller.fit`, and works out what they leave to the data."""

import dataclasses
import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import OPTIMIZERS, VariableNamer
from controller.errors import ConfigError
from controller.hooks.base import Hook
from controller.hooks.keras_callbacks import callback_states
from controller.hooks.keras_callbacks.callback_states import CALLBACKS
from controller.keras_fit import keras_data
from controller.keras_fit.keras_task import KerasTask, require_fittable
from controller.support import checks

_log = logging.getLogger("epicycle")

_OF_TF_KERAS = {"max_queue_size": 10, "workers": 1, "use_multiprocessing": False}


@dataclasses.dataclass
class FitArguments:
    """Named as `Model.fit` names them. `settings` are those for the Experiment."""

    model: Any
    x: Any
    y: Any
    batch_size: Any
    epochs: Any
    verbose: Any
    callbacks: Any
    validation_split: Any
    validation_data: Any
    shuffle: Any
    class_weight: Any
    sample_weight: Any
    initial_epoch: Any
    steps_per_epoch: Any
    validation_steps: Any
    validation_batch_size: Any
    validation_freq: Any
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        if require_fittable(self.model).distribute_strategy.num_replicas_in_sync > 1:
            raise ConfigError(
                "The model was made in the scope of a strategy, whose replicas hold state that no "
                "checkpoint would. To train on replicas, give an Experiment that strategy, and a "
                "KerasTask with a function that makes the model."
            )
        self.initial_epoch = checks.integer("initial_epoch", self.initial_epoch, minimum=0)
        self.epochs = checks.integer("epochs", self.epochs, minimum=max(self.initial_epoch, 1))
        for name in ("batch_size", "steps_per_epoch", "validation_steps", "validation_batch_size"):
            value = getattr(self, name)
            is_unlimited = "steps" in name and value == -1  # As tf_keras writes it.
            setattr(self, name, None if is_unlimited else checks.optional_integer(name, value))
        if self.verbose not in ("auto", 0, 1, 2):
            raise checks.reject("verbose", self.verbose, "'auto', 0, 1 or 2")
        self.verbose = 1 if self.verbose == "auto" else int(self.verbose)
        if isinstance(often := self.validation_freq, Collection) and not isinstance(often, str):
            self.validation_freq = [checks.integer("validation_freq", each) for each in often]
        else:
            self.validation_freq = checks.integer("validation_freq", often)
        for name, usual in _OF_TF_KERAS.items():
            if self.settings.pop(name, usual) != usual:
                raise ConfigError(
                    f"{name} cannot be honoured: each batch is read when its step needs it. Leave "
                    "it out, or use tf.data to read ahead."
                )
        self.global_seed = tf_private.global_seed()
        self._sort_callbacks_from_hooks()
        self.task = KerasTask(
            self.model,
            (self.x, self.y, self.sample_weight),
            self.validation_data,
            validation_split=self.validation_split,
            class_weight=self.class_weight,
            shuffle=bool(self.shuffle) if self.shuffle in (0, 1) else self.shuffle,
        )
        self.data = self.task.data()
        self.validation_batch_size = self._batch_size(
            "validation", self.validation_batch_size or self.batch_size, self.validation_steps
        )
        self.batch_size = self._batch_size("train", self.batch_size, self.steps_per_epoch)
        self._require_end("train", "steps_per_epoch")
        self._require_end("validation", "validation_steps")

    def count_steps_per_epoch(self) -> int:
        data, given = self.data["train"], self.steps_per_epoch
        batches = keras_data.count_batches(data, self.batch_size)
        if (
            given
            and batches
            and batches % given
            and (self.epochs - self.initial_epoch) * given > batches
        ):
            _log.warning(
                "The data has %s batches, which steps_per_epoch=%s does not divide. Keras cuts "
                "an epoch short when they run out. Here it goes on into the next pass.",
                *(f"{batches:,}", given),
            )
        if given and batches not in (None, given) and keras_data.is_py_dataset(data):
            _log.warning(
                "The PyDataset's on_epoch_end is called after each pass over its %s batches, where "
                "Keras calls it after every steps_per_epoch.",
                f"{batches:,}",
            )
        if given or batches is not None:
            return given or batches or 1  # If it is empty, its reader says so.
        _log.info("Counting the dataset's batches. To save that pass, give steps_per_epoch.")
        return sum(1 for _ in data) or 1

    def optimizers(self) -> dict[str, Any]:
        namer = self._walk()
        return {path.removeprefix("model/"): each for path, each in namer.optimizers.items()}

    def describe(self) -> dict[str, str]:
        """What shapes the weights, and can be told."""
        found: dict[str, Any] = {"loss": getattr(self.model, "loss", None)}
        for path, layer in self._walk().layers.items():
            numbers = {k: v for k, v in vars(layer).items() if k[0] != "_" and isinstance(v, float)}
            if activation := vars(layer).get("activation"):
                numbers["activation"] = activation
            found |= {
                f"{path}.{name}": value
                for name, value in numbers.items()
                if keras_compat.is_stock(layer)
            }
        found |= {name: getattr(self, name) for name in ("batch_size", "shuffle", "class_weight")}
        for path, optimizer in self.optimizers().items():
            config = optimizer.get_config() if hasattr(optimizer, "get_config") else {}
            found[path] = type(optimizer)
            found |= {f"{path}.{name}": value for name, value in config.items() if name != "name"}
        return {name: _as_text(value) for name, value in found.items()}

    def describe_compiled(self) -> dict[str, Any]:
        """Returns the optimizer, the rate and the loss, under the Solver's names for them."""
        found: dict[str, Any] = {"compile.loss": _as_text(getattr(self.model, "loss", None))}
        optimizers = {k: v for k, v in self.optimizers().items() if isinstance(v, OPTIMIZERS)}
        if len(optimizers) > 1 and not keras_compat.has_stock_train_step(self.model):
            optimizers.pop("optimizer", None)  # The default of a `compile` that was given none.
        for path, outer in optimizers.items():
            owner = "Solver" if len(optimizers) == 1 else f"{path}/Solver"
            optimizer = keras_compat.parts_of(outer)[0]
            rate = keras_private.configured_learning_rate(optimizer)
            found[f"{owner}.optimizer"] = type(optimizer).__name__.lower()
            found[f"{owner}.learning_policy"] = _as_text(rate) if callable(rate) else "constant"
            first_rate = float(keras_compat.learning_rate(optimizer))
            found[f"{owner}.base_learning_rate"] = float(format(first_rate, ".7g"))
        return found

    def _walk(self) -> VariableNamer:
        (namer := VariableNamer()).name("model", self.model)
        return namer

    def _sort_callbacks_from_hooks(self) -> None:
        listed = [
            *checks.as_list(self.callbacks),
            *checks.as_list(self.settings.pop("hooks", None)),
        ]
        given = [
            each() if isinstance(each, type) else each for each in callback_states.flattened(listed)
        ]
        for each in given:
            if not isinstance(each, (Hook, *CALLBACKS)):
                raise checks.reject("callbacks", each, "a list of Keras callbacks or of Hooks")
        self.hooks = [each for each in given if isinstance(each, Hook)]
        self.callbacks = [each for each in given if isinstance(each, CALLBACKS)]

    def _batch_size(self, split: str, given: int | None, steps: int | None) -> int:
        if given is None and steps and keras_data.is_arrays(self.data.get(split)):
            return math.ceil(len(self.data[split]) / steps)
        return given or 32

    def _require_end(self, split: str, argument: str) -> None:
        if (data := self.data.get(split)) is None or getattr(self, argument):
            return
        if isinstance(data, tf.data.Dataset):
            has_end = data.cardinality() != tf.data.INFINITE_CARDINALITY
        else:
            has_end = keras_data.count_batches(data, 1) is not None
        if not has_end:
            why = "is a generator" if keras_data.is_generator(data) else "never ends"
            raise ConfigError(f"The {split!r} data {why}, so fit needs {argument}.")


def _as_text(value: Any) -> str:
    """With no address in it, and no name that Keras numbers."""
    if isinstance(value, Mapping):
        items = (
            f"{k}: {_as_text(v)}" for k, v in value.items() if k not in ("name", "shared_object_id")
        )
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_text, value)) + "]"
    if keras_compat.is_stock(value) and hasattr(value, "get_config"):
        return type(value).__name__ + _as_text(value.get_config())
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return format(value, ".7g") if isinstance(value, float) else str(value)
