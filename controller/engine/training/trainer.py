"""The Orbit trainer for a Task."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.positions import PRIVATE
from controller.checkpoints.tensors import TensorReader
from controller.compat import functions_private, keras_compat, tf_private
from controller.compat.variables import handles_of
from controller.engine import checksums
from controller.engine.eager import counters
from controller.engine.eager import digests as eager_digests
from controller.engine.eager.python_state import PythonState
from controller.engine.inputs import read_errors
from controller.engine.kernels import choice
from controller.engine.model import computations
from controller.engine.model.loader import ModelLoader
from controller.engine.model.origin import ModelOrigin
from controller.engine.model.probe import Probe
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.model.training_state import TrainingState
from controller.engine.step import compilation, ema, guard
from controller.engine.step.compilation import Mode
from controller.engine.training import (
    conditions,
    loop_choice,
    op_threads,
    recent_losses,
    step_checks,
)
from controller.engine.training.example_ranking import ExampleRanker
from controller.engine.training.faults import Faults
from controller.engine.training.graph_loop import InnerLoop, LoopResult
from controller.engine.training.traced_constants import TracedConstants
from controller.engine.training.xla_choice import XlaChoice
from controller.errors import RunError
from controller.migration import format_1_tensors
from controller.records.provenance import InitialWeights
from controller.records.timeline import BadStep
from controller.runners import finite
from controller.runners.base import Snapshot, Tensors, Trainer
from controller.support.abandoning import Abandoned
from controller.types import Json

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """The Experiment's settings that concern a trainer alone."""

    jit_compile: bool | str
    bad_steps: guard.BadStepLimits


class TaskTrainer(Trainer):
    """Trains a Task's model. It traces the step when it is made, so that a broken one fails early.

    Args:
      loader: Holds the model, which has been started or loaded.
      origin: What that starting or loading returned.
      initial_weights: What the model began with, unless this process had trained it before.

    Attributes:
      reader: Gives the training batches.
      is_eager: Whether the steps run without a graph.
      kernels: Those that the steps use.
      state: All the variables that a checkpoint holds.
      constants: The values that were traced into the step, such as vocabularies.
      example_ranker: Ranks the examples of a batch by their losses.
    """

    _TO_FREEZE = "Set it in build_model, or use Solver.freeze and Solver.unfreeze_at."

    can_be_replayed = True
    how_to_blame: str = "--mode=blame"
    losses: list[float]
    bad_steps: list[BadStep]

    def __init__(
        self,
        *,
        loader: ModelLoader,
        origin: ModelOrigin,
        settings: TrainerSettings,
        initial_weights: InitialWeights | None,
    ) -> None:
        self.loader = loader
        self.built = built = loader.built
        self.origin = origin
        self.initial_weights = initial_weights
        self.reader = built.training_reader()
        self._train_step = step = built.step  # This traces the Task's train_step.
        self.is_eager = step.tracer.is_eager
        self.kernels = step.kernels
        self._replicas = built.builder.replicas
        self._data = built.builder.data

        # What the Controller reads of any trainer.
        self.model = built.model
        self.optimizer = step.optimizer
        self.step = step.count
        self.summaries = step.summaries
        self.built_from = origin.checkpoint
        self.warm_start = origin.warm_start
        self.unfreeze_at = built.task.solver.unfreeze_at
        self.model_began_at = built.builder.model_began_at
        self.inexact = step_checks.unsaved_state(step) or self.reader.inexact

        self.workers = self._replicas.workers
        self.accumulator = step.accumulator
        self.rate_multiplier = step.rate_multiplier
        step_checks.require_runnable(
            step, self.reader, self._replicas, jit_compile=settings.jit_compile
        )

        # The variables, and what watches over them.
        parts = built.parts()
        self._ema = ema.of_step(step, parts)
        self._guard = guard.for_step(step, settings.bad_steps, self.workers)
        self.state = TrainingState(
            step, parts, self._ema, self._guard.variables if self._guard else {}
        )
        self.constants = TracedConstants(parts, built.adaptations.unkept_tensors(parts))
        self.example_ranker = ExampleRanker(step)
        self._written = self.state.written
        self._written_while_frozen = self._written
        if step.while_frozen is not step.function:
            written = tf_private.variables_used_by(step.while_frozen, written=True)
            self._written_while_frozen = handles_of(written)
        self._python_state = PythonState(self.state, self._written) if self.is_eager else None
        self._checksum = checksums.Checksum(self._trained_weights())
        self._state_check = finite.FiniteCheck(self.state.weights | self.state.optimizers.variables)
        self._probe = built.probe
        self._probe.offer(self.reader.sample)
        self._faults = Faults(
            built=built,
            state=self.state,
            example_ranker=self.example_ranker,
            can_rewind=self.reader.can_seek and not self._guard,
            how_to_blame=self.how_to_blame,
        )

        # The inner loops, which `prepare` traces once a checkpoint has said how XLA was used.
        with tf.device("cpu:0"):
            self._is_halted = tf.Variable(False, trainable=False)
        self._xla = XlaChoice(
            setting=settings.jit_compile,
            step=step,
            reader=self.reader,
            replicas=self._replicas,
            goes_past_nan=bool(settings.bad_steps),
        )
        self._mode: Mode | None = None
        self._loops: dict[bool, InnerLoop] = {}  # By whether it is for before `unfreeze_at`.
        self._rates: dict[str, float] = {}
        self._logs: dict[str, float] | None = None
        self._first_threads = op_threads.count()
        self._was_onednn_on = functions_private.is_onednn_on()

    def prepare(self) -> None:
        self.reader.catch_up()
        self.inexact = self.inexact or self.reader.inexact  # Catching up may have shown that.
        if self._loops:
            return
        self._ready_probe()
        self._mode = self._xla.choose(began_with=self._mode)
        is_resumed_by_chief = self.origin.checkpoint and self.workers.is_chief
        if is_resumed_by_chief and self.kernels is not self.built.builder.kernels(self.model):
            _log.info("The run began with the %s kernels, and keeps them.", self.kernels)
        is_frozen = self._frozen_steps_left() > 0
        if is_frozen and self.workers.is_chief:
            _log.info("Solver.freeze holds up to step %s.", f"{self.unfreeze_at:,}")
        self._loop(is_frozen=is_frozen)

    def why_outdated(self) -> str | None:
        who = "a restart" if self.is_eager else "the traced step"
        if change := self.constants.describe_adapting():
            return f"{change}, which {who} cannot follow. Adapt it once, before training."
        if change := self.constants.describe_freezing():
            return f"{change}, which {who} cannot follow. {self._TO_FREEZE}"
        return None

    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        """Runs the inner loop for `num_steps` steps, or until it is halted."""
        steps_left = int(num_steps)
        if not keep_averages:
            self.accumulator.reset()
            for norm in self._train_step.norms.values():
                norm.reset()
        self._begin_taking_steps(steps_left)
        while steps_left:
            loop, count = self._next_loop(steps_left)
            self._faults.before_loop(count)
            try:
                with self._explaining_failure():
                    result = loop(count)
                self._check(loop, result)
            except Abandoned:
                rates = self._train_step.rates_and_scales()
                self._rates = {name: float(rate) for name, rate in rates.items()}
                break
            steps_left -= len(result.losses)
            # A loop also ends early on a bad step, and then the next one goes on past it.
            is_bad_step = not math.isfinite(result.loss)
            goes_on = is_bad_step and not self.reader.wait.is_stop_requested
            if len(result.losses) < count and not goes_on:
                self._is_halted.assign(False)  # It has been obeyed, and must not slow a later run.
                break
            if steps_left and self.reader.pauses_after(result.last):
                break
        return self._results() if self.workers.is_chief else {}

    def halt(self) -> None:
        self._is_halted.assign(True)
        if self.workers.count == 1:
            self.reader.wait.request_stop()

    def snapshot(self, extra: Tensors | None = None) -> Snapshot:
        self._state_check.require(f"by step {int(self.step)}")
        tensors = self.constants.tensors | self._data.tensors()
        if self._python_state:
            tensors |= self._python_state.tensors()
            self._python_state.warn_of_unsaved()
        private = {}
        for key, tensor in {**self.input_positions(), **(extra or {})}.items():
            if key.startswith(PRIVATE):
                private[key.removeprefix(PRIVATE)] = tensor
            else:
                tensors[key] = tensor
        if not self.reader.wait.was_abandoned:  # After that, a traced function may never run.
            tensors |= self._ready_probe().record()
        record = TrainerRecord(
            batch_size=self.reader.batch_size,
            xla=self._mode,
            kernels=self.kernels,
            threads=self._first_threads,
            is_onednn_on=self._was_onednn_on,
            data=self._data.outlines(),
            first_steps=self._train_step.first_steps,
            set_by_initialize=self.origin.set_by_initialize,
            averaged=self.accumulator.names,
            optimizer_settings=self.state.optimizers.settings,
            slot_order=self.state.optimizers.slot_order,
            can_be_replayed=self.can_be_replayed,
            why_outdated=self.why_outdated(),
            base=self.origin.base,
        )
        write = self.state.copy_for_writing(tensors, written=self._written_so_far())
        return Snapshot(write, record.as_json(), is_copy=True, private=private)

    def input_positions(self) -> dict[str, tf.Tensor]:
        """Returns the tensors that say where the training data has got to."""
        return self.reader.save_position(int(self.step))

    def restore(self, checkpoint: Checkpoint) -> None:
        saved = self.restore_variables(checkpoint)
        record = TrainerRecord.of(checkpoint)
        assert record.batch_size is not None
        if record.threads is not None:
            self._first_threads = record.threads
        op_threads.warn_if_not(self._first_threads)
        if record.is_onednn_on is not None:
            self._was_onednn_on = record.is_onednn_on
        choice.warn_if_onednn_switched(self._was_onednn_on)
        self.reader.restore_position(saved, checkpoint.step, record.batch_size)
        checkpoint.verified.clear()

    def restore_variables(self, checkpoint: Checkpoint) -> TensorReader:
        """Restores all but the position in the data, and returns the checkpoint's tensors."""
        record = TrainerRecord.required_of(checkpoint)
        if checkpoint != self.built_from:
            self.origin = self.loader.load(checkpoint)
            if self.built.step is not self._train_step:
                raise RunError(f"{checkpoint.prefix} came while the model was built. Launch again.")
        self.built_from = None  # Training is about to change what was loaded.
        self._logs = None
        saved = TensorReader.of(checkpoint)
        absent: set[str] = set()
        if format_1_tensors.applies_to(checkpoint):
            optimizers = self.state.optimizers
            settings, absent = format_1_tensors.rename_optimizers(
                saved,
                optimizers,
                saved_settings=record.optimizer_settings,
                held=self.state.parts.optimizers,
                on_helpers=self.state.parts.on_helpers,
            )
            record = dataclasses.replace(
                record, optimizer_settings=settings, slot_order=optimizers.slot_order
            )
        self.state.restore(saved, record, absent)
        counters.load(self.state.parts, saved)
        if self._python_state:
            self._python_state.load_variables(saved)
        if self._guard:
            self._guard.begin_from(self.accumulator.means().get("loss", 0.0))
        self._mode = Mode(record.xla or Mode.OFF)
        self._data.check_for_training()
        return saved

    def logs(self) -> dict[str, float]:
        return self.accumulator.results() if self._logs is None else self._logs

    def peek(self) -> tuple[dict[str, float], float | None]:
        steps, examples = self.accumulator.counts()
        return self.accumulator.means(), examples / steps if steps else None

    def count_batches_reread(self) -> int:
        return self.reader.count_batches_reread()

    def input_wait_secs(self) -> float:
        return float(self.reader.wait.secs)

    def steps_per_epoch(self) -> Fraction:
        return self.built.builder.epoch.steps()

    def set_rate_multiplier(self, multiplier: float) -> None:
        self.rate_multiplier.set(multiplier)

    def rates(self) -> tuple[float, list[float]]:
        return self.rate_multiplier.value, self.rate_multiplier.own_rates()

    def digest(self) -> str:
        return self._checksum()

    def describe_code(self) -> dict[str, str]:
        """Returns a digest of what each part of training computes, by its subject."""
        of_training = eager_digests.of_training if self.is_eager else computations.of_training
        digests = of_training(self._train_step, self.state, self.accumulator.names)
        return digests | {"what the Task's initialize does": self.built.initialize_digest}

    def conditions(self) -> dict[str, Json]:
        return conditions.describe(self._replicas, self._mode, self.kernels)

    def share_evaluation(self, splits: Sequence[str]) -> None:
        """Has any other workers get ready to evaluate these splits."""

    def as_scored(self) -> contextlib.AbstractContextManager[None]:
        return self._ema.standing_in() if self._ema else contextlib.nullcontext()

    @contextlib.contextmanager
    def variables_restored(self) -> Iterator[None]:
        with (
            keras_compat.variables_restored(self.state.variables.values()),
            self._train_step.tracer.keeping_counters(),
        ):
            yield

    def become_as_scored(self) -> None:
        if self._ema:
            self._ema.put_in()

    def _trained_weights(self) -> list[tf.Variable]:
        """Returns the weights that a step changes, and their moving averages."""
        weights = self.state.weights.values()
        trained = [weight for weight in weights if self._written & handles_of([weight])]
        if self._ema:
            trained += self._ema.variables.values()
        return trained

    def _written_so_far(self) -> set[int]:
        """Returns the handles of the variables that the steps up to now have written."""
        has_thawed = int(self.step) > (self.unfreeze_at or 0)
        return self._written if has_thawed else self._written_while_frozen

    def _ready_probe(self) -> Probe:
        if self._probe.has_choice_to_make:
            with self.built.building():
                self._probe.choose_inputs()
        return self._probe

    def _frozen_steps_left(self) -> int:
        return max(self.unfreeze_at - int(self.step), 0) if self.unfreeze_at else 0

    def _results(self) -> dict[str, float]:
        """Returns the averages since they were last reset, and the rates of the last step."""
        self._logs = self.accumulator.results()
        norms = self._train_step.norms
        means = {f"gradient_norm{suffix}": norm.result() for suffix, norm in norms.items()}
        measured = {name: mean for name, mean in means.items() if mean is not None}
        return self._logs | self._rates | measured

    def _begin_taking_steps(self, num_steps: int) -> None:
        self.prepare()
        self.losses = []
        self.bad_steps = []
        wait = self.reader.wait
        if wait.was_abandoned:
            raise RunError("This trainer's input hung, and it cannot go on. Launch again.")
        if wait.is_stop_requested and not self._is_halted:  # That was for an earlier run.
            wait.clear_stop()

    def _next_loop(self, num_steps: int) -> tuple[InnerLoop, int]:
        """Returns the loop for the next step, and how many of `num_steps` it can take at once."""
        count = min(num_steps, recent_losses.CAPACITY)
        if frozen_steps := self._frozen_steps_left():
            return self._loop(is_frozen=True), min(count, frozen_steps)
        if self.unfreeze_at and int(self.step) == self.unfreeze_at and self.workers.is_chief:
            _log.info("Unfreezing after step %s.", f"{self.unfreeze_at:,}")
        return self._loop(is_frozen=False), count

    def _loop(self, *, is_frozen: bool) -> InnerLoop:
        if is_frozen not in self._loops:
            self._loops[is_frozen] = self._trace_loop(is_frozen=is_frozen)
        return self._loops[is_frozen]

    def _trace_loop(self, *, is_frozen: bool) -> InnerLoop:
        """Wraps the traced step in what goes around each step, and traces a loop over that."""
        update = self._xla.step_function(is_frozen=is_frozen)
        update = self.rate_multiplier.scaling_variables(update)
        if self._ema:
            update = self._ema.updating_after(update)
        if self._guard:
            undone = self.state.undone_by_a_bad_step(self._written)
            watched = set(map(id, self._state_check.watched.values()))
            must_be_finite = [variable for variable in undone if id(variable) in watched]
            update = self._guard.around(update, undone=undone, finite=must_be_finite)
        if self._mode is Mode.STEP:
            update = compilation.compiled(update)
        return loop_choice.loop_over(
            update,
            step=self._train_step,
            reader=self.reader,
            replicas=self._replicas,
            mode=self._mode,
            is_halted=self._is_halted,
            is_guarded=self._guard is not None,
        )

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        """Turns TensorFlow's error into one that names the example, if an example caused it."""
        try:
            with read_errors.explained("train"):
                yield
        except tf.errors.OpError:
            self._faults.blame_input(int(self.step))
            if self._mode is Mode.BLOCK:
                self.reader.name_unreadable(int(self.step))
            raise

    def _check(self, loop: InnerLoop, result: LoopResult) -> None:
        """Takes note of what a loop did, and raises if training has diverged."""
        self._rates = result.rates
        self.losses += result.losses.tolist()
        is_finite = math.isfinite(result.loss)
        # With XLA or on a GPU, a label or an id that is out of range shows only as a NaN.
        raises_nothing = self._mode is not Mode.OFF or self._replicas.kind == "GPU"
        if raises_nothing and not is_finite:
            self._faults.blame_input(result.last)
        if self._guard and not is_finite:
            self.bad_steps.append(self._faults.get_past(self._guard, result.last))
            return

        def take_again(num_steps: int) -> LoopResult:
            with self._explaining_failure():
                return loop(num_steps)

        self._faults.require_finite(result, None if self._is_halted else take_again)
