"""Everything in a Task's checkpoint, by key: taking a snapshot of it, and restoring it."""

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Mapping

import tensorflow as tf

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
    """Made from a traced step.

    Attributes:
      saved: All that a checkpoint holds, by key.
      used: The variables that the step uses.
      weights: The variables that evaluation and export depend on.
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
        self.parts, self.weights = parts, parts.variables
        self._step = namer.name("step", step.count)
        self.used = step.lasting_variables()
        ours = {
            f"optimizer{suffix}": each.keras_optimizer for suffix, each in step.updaters.items()
        }
        of_optimizers = OptimizerVariables(ours, parts, self.used)
        self._loss_scales: dict[str, tf.Variable] = {}
        for suffix, updater in step.updaters.items():
            self._loss_scales |= namer.name(f"loss_scale{suffix}", updater.loss_scale)
        self._accumulator = step.accumulator
        self._averages = self._accumulator.variables(namer)
        self._norms = {f"averages/gradient_norm{k}": each.sums for k, each in step.norms.items()}
        self._ema = averages
        named = self._step | self.weights | self._averages | self._loss_scales | self._norms
        self._of_guard = dict(of_guard or {})
        named |= (averages.variables if averages else {}) | self._of_guard
        handles = handles_of([*named.values(), *of_optimizers.by_position.values()])
        rest = {id(each): each for each in self.used if handles.isdisjoint(handles_of([each]))}
        keys = {min(handles_of([each])): key for key, each in parts.of_metrics().items()}
        numbered = (f"other/{number}" for number in itertools.count())
        self.unnamed = {
            keys.get(min(handles_of([each]))) or next(numbered): each for each in rest.values()
        }
        self.optimizers = OptimizerState(of_optimizers, self.weights | self.unnamed)
        self.variables = self._step | self.weights | self.optimizers.variables | self.unnamed
        named |= self.variables
        self.saved = named
        self._on_host = [key for key, each in named.items() if devices.is_host(each.device)]
        self._read = tf_private.reader_of(named[key] for key in self._on_host)

    def freeze(self, extra: Mapping[str, tf.Tensor]) -> Callable[[str], None]:
        """Returns a function that writes the state as it is now, whenever it is called."""
        frozen = dict(zip(self._on_host, self._read(), strict=True))
        # A value that stayed on a GPU would take its room there twice, from the next step on.
        frozen |= {k: tf_private.read_to_host(v) for k, v in self.saved.items() if k not in frozen}
        return functools.partial(_write_and_release, frozen | dict(extra))

    def undone_by_a_bad_step(self, written: set[int]) -> list[tf.Variable]:
        """Counts of steps and random seeds move on."""
        of_ema = self._ema.variables if self._ema else {}
        return [
            each
            for key, each in self.saved.items()
            if key in of_ema or not written.isdisjoint(handles_of([each]))
            if each.dtype.is_floating or key in self._averages or key in of_ema
        ]

    def restore(
        self, reader: TensorReader, record: TrainerRecord, absent: Collection[str] = ()
    ) -> None:
        """Loads all but what the ModelLoader has. The slots with the `absent` keys start afresh."""
        self.optimizers.restore(reader, record, absent)
        reader.load(self._step, remedy="")
        _load_if_all_fit(reader, self._loss_scales)  # The precision may have changed.
        _load_if_all_fit(reader, self._norms)
        _load_if_all_fit(reader, self._of_guard)
        if self._ema:
            self._ema.restore(reader)
        same_averages = record.averaged == self._accumulator.names
        if not (same_averages and _load_if_all_fit(reader, self._averages)):
            _log.info("The training metrics have changed, so their averages start afresh.")
        if "other/0" in self.unnamed and "other/0" not in reader.shapes:
            _log.warning("The step uses new variables outside the model and the Task.")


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
