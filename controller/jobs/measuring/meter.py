"""Takes a replay's steps one at a time, and measures any of them afterwards."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from controller.compat import draws_private, keras_compat, optimizers_private, tf_private
from controller.engine import checksums
from controller.engine.inputs.bad_input import Suspect
from controller.engine.rollback import Rollback
from controller.engine.step.train_step import Traces
from controller.engine.training.trainer import TaskTrainer
from controller.errors import Diverged, RunError
from controller.jobs.measuring import batches, layers, outputs
from controller.jobs.measuring.gradients import GradientTap
from controller.jobs.measuring.outputs import OutputTap
from controller.jobs.measuring.record import LayerInfo, OnOutput, Rate, StepRecord
from controller.jobs.replayer import Replayer
from controller.support import generators, messages
from controller.types import Batch, Optimizer

# A schedule's peak is looked for at these steps.
_SCHEDULE_STEPS = np.unique(np.geomspace(1, 1e6, 60).astype(int) - 1).tolist()
_LOSS_TOLERANCE = 0.05  # XLA and 16-bit floats round otherwise than a rehearsal does.

_Values = Mapping[str, Sequence[tf.Tensor]]  # By a variable's key, the value on each replica.


class StepMeter:
    """Moves a replay on, and measures the step that it took last.

    Attributes:
      has_diverged: Whether the last step diverged, so that no other can follow.
    """

    def __init__(self, replayer: Replayer) -> None:
        self.has_diverged = False
        self._replayer = replayer
        self._rehearser = _Rehearser(replayer.trainer)
        self._before: _Values = {}

    def take_step(self) -> None:
        """Takes one step as the run did, and keeps the state that it began from."""
        replayer = self._replayer
        replayer.follow_launches()
        self._before = self._current().read_state()
        try:
            replayer.advance(replayer.step + 1)
        except Diverged:  # The run's last step may be the very one that the user asks about.
            self.has_diverged = True

    def measure(self, on_output: OnOutput) -> StepRecord:
        """Rehearses the step that `take_step` just took, and changes nothing.

        Args:
          on_output: Is given each output of a layer, since they may not all fit in memory at once.
        """
        return self._current().measure(self._before, on_output, has_diverged=self.has_diverged)

    def name_examples(self, rows: Iterable[int]) -> dict[int, str]:
        """Returns the name of the example in each of these rows of the last step's batch."""
        suspect = self._current().batch_of(self._replayer.step)
        name_of = suspect.name_of_row or "row {} of the batch".format
        return {row: name_of(row) for row in rows}

    def weights(self) -> dict[str, np.ndarray]:
        """Returns the floating-point weights as they are now, by key."""
        rehearser = self._current()
        return rehearser.weights_in(rehearser.read_state())

    def layers(self) -> list[LayerInfo]:
        return list(self._current().layers.values())

    def digest(self) -> int:
        """Returns a checksum of the floating-point weights, whatever their keys and their order."""
        rehearser = self._current()
        state = rehearser.read_state()
        return sum(checksums.of_tensors(state[key][:1]) for key in rehearser.weight_keys)

    def _current(self) -> "_Rehearser":
        """Returns the rehearser of the replay's trainer, which is new after some restarts."""
        if self._rehearser.trainer is not self._replayer.trainer:
            self._rehearser = _Rehearser(self._replayer.trainer)
        return self._rehearser


@dataclasses.dataclass(frozen=True)
class _Rehearsal:
    """What a second pass over a step gave."""

    loss: float
    gradients: dict[str, np.ndarray]
    rates: list[Rate]


class _Rehearser:
    """Takes a trainer's step a second time, in a graph that shows its values, and undoes that."""

    def __init__(self, trainer: TaskTrainer) -> None:
        self.trainer = trainer
        self._step = trainer.built.step
        state = trainer.state
        weights = layers.weights_of(state)
        self.weight_keys = list(weights)
        self.layers = layers.describe_all(state)
        self._trainable = layers.trainable_keys(state)
        self._random_keys = [key for key, each in state.saved.items() if _is_random(key, each)]
        # Each replica's copy is kept by itself, since batch norm's may differ between replicas.
        self._copies = {key: tf_private.copies_of(each) for key, each in state.saved.items()}
        self._read = tf_private.reader_of(copy for each in self._copies.values() for copy in each)

        by_id = {id(layer): self.layers[path] for path, layer in state.parts.layers.items()}
        self._outputs = OutputTap(by_id, is_eager=trainer.is_eager)
        self._gradients = GradientTap(self._step, weights)
        # A `tf.function` within the step would otherwise reuse its trace without the taps.
        self._own_traces = draws_private.with_traces_of_its_own()
        self._traces: Traces | None = None
        self._peaks: dict[int, float] = {}

    def read_state(self) -> _Values:
        values = iter(self._read())
        return {key: [next(values) for _ in copies] for key, copies in self._copies.items()}

    def weights_in(self, state: _Values) -> dict[str, np.ndarray]:
        return {key: np.asarray(outputs.widened(state[key][0]).numpy()) for key in self.weight_keys}

    def measure(self, before: _Values, on_output: OnOutput, *, has_diverged: bool) -> StepRecord:
        """Measures the trainer's last step, which began from the state `before`."""
        step = int(self.trainer.step)
        suspect = self.batch_of(step)
        after = self.read_state()
        rehearsal = self._rehearse(step, suspect.batch, before, on_output)
        has_failed = has_diverged or bool(self.trainer.bad_steps)
        loss_after = None
        if self._step.is_stock and not has_failed:
            self._check_loss(rehearsal.loss)
            updated = {**before, **{key: after[key] for key in self._trainable}}
            loss_after = self._rehearse(step, suspect.batch, updated, on_output=None).loss
        called = self._outputs.called
        return StepRecord(
            step=step,
            batch=batches.as_arrays(suspect.batch),
            draws=self._draws_used(before, after),
            rates=rehearsal.rates,
            layers=_in_order_of_calls(self.layers, called),
            heads=frozenset(self._outputs.heads),
            loss=rehearsal.loss,
            loss_after=loss_after,
            trainable=frozenset(self._trainable.difference(self._step.frozen_in(step))),
            connected=frozenset().union(*(rate.keys for rate in rehearsal.rates)),
            gradients=rehearsal.gradients,
            before=self.weights_in(before),
            after=self.weights_in(after),
            has_failed=has_failed,
        )

    def batch_of(self, step: int) -> Suspect:
        suspect = next(self.trainer.reader.suspects(step), None)
        if suspect is None:
            raise RunError(f"The batch of step {step:,} could not be read again.")
        return suspect

    def _rehearse(
        self, step: int, batch: Batch, state: _Values, on_output: OnOutput | None
    ) -> _Rehearsal:
        """Takes `step` again from `state`, and then puts every variable back."""
        is_frozen = bool(self._step.frozen_in(step))
        function = self._traced().pick(is_frozen=is_frozen)
        multiplier = self._step.rate_multiplier
        own_rates = multiplier.own_rates()  # The replay set these after `state` was read.
        with contextlib.ExitStack() as undo:
            undo.callback(self._assign, self.read_state())
            undo.enter_context(Rollback(function).undoing())
            undo.enter_context(generators.preserved())
            undo.enter_context(self._step.tracer.rehearsing())
            if self.trainer.is_eager:
                undo.enter_context(self._tapped())
            self._assign(state)
            multiplier.set_own_rates(own_rates)
            optimizers = self._gradients.optimizers
            values = [float(keras_compat.learning_rate(each)) for each in optimizers]
            self._outputs.on_output = on_output
            loss = multiplier.scaling_variables(lambda batch: function(batch)[0])(batch)
        rates = [
            Rate(
                value=value * multiplier.value,
                peak=max(value, self._peak_of(optimizer)),
                keys=frozenset(keys),
            )
            for optimizer, value in zip(optimizers, values, strict=True)
            if (keys := self._gradients.keys_by_optimizer[id(optimizer)])
        ]
        return _Rehearsal(loss=float(loss), gradients=self._gradients.take(), rates=rates)

    def _traced(self) -> Traces:
        """Returns the step with the taps in it. An eager step is tapped while it runs instead."""
        if self.trainer.is_eager:
            return Traces(self._step.function, self._step.while_frozen)
        if self._traces is None:
            with self._tapped():
                self._traces = self._step.traced()
        return self._traces

    @contextlib.contextmanager
    def _tapped(self) -> Iterator[None]:
        with self._outputs.attached(), self._gradients.attached(), self._own_traces:
            yield

    def _assign(self, state: _Values) -> None:
        for key, copies in self._copies.items():
            for copy, value in zip(copies, state[key], strict=True):
                copy.assign(value, read_value=False)

    def _draws_used(self, before: _Values, after: _Values) -> dict[str, np.ndarray]:
        """Returns the earlier state of each random generator that has moved on."""
        earlier = {key: before[key][0].numpy() for key in self._random_keys}
        return {
            key: state for key, state in earlier.items() if not np.array_equal(state, after[key][0])
        }

    def _peak_of(self, optimizer: Optimizer) -> float:
        """Returns the highest rate of an optimizer's schedule, or 0 if it has none."""
        if id(optimizer) not in self._peaks:
            schedule = optimizers_private.configured_learning_rate(optimizer)
            rates = [0.0]
            if isinstance(schedule, keras_compat.SCHEDULES):
                rates += [float(schedule(tf.constant(at, tf.int64))) for at in _SCHEDULE_STEPS]
            self._peaks[id(optimizer)] = max(filter(math.isfinite, rates))
        return self._peaks[id(optimizer)]

    def _check_loss(self, rehearsed: float) -> None:
        """Warns if the rehearsal was not the step, as when the step has state that is not saved."""
        real = self.trainer.losses[-1]
        if not math.isclose(real, rehearsed, rel_tol=_LOSS_TOLERANCE, abs_tol=1e-4):
            messages.warn_once(
                "A step gives another loss when it is taken a second time, so it has state that "
                "no checkpoint holds. Its outputs and gradients are those of the second time."
            )


def _is_random(key: str, variable: tf.Variable) -> bool:
    """Returns whether a variable is the state of a random generator, which is a few integers."""
    is_vector = variable.dtype.is_integer and variable.shape.rank == 1
    return is_vector and (key == "draws" or key.endswith("/state") or key.startswith("other/"))


def _in_order_of_calls(
    described: Mapping[str, LayerInfo], called: Mapping[str, LayerInfo]
) -> list[LayerInfo]:
    """Returns the `called` layers, and the others that have weights.

    One such as an RNN's cell comes just before the layer that holds it, and any other at the end.
    """
    by_holder: dict[str, list[LayerInfo]] = {}
    for path, layer in described.items():
        if layer.keys and path not in called:
            by_holder.setdefault(path.rpartition("/")[0], []).append(layer)
    ordered = []
    for path, layer in called.items():
        ordered += [*by_holder.pop(path, []), layer]
    return ordered + [layer for rest in by_holder.values() for layer in rest]
