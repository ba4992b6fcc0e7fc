"""Names every variable in a Task's checkpoint, takes snapshots of them, and restores them."""

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping

import tensorflow as tf

from controller.checkpoints import frozen_weights
from controller.checkpoints.tensors import TensorReader, write_tensors
from controller.cluster import devices
from controller.compat import tf_private
from controller.compat.variables import handles_of
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.parts import ModelParts
from controller.engine.step import ema
from controller.engine.step.optimizer_state import OptimizerState, OptimizerVariables
from controller.engine.step.train_step import TrainStep

_log = logging.getLogger("epicycle")


class TrainingState:
    """All the variables that a traced training step depends on, by their keys in a checkpoint.

    Args:
      averages: The moving averages of the weights, if the run keeps any.
      of_guard: The variables of the guard against bad steps.

    Attributes:
      saved: All that a checkpoint holds.
      variables: The step count, the weights, the optimizers' variables and `unnamed`.
      weights: The variables that evaluation and export depend on.
      used: The variables that the step uses, in a list.
      written: The handles of those that it may change.
      unnamed: Those that the step uses, and that belong to the Task's metrics or to no attribute.
    """

    def __init__(
        self,
        step: TrainStep,
        parts: ModelParts,
        averages: ema.MovingAverages | None = None,
        of_guard: Mapping[str, tf.Variable] | None = None,
    ) -> None:
        namer = parts.namer
        self.parts = parts
        self.weights = parts.variables
        self._step_count = namer.name("step", step.count)
        self.used = step.lasting_variables()
        optimizers = {
            f"optimizer{suffix}": updater.keras_optimizer
            for suffix, updater in step.updaters.items()
        }
        of_optimizers = OptimizerVariables(optimizers, parts, self.used)
        self._loss_scales: dict[str, tf.Variable] = {}
        for suffix, updater in step.updaters.items():
            self._loss_scales |= namer.name(f"loss_scale{suffix}", updater.loss_scale)
        self._accumulator = step.accumulator
        self._metric_sums = self._accumulator.variables(namer)
        self._norms = {
            f"averages/gradient_norm{suffix}": norm.sums for suffix, norm in step.norms.items()
        }
        self._ema = averages
        self._of_ema = averages.variables if averages else {}
        self._of_guard = dict(of_guard or {})
        is_drawn_from = not handles_of(self.used).isdisjoint(handles_of([step.draws.state]))
        self._draws = {"draws": step.draws.state} if is_drawn_from else {}

        named = (
            self._step_count
            | self.weights
            | self._metric_sums
            | self._loss_scales
            | self._norms
            | self._of_ema
            | self._of_guard
            | self._draws
        )
        known = handles_of([*named.values(), *of_optimizers.by_position.values()])
        self.written = handles_of(tf_private.variables_used_by(step.function, written=True))
        self.unnamed = _key_the_rest(self.used, known, parts)
        self.optimizers = OptimizerState(of_optimizers, self.weights | self.unnamed)
        self.variables = self._step_count | self.weights | self.optimizers.variables | self.unnamed
        self.saved = named | self.variables
        self._handles = {key: handles_of([variable]) for key, variable in self.variables.items()}

        self._keys_on_host = [
            key for key, variable in self.saved.items() if devices.is_host(variable.device)
        ]
        self._read_on_host = tf_private.reader_of(self.saved[key] for key in self._keys_on_host)

    def copy_for_writing(
        self, extra: Mapping[str, tf.Tensor], written: set[int]
    ) -> Callable[[str], None]:
        """Returns a function that writes the state as it is now, whenever it is called.

        Args:
          extra: More tensors to write.
          written: The handles of the variables that the steps write. The rest are likely frozen.
        """
        values = dict(zip(self._keys_on_host, self._read_on_host(), strict=True))
        # A value that stayed on a GPU would take its room there twice, from the next step on.
        for key, variable in self.saved.items():
            if key not in values:
                values[key] = tf_private.read_to_host(variable)
        values |= extra
        frozen = self._keys_not_written(written)
        if frozen_weights.is_worth_sharing(values[key] for key in frozen):
            return frozen_weights.SharingWriter(values, frozen=frozen, possible_copies=list(extra))
        return functools.partial(_write_and_release, values)

    def _keys_not_written(self, written: set[int]) -> list[str]:
        """Returns the keys of the variables that the steps leave alone, and of their averages."""
        keys = [key for key, handles in self._handles.items() if written.isdisjoint(handles)]
        averages = [ema.PREFIX + key for key in keys]
        return keys + [key for key in averages if key in self._of_ema]

    def undone_by_a_bad_step(self, written: set[int]) -> list[tf.Variable]:
        """Returns the variables that go back when a step is skipped.

        Counts of steps and random seeds are not among them, so they move on.

        Args:
          written: The handles of the variables that the step writes.
        """

        def is_undone(key: str, variable: tf.Variable) -> bool:
            if key in self._of_ema:
                return True
            is_written = not written.isdisjoint(handles_of([variable]))
            return is_written and (variable.dtype.is_floating or key in self._metric_sums)

        return [variable for key, variable in self.saved.items() if is_undone(key, variable)]

    def restore(
        self, reader: TensorReader, record: TrainerRecord, absent: Collection[str] = ()
    ) -> None:
        """Loads all but what the ModelLoader has. The slots with the `absent` keys start afresh."""
        self.optimizers.restore(reader, record, absent)
        reader.load(self._step_count, remedy="")
        _load_if_all_fit(reader, self._loss_scales)  # The precision may have changed.
        _load_if_all_fit(reader, self._norms)
        _load_if_all_fit(reader, self._of_guard)
        _load_if_all_fit(reader, self._draws)
        if self._ema:
            self._ema.restore(reader)
        has_same_metrics = record.averaged == self._accumulator.names
        if not (has_same_metrics and _load_if_all_fit(reader, self._metric_sums)):
            _log.info("The training metrics have changed, so their averages start afresh.")


def _key_the_rest(
    used: Iterable[tf.Variable], known: set[int], parts: ModelParts
) -> dict[str, tf.Variable]:
    """Gives keys to the variables that the step uses, and whose handles are not `known`.

    One of a metric on the Task has that metric's key. Any other is numbered, in the step's order.
    """
    rest = {id(variable): variable for variable in used if known.isdisjoint(handles_of([variable]))}
    metric_keys = {min(handles_of([variable])): key for key, variable in parts.of_metrics().items()}
    numbered_keys = (f"other/{number}" for number in itertools.count())
    keyed = {}
    for variable in rest.values():
        key = metric_keys.get(min(handles_of([variable]))) or next(numbered_keys)
        keyed[key] = variable
    return keyed


def _load_if_all_fit(reader: TensorReader, variables: Mapping[str, tf.Variable]) -> bool:
    """Loads all of the variables or none, and returns whether it did."""
    if any(reader.misfit(key, variable) for key, variable in variables.items()):
        return False
    reader.load(variables, remedy="")
    return True


def _write_and_release(values: dict[str, tf.Tensor], prefix: str) -> None:
    try:
        write_tensors(prefix, values)
    finally:
        values.clear()  # The copy is as large as the model, and the commit need not hold it.
