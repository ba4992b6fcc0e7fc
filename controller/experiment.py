"""The settings of a run, and the one place that wires a Task to the engine and the loop.

To train, `jobs.train` calls `build_trainer`, `build_evaluators` and `build_controller`, in that
order. The modes that only read checkpoints call `build_scorer` or `build_loader`.
"""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from controller.checkpoints.store import CheckpointStore
from controller.checkpoints.warm_start import WarmStart
from controller.cluster import determinism, devices, strategies
from controller.cluster.replicas import Replicas
from controller.compat import gin_private, keras_compat
from controller.data.sampling import Sampler
from controller.engine.evaluation.evaluator import TaskEvaluator
from controller.engine.evaluation.scorer import Scorer
from controller.engine.inputs.data_record import DataRecord
from controller.engine.inputs.epoch import Epoch
from controller.engine.model import initial_weights, starting
from controller.engine.model.builder import Builder
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.loader import ModelLoader
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.multi_worker import ChiefTrainer
from controller.engine.step import guard, ignored_settings, metric_accumulator
from controller.engine.step.factory import factory_for
from controller.engine.training import reuse
from controller.engine.training.trainer import TaskTrainer, TrainerSettings
from controller.errors import ConfigError
from controller.fingerprints import arguments
from controller.hooks.base import Hook
from controller.hooks.hook_set import HookSet
from controller.loop import orbit_adapters
from controller.loop.controller import Controller
from controller.policy import durations
from controller.policy.objective import DEFAULT_BEST_METRIC, Objective
from controller.records.acceptance import Acceptance
from controller.records.config import Config
from controller.records.provenance import Provenance
from controller.records.ranking import selection
from controller.solver.solver import Solver
from controller.support import checks
from controller.task import Task, overrides
from controller.types import Callback

WORKER_TIMEOUT_SECS = 15.0


@gin.configurable
class Experiment(checks.FixedSettings):
    """Holds a Task and the settings to train it with, and builds what trains and scores it.

    It checks its settings when it is made, and reads no data until something is built from it.

    Args:
      strategy: A name or a `tf.distribute.Strategy`. Evaluation uses its devices too.
      task: The Task to train.
      train_steps: The step at which the run completes, or such as '20 epochs'.
      batch_size: The number of examples in one step.
      eval_batch_size: The same for evaluation; by default `batch_size`, or one microbatch.
      seed: Decides the initial weights, the data order and dropout.
      hooks: Hooks to add to the built-in ones, and Keras callbacks.
      best_metric: "<split>/<name>" of the metric that picks the best checkpoint, or None.
      best_mode: "min" or "max". Optional for a name that ends in "loss".
      max_run_secs: Save and exit with code 75 once the launch has run this long.
      precision: "float32", or mixed "bfloat16" or "float16".
      num_virtual_cpus: Splits the CPU into this many devices, to try out replicas.
      worker_timeout_secs: A worker that is silent for this long is taken for dead.
      jit_compile: Whether XLA compiles the training step. "auto" decides from its graph.
        Unless it is False, an evaluation is compiled where that suits it.
      solver: How losses become updates. By default, a Solver as gin configures it.
      stall_secs: Save what is whole and exit with code 1, after this long without progress.
      steps_per_epoch: For training data whose size cannot be told.
      deterministic: Whether a GPU must use kernels that give the same bits each time.
      max_bad_steps: How many steps that are not finite, or are spikes, the run may take back.
      spike_factor: A step is bad too if its loss is over this many times the recent level.
      eager: Whether the steps run without a graph, so that a debugger can step through them.
      fast_kernels: Whether the steps use fused ops and oneDNN, which round otherwise than Keras.
        "auto" uses them, except for a small model that has Keras's own steps.
    """

    def __init__(
        self,
        strategy: str | tf.distribute.Strategy | Replicas = "auto",
        *,
        task: Task = gin.REQUIRED,
        train_steps: int | str = gin.REQUIRED,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        seed: int = 0,
        hooks: Sequence[Hook | Callback] = (),
        best_metric: str | None = DEFAULT_BEST_METRIC,
        best_mode: str | None = None,
        max_run_secs: float | None = None,
        precision: str = "float32",
        num_virtual_cpus: int | None = None,
        worker_timeout_secs: float = WORKER_TIMEOUT_SECS,
        jit_compile: bool | str = "auto",
        solver: Solver | None = None,
        stall_secs: float | None = None,
        steps_per_epoch: float | None = None,
        deterministic: bool = False,
        max_bad_steps: int = 0,
        spike_factor: float | None = None,
        eager: bool = False,
        fast_kernels: bool | str = "auto",
    ) -> None:
        self.arguments = checks.arguments(locals())
        length = durations.checked_length("Experiment.train_steps", train_steps)
        self._batch_size = _checked_integer("Experiment.batch_size", batch_size, minimum=1, bits=31)
        self._seed = _checked_integer("Experiment.seed", seed, minimum=0, bits=32)
        self.max_run_secs = checks.optional_positive("Experiment.max_run_secs", max_run_secs)
        self.stall_secs = checks.optional_positive("Experiment.stall_secs", stall_secs)
        self._precision = checks.choice("Experiment.precision", precision, keras_compat.PRECISIONS)
        self._deterministic = checks.boolean("Experiment.deterministic", deterministic)
        self._eager = checks.boolean("Experiment.eager", eager)
        self._fast_kernels = checks.boolean_or_auto("Experiment.fast_kernels", fast_kernels)
        self._trainer_settings = TrainerSettings(
            jit_compile=checks.boolean_or_auto("Experiment.jit_compile", jit_compile),
            bad_steps=guard.BadStepLimits.checked(max_bad_steps, spike_factor),
        )

        if not isinstance(strategy, Replicas):
            strategies.check(strategy, num_virtual_cpus, worker_timeout_secs)
        self._strategy = strategy
        self._num_virtual_cpus = num_virtual_cpus
        self._worker_timeout_secs = worker_timeout_secs

        self.task = _checked_task(task)
        solver = _checked_solver(solver)
        self.epoch = Epoch(
            durations.checked_epoch("Experiment.steps_per_epoch", steps_per_epoch),
            self._batch_size,
            lambda: self._builder(Replicas.single()).inputs("train"),
        )
        self.scale = durations.StepConverter(length, self.epoch.steps)
        self.solver = solver.for_run(self.scale)
        self.task.solver = self.solver
        self._require_even_microbatches(strategy.count if isinstance(strategy, Replicas) else 1)

        self.eval_splits = list(dict.fromkeys(checks.as_list(self.task.eval_splits)))
        self.test_splits = list(dict.fromkeys(checks.as_list(self.task.test_splits)))
        self.objective = Objective.checked(best_metric, best_mode, self.eval_splits)
        self.hooks = HookSet(checks.as_list(hooks), self.objective)
        self._eval_batch_size = (
            checks.optional_integer("Experiment.eval_batch_size", eval_batch_size)
            or self._default_eval_batch_size()
        )
        self._sampler = Sampler()
        self.warm_start = WarmStart()
        self._fix_settings()

    @property
    def train_steps(self) -> int:
        """The step at which the run completes. If it is in epochs, this may read the data."""
        return self.scale.train_steps or 0

    @functools.cached_property
    def replicas(self) -> Replicas:
        """The replicas that train. Asking for them starts the strategy, unless that came first."""
        if isinstance(self._strategy, Replicas):
            return self._strategy
        deadline = _deadline(time.monotonic(), self.max_run_secs)
        replicas = strategies.start(
            self._strategy, self._num_virtual_cpus, self._worker_timeout_secs, deadline
        )
        self._require_even_microbatches(replicas.count)
        if replicas.count > 1:
            reuse.require_no_lone_variables(self.task)
        return replicas

    def shaping_settings(self) -> dict[str, Any]:
        """Returns the settings that shape the result, and that no traced step shows."""
        hooks = self.hooks
        solver = self.solver
        settings = {
            "Experiment.seed": self._seed,
            "Experiment.batch_size": self._batch_size,
            "Experiment.precision": self._precision,
            "Experiment.spike_factor": self.arguments["spike_factor"],
            "Solver.ema_decay": solver.ema_decay,
            "EvalHook.eval_steps": hooks.evaluation.eval_steps,
            "EarlyStoppingHook.patience": hooks.stopping.patience,
            "EarlyStoppingHook.min_delta": hooks.stopping.min_delta,
            "PlateauHook.patience": hooks.plateau.patience,
            "Solver.freeze": solver.arguments["freeze"] or None,
            "Solver.unfreeze_at": solver.arguments["unfreeze_at"],
            **self._sampler.describe(),
            **self.warm_start.describe(),
        }
        if hooks.plateau.patience:
            settings["PlateauHook.factor"] = hooks.plateau.factor
            settings["PlateauHook.min_delta"] = hooks.plateau.min_delta
            settings["PlateauHook.min_multiplier"] = hooks.plateau.min_multiplier
        return settings

    def has_seeded_script(self) -> bool:
        """Returns whether a seed is known to decide what was drawn before the launch began."""
        return False

    def ordered_splits(self) -> list[str]:
        """Returns the splits whose order of examples shapes the result, beyond chance."""
        return []

    def describe_task(self) -> dict[str, str]:
        """Returns the Task's arguments as text, by name."""
        return arguments.of(type(self.task).__name__, self.task)

    def stored_config(self, config: Config) -> Config:
        """Returns what config.gin holds, given the config of this Experiment's arguments."""
        return config

    def build_trainer(self, model_dir: str, acceptance: Acceptance | None = None) -> TaskTrainer:
        """Builds the model and its trainer, from the newest checkpoint if any. Writes nothing."""
        builder = self._builder(self.replicas, acceptance)
        checkpoint = CheckpointStore(model_dir).newest_intact()
        if checkpoint:
            TrainerRecord.required_of(checkpoint)  # Raises unless a Task's trainer saved it.

        built = BuiltModel(builder)
        parts = built.parts()
        initial = None if reuse.has_trained(parts) else initial_weights.describe(parts)
        workers = self.replicas.workers
        self.hooks.listener.require_usable(built.model, workers.count)

        loader = ModelLoader(built)
        if checkpoint:
            origin = loader.load(checkpoint)
        else:
            warm_checkpoint = self.warm_start.find(selection.at_path)
            origin = starting.start(built, self.warm_start, warm_checkpoint)

        leads_other_workers = workers.count > 1 and workers.is_chief
        trainer_class = ChiefTrainer if leads_other_workers else TaskTrainer
        with built.building():
            trainer = trainer_class(
                loader=loader,
                origin=origin,
                settings=self._trainer_settings,
                initial_weights=initial,
            )
        reuse.note_training(trainer, self.hooks, builder.data.acceptance)
        return trainer

    def build_evaluators(self, trainer: TaskTrainer) -> dict[str, TaskEvaluator]:
        """Returns an evaluator for each split, whose step has been traced and tried on a batch."""
        return self._scorer(trainer.loader).build(trainer, self.hooks.listener)

    def require_settings_followed(
        self, trainer: TaskTrainer, evaluators: Mapping[str, TaskEvaluator]
    ) -> None:
        """Refuses to train if the traced steps would not do something that was asked for."""
        built = trainer.built
        found = [
            *ignored_settings.find(built.step, built.parts(), self._precision),
            *built.builder.step_factory.ignored_settings(
                batch_size=self._batch_size, precision=self._precision
            ),
        ]
        checkpoint = trainer.built_from
        if not checkpoint:
            scoring = [evaluator.accumulator for evaluator in evaluators.values()]
            metric_accumulator.require_metrics_reported(trainer.accumulator, scoring)
        earlier = Provenance.of(checkpoint) if checkpoint and found else None
        before = {**earlier.settings, **earlier.arguments} if earlier else {}
        solver = {f"Solver.{name}": value for name, value in self.solver.arguments.items()}
        now = arguments.as_texts(self.shaping_settings() | solver)
        edited = [name for name, text in now.items() if before.get(name, text) != text]
        ignored_settings.refuse(found, has_begun=bool(checkpoint), edited=edited)

    def build_controller(
        self,
        trainer: TaskTrainer,
        evaluators: Mapping[str, TaskEvaluator],
        model_dir: str,
        *,
        evaluate: bool,
    ) -> Controller:
        """Returns the Controller that runs the trainer, the evaluators and the hooks.

        Args:
          evaluate: False leaves the evaluation splits to another process.
        """
        self.require_settings_followed(trainer, evaluators)
        tester = self.build_tester(trainer.loader)
        if tester:
            tester.build(trainer)  # It is built now, so that a mistake does not wait for the end.
        return Controller(
            trainer=trainer,
            model_dir=model_dir,
            evaluators=evaluators if evaluate else dict.fromkeys(self.eval_splits),
            hooks=self.hooks,
            best_metric=self.objective.metric if self.objective else None,
            best_mode=self.objective.mode if self.objective else None,
            max_run_secs=self.max_run_secs,
            stall_secs=self.stall_secs,
            tester=tester,
        )

    def build_scorer(
        self, split: str | None = None, acceptance: Acceptance | None = None
    ) -> Scorer:
        """Returns a Scorer for the evaluation splits, or for the whole of `split`."""
        if split is not None:
            checks.text("--split", split)
        elif not self.eval_splits:
            raise ConfigError(f"{type(self.task).__name__} has no eval_splits to evaluate on.")
        loader = self.build_loader(acceptance)
        devices.announce(loader.built.builder.devices)
        if split is None:
            return self._scorer(loader)
        return Scorer(loader, [split], eval_steps=None, objective=None)

    def build_tester(self, loader: ModelLoader) -> Scorer | None:
        """Returns a Scorer for the whole of each test split, or None if the Task has none."""
        if not self.test_splits:
            return None
        return Scorer(loader, self.test_splits, eval_steps=None, objective=None)

    def build_loader(self, acceptance: Acceptance | None = None) -> ModelLoader:
        """Builds the model for a mode that only reads checkpoints, and returns its loader."""
        scoring_devices = strategies.for_scoring(self._strategy, self._num_virtual_cpus)
        builder = self._builder(Replicas.single(), acceptance, scoring_devices)
        split = next(iter(self.eval_splits), "train")  # There may be no training data at hand.
        built = BuiltModel(builder, split)
        parts = built.parts()
        reuse.note_loading(parts)
        ignored_settings.warn_of_precision(parts, self._precision)
        return ModelLoader(built)

    def _builder(
        self,
        replicas: Replicas,
        acceptance: Acceptance | None = None,
        scoring_devices: Sequence[str] = (),
    ) -> Builder:
        """Returns all that the engine needs in order to build the model and its inputs."""
        self.task.solver = self.solver  # Another Experiment may share the Task.
        determinism.set_to(self._deterministic)
        scoring_devices = scoring_devices or replicas.scoring_devices
        is_one_device = replicas.count * len(scoring_devices) == 1
        return Builder(
            task=self.task,
            step_factory=factory_for(self.task),
            replicas=replicas,
            sampler=self._sampler,
            seed=self._seed,
            precision=self._precision,
            batch_size=self._batch_size,
            eval_batch_size=self._eval_batch_size,
            epoch=self.epoch,
            data=DataRecord([*self.eval_splits, *self.test_splits], acceptance or Acceptance()),
            may_compile=bool(self._trainer_settings.jit_compile) and is_one_device,
            fast_kernels=self._fast_kernels,
            devices=scoring_devices,
            eager=self._eager,
        )

    def _scorer(self, loader: ModelLoader) -> Scorer:
        return Scorer(loader, self.eval_splits, self.hooks.evaluation.eval_steps, self.objective)

    def _default_eval_batch_size(self) -> int:
        """Returns the size of a microbatch, since under accumulation a whole batch may not fit."""
        if self.hooks.evaluation.eval_steps:  # That setting counts whole batches.
            return self._batch_size
        return self._batch_size // self.solver.rules.accumulation_steps

    def _require_even_microbatches(self, num_replicas: int) -> None:
        accumulation_steps = self.solver.rules.accumulation_steps
        num_microbatches = num_replicas * accumulation_steps
        if self._batch_size % num_microbatches == 0:
            return
        among = []
        if num_replicas > 1:
            among.append(f"{num_replicas} replicas")
        if accumulation_steps > 1:
            among.append(f"{accumulation_steps} Solver.accumulation_steps")
        raise ConfigError(
            f"Experiment.batch_size is {self._batch_size}, which does not divide among "
            f"{' times '.join(among)}. Make it a multiple of {num_microbatches}.",
            setting="Experiment.batch_size",
        )


def start_bound_replicas(began: float) -> Replicas:
    """Starts the strategy that gin names, ahead of the Experiment, whose Task may make variables.

    Make the Experiment in the replicas' scope, and give them to it as `strategy`.

    Args:
      began: When the launch began, by `time.monotonic`.
    """

    def bound(name: str, default: object) -> Any:
        return gin_private.value_of(f"{__name__}.Experiment.{name}", default)

    choice = bound("strategy", "auto")
    num_virtual_cpus = bound("num_virtual_cpus", None)
    timeout_secs = bound("worker_timeout_secs", WORKER_TIMEOUT_SECS)
    max_run_secs = bound("max_run_secs", None)
    return strategies.start(choice, num_virtual_cpus, timeout_secs, _deadline(began, max_run_secs))


def _deadline(began: float, max_run_secs: float | None) -> float:
    """Returns the time at which to give up waiting for other workers."""
    return began + (checks.optional_positive("Experiment.max_run_secs", max_run_secs) or math.inf)


def _checked_integer(setting: str, value: object, *, minimum: int, bits: int) -> int:
    checked = checks.integer(setting, value, minimum=minimum)
    if checked >= 2**bits:
        raise checks.reject(setting, value, f"less than 2^{bits}")
    return checked


def _checked_solver(solver: object) -> Solver:
    """Returns the Solver, given one, its class, or None for the one that gin configures."""
    if isinstance(solver, type):
        solver = solver()
    elif not solver:
        solver = Solver()
    if not isinstance(solver, Solver):
        raise checks.reject("Experiment.solver", solver, "a controller.Solver")
    return solver


def _checked_task(task: object) -> Task:
    """Returns the Task, given one or its class, if its splits and methods are in order."""
    if isinstance(task, type) and issubclass(task, Task):
        task = task()
    if not isinstance(task, Task):
        raise checks.reject("Experiment.task", task, "a controller.Task, written @MyTask()")
    evaluated = checks.as_list(task.eval_splits)
    tested = checks.as_list(task.test_splits)
    splits = [*evaluated, *tested]
    if both := [split for split in tested if split in evaluated]:
        raise ConfigError(f"{both[0]!r} is in both eval_splits and test_splits. Leave it in one.")
    for split in splits:
        orbit_adapters.check_split_name(split)
    _require_methods(task, is_scored=bool(splits))
    return task


def _require_methods(task: Task, *, is_scored: bool) -> None:
    required = {"build_model": "(self)", "build_inputs": "(self, split, context)"}
    if not overrides(task, "train_step") or (is_scored and not overrides(task, "validation_step")):
        required["build_losses"] = "(self, labels, outputs)"  # The default steps call it.
    for method, parameters in required.items():
        if not overrides(task, method):
            raise ConfigError(
                f"{type(task).__name__} needs a method {method}{parameters}.",
                setting="Experiment.task",
            )
