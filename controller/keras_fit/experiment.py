"""The Experiment for one call of `controller.fit`."""

import contextlib
import dataclasses
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.warm_start import WarmStart
from controller.cluster.replicas import Replicas
from controller.compat import adapted, keras_compat, tf_data_private
from controller.engine.evaluation.evaluator import TaskEvaluator
from controller.engine.kernels.choice import Kernels
from controller.engine.model import initial_weights, starting
from controller.engine.model.builder import Builder
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.loader import ModelLoader
from controller.engine.parts import ModelParts
from controller.engine.training import reuse
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError
from controller.experiment import Experiment
from controller.fingerprints import python_code
from controller.hooks import steering
from controller.hooks.evaluation import EvalHook
from controller.keras_fit import descriptions, inputs
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.attempts import Attempt
from controller.keras_fit.call_records import CallRecord, is_ending
from controller.keras_fit.callbacks.backups import Backups
from controller.keras_fit.callbacks.history import FitCallbacks
from controller.keras_fit.callbacks.sequence import Validation
from controller.keras_fit.readers.shares import Shares
from controller.keras_fit.replaying.model_setup import ModelSetup
from controller.keras_fit.replicated import session
from controller.keras_fit.replicated.chief import ChiefFitTrainer
from controller.keras_fit.replicated.step import shares_of
from controller.keras_fit.trainer import (
    FitTrainer,
    InPlaceLoader,
    ReturnedWeightsLoader,
    build_in_place,
)
from controller.policy.cadence import UNSET
from controller.policy.objective import DEFAULT_BEST_METRIC
from controller.records.acceptance import Acceptance
from controller.records.config import Config
from controller.solver import steps
from controller.support import checks

_log = logging.getLogger("epicycle")

# Those of Experiment's settings that fit's own arguments, or the model, have decided.
_DECIDED = {
    "task": "the model and the data",
    "train_steps": "epochs",
    "eval_batch_size": "validation_batch_size",
    "precision": "Keras's dtype policy",
    "num_virtual_cpus": "the scope in which the model was made",
    "strategy": "the scope in which the model was made",
}


def require_known(settings: Mapping[str, object]) -> None:
    """Refuses a keyword argument of `fit` that is not a setting which it can pass on."""
    known = inspect.signature(Experiment).parameters.keys() | _DECIDED
    for name in settings:
        if name in _DECIDED:
            raise ConfigError(f"fit does not take {name}. That comes from {_DECIDED[name]}.")
        if name not in known:
            hint = checks.did_you_mean(name, {*known, *inspect.signature(FitArguments).parameters})
            raise ConfigError(f"fit has no argument {name!r}. {hint}".strip())


class FitExperiment(Experiment):
    """An Experiment that trains the script's own model, with the arguments of one call.

    Args:
      checkpoint: What its trainer loads into the model. With None, the model stays as it is.
      description: What the call was given, as text.

    Attributes:
      first_kernels: Any that its step is to be traced with, although it has no `checkpoint`.
      model_setup: How the model was compiled and frozen when the trainer was built.
    """

    model_setup: ModelSetup

    def __init__(
        self,
        *,
        given: FitArguments,
        call_record: CallRecord,
        checkpoint: Checkpoint | None,
        description: dict[str, str],
        attempt: Attempt,
        backups: Backups,
        replicas: Replicas,
    ) -> None:
        self.call_record = call_record
        self.first_kernels: Kernels | None = None
        self._checkpoint = checkpoint
        self._given = given
        self._description = description
        self._attempt = attempt
        self._fit_trainer: FitTrainer | None = None
        self._evaluators: dict[str, TaskEvaluator] = {}

        hooks = list(given.hooks)
        evaluation = next((hook for hook in hooks if isinstance(hook, EvalHook)), None)
        if evaluation is None:
            evaluation = EvalHook()
            hooks.append(evaluation)
        evaluation.eval_steps = given.validation_steps or evaluation.eval_steps
        validation = Validation(
            frequency=_validation_freq(given, evaluation),
            steps=evaluation.eval_steps,
            hides_length=inputs.may_end_unannounced(given.data.get("validation")),
        )
        epochs = call_record.epochs
        params = given.params()
        if not (params["steps"] or epochs.is_open_ended):
            params["steps"] = epochs.steps  # It has counted them, which Keras does not.
        self.callbacks = FitCallbacks(
            given.callbacks,
            epochs=epochs,
            last_epoch=call_record.last_epoch,
            validation=validation,
            params=params,
            backups=backups,
            is_another_try=attempt.steps_taken > 0,
            given_by_script=attempt.given_by_script,
        )
        settings = _experiment_settings(given, call_record.seed)
        given.task.order = epochs.first_step
        given.task.call = inputs.CallReading(
            epochs=epochs,
            steps=call_record.train_steps - epochs.first_step,
            batch_size=given.batch_size,
            workers=given.workers,
            shares=shares_of(given.task, replicas) if replicas.count > 1 else Shares(),
            epoch_calls=attempt.epoch_calls,
        )
        super().__init__(
            replicas,
            task=given.task,
            train_steps=call_record.train_steps,
            batch_size=given.batch_size,
            eval_batch_size=given.validation_batch_size,
            steps_per_epoch=epochs.batches if epochs.is_open_ended else epochs.steps,
            hooks=[*hooks, self.callbacks],
            **settings,
        )
        self._has_chosen_best = "best_metric" in settings
        self._compiled = descriptions.describe_compiled(given.model)

    @property
    def trainer(self) -> FitTrainer:
        """Returns the trainer that `build_trainer` made last."""
        assert self._fit_trainer
        return self._fit_trainer

    @property
    def given(self) -> FitArguments:
        return self._given

    @property
    def attempt(self) -> Attempt:
        return self._attempt

    def count_steps_taken(self) -> int:
        """Returns how far the trainer has come since the call's first epoch, or 0 without one."""
        if self._fit_trainer is None:
            return 0
        return max(int(self.trainer.step) - self.call_record.epochs.first_step, 0)

    def shaping_settings(self) -> dict[str, Any]:
        given = self._given
        settings = super().shaping_settings() | {
            "The script's seed": given.global_seed,
            "shuffle": bool(given.shuffle),
            "steps_per_epoch": given.layout.steps_in_whole_epoch,
            "The number of replicas": self.replicas.count,
            "Whether it validates": bool(self.eval_splits),
        }
        settings["batch_size"] = settings.pop("Experiment.batch_size")
        settings["validation_steps"] = settings.pop("EvalHook.eval_steps")
        if steering.describe(self.hooks).digests:  # They may act on each validation.
            settings["validation_freq"] = given.validation_freq
        return settings

    def has_seeded_script(self) -> bool:
        return self._given.global_seed is not None

    def ordered_splits(self) -> list[str]:
        given = self._given
        data = given.data["train"]
        if given.global_seed is None:  # The script may have shuffled its examples itself.
            return []
        if inputs.is_arrays(data):
            return [] if given.shuffle else ["train"]
        if isinstance(data, tf.data.Dataset) and tf_data_private.shuffles_in(data):
            return []
        shuffles_itself = "shuffle" in python_code.read(data).called  # It may do so in place.
        return [] if shuffles_itself else ["train"]

    def describe_task(self) -> dict[str, str]:
        return self._description

    def stored_config(self, config: Config) -> Config:
        """Puts what the model was compiled with in the place of the Solver's unused defaults."""
        used = dict(self._compiled)
        if self._fit_trainer and not inputs.is_arrays(self._given.data["train"]):
            used["Experiment.batch_size"] = int(steps.count_examples(self.trainer.reader.sample))
        texts = {name: repr(value) for name, value in used.items()}
        bindings = {name: text for name, text in config.bindings.items() if name not in texts}
        defaults = {
            name: text for name, text in config.defaults.items() if not name.startswith("Solver.")
        }
        return dataclasses.replace(config, bindings=bindings, defaults=defaults | texts)

    def build_trainer(self, model_dir: str, acceptance: Acceptance | None = None) -> FitTrainer:
        self.callbacks.require_usable(self.task.build_model(), workers=1)  # The chief has them all.
        workers = self.replicas.workers
        leads_other_workers = workers.count > 1 and workers.is_chief
        if leads_other_workers:
            location = self._checkpoint and [self._checkpoint.directory, self._checkpoint.step]
            workers.exchange(["build_trainer", [self.call_record.as_json(), location]])
        built = build_in_place(self._builder(self.replicas, acceptance))
        built.first_kernels = self.first_kernels
        initial = dataclasses.replace(
            initial_weights.describe(built.parts()),
            optimizer_steps=descriptions.count_optimizer_steps(self._given.model),
        )
        loader = InPlaceLoader(built, trains_on=self._trains_on_from_checkpoint())
        if self._checkpoint:
            origin = loader.load(self._checkpoint)
        else:
            origin = starting.start(built, WarmStart(), None)
        if not (self._attempt.steps_taken or self._attempt.has_loaded):
            self._attempt.initial_weights = initial
        self._attempt.has_loaded |= self._checkpoint is not None
        trainer_class = ChiefFitTrainer if leads_other_workers else FitTrainer
        with built.building():
            self._fit_trainer = trainer_class(
                call_record=self.call_record,
                loader=loader,
                origin=origin,
                settings=self._trainer_settings,
                initial_weights=self._attempt.initial_weights,
                callbacks=self._given.callbacks,
            )
        reuse.note_trained_in_place(self.trainer)
        self.model_setup = ModelSetup.of(built.parts())
        return self.trainer

    def share_variables(self) -> None:
        """Gives any other workers the values that the chief's variables have."""
        if isinstance(self._fit_trainer, ChiefFitTrainer):
            self._fit_trainer.share_variables()

    def _require_even_microbatches(self, num_replicas: int) -> None:
        """Takes any batch size, as Keras does."""

    def _trains_on_from_checkpoint(self) -> bool:
        checkpoint = self._checkpoint
        if checkpoint is None or is_ending(checkpoint):
            return False
        return checkpoint.step < self.call_record.train_steps

    def build_loader(self, acceptance: Acceptance | None = None) -> ModelLoader:
        builder = self._builder(Replicas.single(), acceptance)
        split = next(iter(self.eval_splits), "train")
        return ReturnedWeightsLoader(BuiltModel(builder, split))

    @contextlib.contextmanager
    def model_restored(self) -> Iterator[None]:
        """Undoes whatever loading a checkpoint does to the caller's model."""
        model = self._given.model
        with session.outside_scope(model), session.copies_kept_equal(model), self._undoing_loads():
            yield

    @contextlib.contextmanager
    def _undoing_loads(self) -> Iterator[None]:
        parts = ModelParts(self._given.model, self.task)
        states = {path: adapted.state_of(layer) for path, layer in parts.adaptable.items()}
        variables = [*parts.variables.values(), *self.trainer.state.unnamed.values()]
        try:
            with keras_compat.variables_restored(variables):
                yield
        finally:
            for path, layer in parts.adaptable.items():
                if adapted.digest(adapted.state_of(layer)) != adapted.digest(states[path]):
                    adapted.set_state(layer, states[path])
            for layer in parts.layers.values():
                adapted.refresh(layer)

    def _builder(
        self,
        replicas: Replicas,
        acceptance: Acceptance | None = None,
        scoring_devices: Sequence[str] = (),
    ) -> Builder:
        return dataclasses.replace(
            super()._builder(replicas, acceptance, scoring_devices),
            reseeds=False,  # Layers that are built late get their weights from the script's seed.
            first_step=self.call_record.epochs.first_step,
            model_began_at=self.call_record.model_began_at,
        )

    def build_evaluators(self, trainer: TaskTrainer) -> dict[str, TaskEvaluator]:
        self._evaluators = self._evaluators_for_any_metrics(trainer)
        return self._evaluators

    def validate(self, step: int) -> dict[str, float]:
        """Scores the model as it is, and records nothing. The names are `<split>/<name>`."""
        scores: dict[str, float] = {}
        for split, evaluator in self._evaluators.items():
            metrics = evaluator.evaluate(self.hooks.evaluation.eval_steps or -1, step=step) or {}
            scores |= {f"{split}/{name}": value for name, value in metrics.items()}
        return scores

    def _evaluators_for_any_metrics(self, trainer: TaskTrainer) -> dict[str, TaskEvaluator]:
        """Builds the evaluators, and drops the default objective if they do not report it."""
        if self._has_chosen_best or not self.objective:
            return super().build_evaluators(trainer)
        objective = self.objective
        self.objective = None  # Otherwise the scorer would insist on its metric.
        scorer = self._scorer(trainer.loader)
        evaluators = scorer.build(trainer, self.callbacks)
        if DEFAULT_BEST_METRIC in scorer.reported:
            self.objective = objective
        else:
            _log.warning(
                "test_step reports no 'loss', so no checkpoint is kept as the best. Name one of "
                "%s as best_metric.",
                ", ".join(scorer.reported),
            )
        return evaluators


def _validation_freq(given: FitArguments, evaluation: EvalHook) -> int | list[int] | None:
    """Returns the call's `validation_freq`, or None if the EvalHook decides when to evaluate."""
    goes_by_clock = evaluation.throttle_secs or evaluation.max_time_share
    if evaluation._cadence is UNSET and not goes_by_clock:
        return given.validation_freq
    if given.validation_freq != 1:
        raise ConfigError("validation_freq cannot be honoured beside an EvalHook's own cadence.")
    return None


def _experiment_settings(given: FitArguments, seed: int) -> dict[str, Any]:
    """Returns the call's settings as Experiment takes them."""
    jit_compile = bool(given.model.jit_compile) and not given.settings.get("deterministic")
    settings = {"jit_compile": jit_compile, **given.settings, "seed": seed}
    best_metric = str(settings.get("best_metric"))
    if best_metric.startswith("val_"):
        settings["best_metric"] = f"validation/{best_metric.removeprefix('val_')}"
    return settings
