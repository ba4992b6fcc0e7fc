"""Everything in a Task's checkpoint, by key: taking a snapshot of it, and restoring it."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader, write_tensors
from controller.compat import tf_private
from controller.compat.variables import VariableNamer
from controller.task import Task

if TYPE_CHECKING:
    from controller.engine.task_step import TaskStep

_log = logging.getLogger("epicycle")


def name_weights(model: Any, task: Task, namer: VariableNamer) -> dict[str, tf.Variable]:
    """The variables that evaluation and export depend on."""
    weights = namer.name_model(model)
    attributes = {
        name: value
        for name, value in sorted(vars(task).items())
        if not hasattr(value, "apply_gradients")
    }
    return weights | namer.name("task", attributes)


class TrainingState:
    def __init__(self, step: "TaskStep", model: Any, task: Task) -> None:
        namer = VariableNamer()
        self._step = namer.name("step", step.count)
        self.weights = name_weights(model, task, namer)
        self.of_optimizers: dict[str, tf.Variable] = {}
        self._loss_scales: dict[str, tf.Variable] = {}
        for suffix, updater in step.updaters.items():
            self.of_optimizers |= namer.name(f"optimizer{suffix}", updater.keras_optimizer)
            rest = tf_private.optimizer_variables(updater.keras_optimizer)
            self.of_optimizers |= namer.name_by_position(f"optimizer{suffix}/unnamed", rest)
            self._loss_scales |= namer.name(f"loss_scale{suffix}", updater.loss_scale)
        self._tally = step.tally
        self._averages = self._tally.variables(namer)
        self._others = namer.name_by_position("other", step.lasting_variables())
        self._settings = {
            key: float(variable.read_value())
            for key, variable in self.of_optimizers.items()
            if tf_private.is_optimizer_setting(key, variable)
        }
        self.variables = self._step | self.weights | self.of_optimizers | self._others
        named = self.variables | self._averages | self._loss_scales
        # A read inside a tf.function shares the buffer, and the next update copies before writing.
        self._read_all = tf.function(
            lambda: {key: variable.read_value() for key, variable in named.items()}, autograph=False
        )

    def model_weights(self) -> dict[str, tf.Variable]:
        """The model's variables without its random state."""
        return {
            key: variable
            for key, variable in self.weights.items()
            if key.startswith("model/")
            and not (key.endswith("/state") and variable.dtype.is_integer)
        }

    def freeze(self, extra: Mapping[str, tf.Tensor]) -> Callable[[str], None]:
        """Returns a function that writes the state as it is now, whenever it is called."""
        frozen = {**self._read_all(), **extra}
        return functools.partial(_write_and_release, frozen)

    def describe(self) -> dict[str, Any]:
        return {"averaged": self._tally.names, "optimizer_settings": self._settings}

    def restore(self, reader: TensorReader, described: Mapping[str, Any]) -> None:
        # A rate that a hook has changed comes back, unless the user has configured a new one.
        before = described["optimizer_settings"]
        reconfigured = {
            key for key in {*before, *self._settings} if before.get(key) != self._settings.get(key)
        }
        required = self._step | self.weights | self.of_optimizers
        reader.load(
            {key: variable for key, variable in required.items() if key not in reconfigured},
            all_of=("model/", "optimizer/"),
            except_for=reconfigured,
            remedy="Undo the change to the model or optimizer, or start a new run in another "
            "--model_dir. WarmStart can carry over the weights that still fit.",
        )
        _load_if_all_fit(reader, self._loss_scales)  # The precision may have changed.
        same_averages = described["averaged"] == self._tally.names
        if not (same_averages and _load_if_all_fit(reader, self._averages)):
            _log.info("The training metrics have changed, so their averages start afresh.")
        if not _load_if_all_fit(reader, self._others):
            _log.warning("Variables outside the model and the Task have changed, and start afresh.")


def _load_if_all_fit(reader: TensorReader, variables: Mapping[str, tf.Variable]) -> bool:
    if any(reader.misfit(key, variable) for key, variable in variables.items()):
        return False
    reader.load(variables, remedy="")
    return True


def _write_and_release(frozen: dict[str, tf.Tensor], prefix: str) -> None:
    try:
        write_tensors(prefix, frozen)
    finally:
        frozen.clear()  # The copy is as large as the model, and the commit need not hold it.
