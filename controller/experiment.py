"""The one place that wires a Task into runners, hooks and a Controller."""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import gin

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
from controller.engine.step import compilation, guard
from controller.engine.step.factory import factory_for
from controller.engine.training import reuse
from controller.engine.training.trainer import TaskTrainer, TrainerSettings
from controller.errors import ConfigError
from controller.fingerprints import arguments
from controller.hooks.hook_set import HookSet
from controller.loop import orbit_adapters
from controller.loop.controller import Controller
from controller.policy import durations
from controller.policy.objective import DEFAULT_BEST_METRIC, Objective
from controller.records.acceptance import Acceptance
from controller.records.config import Config
from controller.records.ranking import selection
from controller.solver.solver import Solver
from controller.support import checks
from controller.task import Task, overrides

_WORKER_TIMEOUT_SECS = 15.0


@gin.configurable
class Experiment:
    """Checks its settings when it is made. Reads no data until something is built from it.

    Args:
      strategy: A name or a `tf.distribute.Strategy`. Evaluation is spread over its devices too.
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
    """

    def __init__(
        self,
        strategy: Any = "auto",
        *,
        task: Task = gin.REQUIRED,
        train_steps: int | str = gin.REQUIRED,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        seed: int = 0,
        hooks: Sequence[Any] = (),
        best_metric: str | None = DEFAULT_BEST_METRIC,
        best_mode: str | None = None,
        max_run_secs: float | None = None,
        precision: str = "float32",
        num_virtual_cpus: int | None = None,
        worker_timeout_secs: float = _WORKER_TIMEOUT_SECS,
        jit_compile: bool | str = "auto",
        solver: Solver | None = None,
        stall_secs: float | None = None,
        steps_per_epoch: float | None = None,
        deterministic: bool = False,
        max_bad_steps: int = 0,
        spike_factor: float | None = None,
    ) -> None:
        self.arguments = checks.arguments(locals())
        length = durations.checked_length("Experiment.train_steps", train_steps)
        self._batch_size = checks.integer("Experiment.batch_size", batch_size)
        if self._batch_size >= 2**31:
            raise checks.reject("Experiment.batch_size", batch_size, "less than 2^31")
        self._seed = checks.integer("Experiment.seed", seed, minimum=0)
        if self._seed >= 2**32:
            raise checks.reject("Experiment.seed", seed, "less than 2^32")
        self.max_run_secs = checks.optional_positive("Experiment.max_run_secs", max_run_secs)
        self.stall_secs = checks.optional_positive("Experiment.stall_secs", stall_secs)
        self._precision = checks.choice("Experiment.precision", precision, keras_compat.PRECISIONS)
        self._deterministic = checks.boolean("Experiment.deterministic", deterministic)
        self._trainer_settings = TrainerSettings(
            jit_compile=compilation.checked(jit_compile),
            bad_steps=guard.BadStepLimits.checked(max_bad_steps, spike_factor),
        )
        if not isinstance(strategy, Replicas):
            strategies.check(strategy, num_virtual_cpus, worker_timeout_secs)
        self._strategy = strategy, num_virtual_cpus, worker_timeout_secs
        self.task = _checked_task(task)
        solver = solver() if isinstance(solver, type) else solver or Solver()
        if not isinstance(solver, Solver):
            raise checks.reject("Experiment.solver", solver, "a controller.Solver")
        self.epoch = Epoch(
            durations.checked_epoch("Experiment.steps_per_epoch", steps_per_epoch),
            self._batch_size,
            lambda: self._builder(Replicas.single()).inputs("train"),
        )
        self.scale = durations.Scale(length, self.epoch.steps)
        self.solver = self.task.solver = solver.for_run(self.scale)
        self._require_even_pieces(strategy.count if isinstance(strategy, Replicas) else 1)
        self.eval_splits = list(dict.fromkeys(checks.as_list(self.task.eval_splits)))
        self.test_splits = list(dict.fromkeys(checks.as_list(self.task.test_splits)))
        self.objective = Objective.checked(best_metric, best_mode, self.eval_splits)
        self.hooks = HookSet(checks.as_list(hooks), self.objective)
        self._eval_batch_size = (
            checks.optional_integer("Experiment.eval_batch_size", eval_batch_size)
            or self._default_eval_batch_size()
        )
        self._sampler, self._warm_start = Sampler(), WarmStart()

    def _default_eval_batch_size(self) -> int:
        """Under accumulation a whole batch may not fit. But `eval_steps` counts whole ones."""
        if self.hooks.evaluation.eval_steps:
            return self._batch_size
        return self._batch_size // self.solver.rules.accumulation_steps

    @property
    def train_steps(self) -> int:
        """If it is given in epochs, this may read the training data."""
        return self.scale.train_steps or 0

    @functools.cached_property
    def replicas(self) -> Replicas:
        """Those that train. Asking for them starts the strategy, unless that came first."""
        if isinstance(self._strategy[0], Replicas):
            return self._strategy[0]
        replicas = strategies.start(*self._strategy, _deadline(time.monotonic(), self.max_run_secs))
        self._require_even_pieces(replicas.count)
        if replicas.count > 1:
            reuse.require_no_lone_variables(self.task)
        return replicas

    def shaping_settings(self) -> dict[str, Any]:
        """Returns the settings that shape the result, and that no traced step shows."""
        hooks, solver = self.hooks, self.solver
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
            **self._warm_start.describe(),
        }
        if hooks.plateau.patience:
            for name in ("factor", "min_delta", "min_multiplier"):
                settings[f"PlateauHook.{name}"] = getattr(hooks.plateau, name)
        return settings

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
        """Builds the model around the run's newest checkpoint, if any. Writes nothing."""
        builder = self._builder(self.replicas, acceptance)
        checkpoint = CheckpointStore(model_dir).newest_whole()
        if checkpoint:
            TrainerRecord.required_of(checkpoint)
        built = BuiltModel(builder)
        parts = built.parts()
        initial = None if reuse.has_trained(parts) else initial_weights.describe(parts)
        workers = self.replicas.workers
        self.hooks.listener.require_usable(built.model, workers.count)
        loader = ModelLoader(built)
        if checkpoint:
            origin = loader.load(checkpoint)
        else:
            warm_start = self._warm_start
            origin = starting.start(built, warm_start, warm_start.find(selection.at_path))
        kind = ChiefTrainer if workers.count > 1 and workers.is_chief else TaskTrainer
        with built.building():
            trainer = kind(
                loader=loader,
                origin=origin,
                settings=self._trainer_settings,
                initial_weights=initial,
            )
            built.adaptations.warn_of_unkept(built.parts())
        reuse.note_training(trainer, self.hooks)
        return trainer

    def build_evaluators(self, trainer: TaskTrainer) -> dict[str, TaskEvaluator]:
        """Traces each split's step, and tries it on a batch."""
        return self._scorer(trainer.loader).build(trainer, self.hooks.listener)

    def build_controller(
        self,
        trainer: TaskTrainer,
        evaluators: Mapping[str, TaskEvaluator],
        model_dir: str,
        *,
        evaluate: bool,
    ) -> Controller:
        tester = self.build_tester(trainer.loader)
        if tester:
            tester.build(trainer)  # So that a mistake does not wait for the end.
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
        """For the evaluation splits, or for the whole of `split`."""
        if split is not None:
            checks.text("--split", split)
        elif not self.eval_splits:
            raise ConfigError(f"{type(self.task).__name__} has no eval_splits to evaluate on.")
        loader = self.build_loader(acceptance)
        devices.announce(loader.built.builder.devices)
        return self._scorer(loader) if split is None else Scorer(loader, [split], None, None)

    def build_tester(self, loader: ModelLoader) -> Scorer | None:
        return Scorer(loader, self.test_splits, None, None) if self.test_splits else None

    def build_loader(self, acceptance: Acceptance | None = None) -> ModelLoader:
        """For the modes that only read checkpoints."""
        scoring_devices = strategies.for_scoring(*self._strategy[:2])
        builder = self._builder(Replicas.single(), acceptance, scoring_devices)
        split = next(iter(self.eval_splits), "train")  # There may be no training data at hand.
        built = BuiltModel(builder, split)
        reuse.note_loading(built.parts())
        return ModelLoader(built)

    def _builder(
        self,
        replicas: Replicas,
        acceptance: Acceptance | None = None,
        scoring_devices: Sequence[str] = (),
    ) -> Builder:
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
            devices=scoring_devices,
        )

    def _scorer(self, loader: ModelLoader) -> Scorer:
        return Scorer(loader, self.eval_splits, self.hooks.evaluation.eval_steps, self.objective)

    def _require_even_pieces(self, replicas: int) -> None:
        turns = self.solver.rules.accumulation_steps
        if self._batch_size % (replicas * turns):
            among = [f"{replicas} replicas"] * (replicas > 1)
            among += [f"{turns} Solver.accumulation_steps"] * (turns > 1)
            raise ConfigError(
                f"Experiment.batch_size is {self._batch_size}, which does not divide among "
                f"{' times '.join(among)}. Make it a multiple of {replicas * turns}.",
                setting="Experiment.batch_size",
            )


def start_bound_replicas(began: float) -> Replicas:
    """Reads gin's settings ahead of the Experiment, whose Task may make variables.

    Make the Experiment in the replicas' scope, and give them to it as `strategy`.
    """
    defaults = {
        "strategy": "auto",
        "num_virtual_cpus": None,
        "worker_timeout_secs": _WORKER_TIMEOUT_SECS,
        "max_run_secs": None,
    }
    owner = f"{__name__}.Experiment"
    choice, num_virtual_cpus, timeout_secs, max_run_secs = (
        gin_private.value_of(f"{owner}.{name}", default) for name, default in defaults.items()
    )
    return strategies.start(choice, num_virtual_cpus, timeout_secs, _deadline(began, max_run_secs))


def _deadline(began: float, max_run_secs: Any) -> float:
    return began + (checks.optional_positive("Experiment.max_run_secs", max_run_secs) or math.inf)


def _checked_task(task: Any) -> Task:
    if isinstance(task, type) and issubclass(task, Task):
        task = task()
    if not isinstance(task, Task):
        raise checks.reject("Experiment.task", task, "a controller.Task, written @MyTask()")
    evaluated, tested = checks.as_list(task.eval_splits), checks.as_list(task.test_splits)
    splits = [*evaluated, *tested]
    if both := [split for split in tested if split in evaluated]:
        raise ConfigError(f"{both[0]!r} is in both eval_splits and test_splits. Leave it in one.")
    for split in splits:
        orbit_adapters.check_split_name(split)
    required = {"build_model": "(self)", "build_inputs": "(self, split, context)"}
    if not overrides(task, "train_step") or (splits and not overrides(task, "validation_step")):
        required["build_losses"] = "(self, labels, outputs)"
    for method, parameters in required.items():
        if not overrides(task, method):
            raise ConfigError(
                f"{type(task).__name__} needs a method {method}{parameters}.",
                setting="Experiment.task",
            )
    return task
