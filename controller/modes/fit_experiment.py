"""The Experiment for one call of `controller.fit`."""

import dataclasses
import inspect
import logging
from typing import Any

from controller.checkpoints.manifest import Checkpoint
from controller.engine import reuse
from controller.engine.builder import Builder
from controller.engine.evaluator import TaskEvaluator
from controller.engine.in_place import FitTrainer, InPlaceBuilder, InPlaceLoader
from controller.engine.trainer import TaskTrainer
from controller.errors import ConfigError
from controller.experiment import Experiment
from controller.hooks.evaluation import EvalHook
from controller.hooks.fit_callbacks import FitCallbacks
from controller.interop.fit_arguments import FitArguments
from controller.policy.cadence import UNSET
from controller.policy.objective import DEFAULT_BEST_METRIC
from controller.records.fits import Fit
from controller.support import checks

_log = logging.getLogger("epicycle")

# Those of Experiment's settings that fit's own arguments, or the model, have decided.
_DECIDED = {
    "task": "the model and the data",
    "train_steps": "epochs",
    "eval_batch_size": "validation_batch_size",
    "precision": "Keras's dtype policy",
    "num_virtual_cpus": "the model, which is on one device",
    "strategy": "the model, which is on one device",
}


def require_known(settings: dict[str, Any]) -> None:
    known = inspect.signature(Experiment).parameters.keys() | _DECIDED
    for name in settings:
        if name in _DECIDED:
            raise ConfigError(f"fit does not take {name}. That comes from {_DECIDED[name]}.")
        if name not in known:
            near = checks.did_you_mean(name, {*known, *FitArguments.__annotations__})
            raise ConfigError(f"fit has no argument {name!r}. {near}".strip())


class FitExperiment(Experiment):
    """Its trainer begins with the model as it is, or else as `checkpoint` has it."""

    def __init__(self, given: FitArguments, fit: Fit, checkpoint: Checkpoint | None) -> None:
        self.fit, self._checkpoint = fit, checkpoint
        own = next((each for each in given.hooks if isinstance(each, EvalHook)), None)
        evaluation = own or EvalHook()
        evaluation.eval_steps = given.validation_steps or evaluation.eval_steps
        by_clock = evaluation.throttle_secs or evaluation.max_time_share
        often = given.validation_freq if evaluation._cadence is UNSET and not by_clock else None
        if often is None and given.validation_freq != 1:
            raise ConfigError(
                "validation_freq cannot be honoured beside an EvalHook's own cadence."
            )
        self.callbacks = FitCallbacks(
            given.callbacks, fit.epochs, fit.last_epoch, often, given.verbose
        )
        self.callbacks.takes_saved_state = checkpoint is not None
        settings = {
            "jit_compile": bool(given.model.jit_compile)
            and not given.settings.get("deterministic"),
            **given.settings,
            "seed": fit.seed,
        }
        if str(metric := settings.get("best_metric")).startswith("val_"):
            settings["best_metric"] = f"validation/{str(metric).removeprefix('val_')}"
        given.task.order = fit.epochs.first_step
        super().__init__(
            given.model.distribute_strategy,
            task=given.task,
            train_steps=fit.train_steps,
            batch_size=given.batch_size,
            eval_batch_size=given.validation_batch_size,
            steps_per_epoch=int(fit.epochs.steps),
            hooks=[*given.hooks, *[evaluation] * (own is None), self.callbacks],
            **settings,
        )
        self._has_chosen_best = "best_metric" in settings

    def load(self) -> InPlaceLoader:
        self.callbacks.require_usable(self.task.build_model(), self.replicas.workers.count)
        builder = self._builder(self.replicas)
        fields = {field.name: getattr(builder, field.name) for field in dataclasses.fields(Builder)}
        fields["first_step"] = self.fit.epochs.first_step
        return InPlaceLoader(InPlaceBuilder(**fields), self._checkpoint)

    def build_trainer(self, model_dir: str) -> FitTrainer:
        loader = self.load()
        with loader.building():
            self.trainer = FitTrainer(
                self.fit, loader, self.replicas, self._jit_compile, self._limits
            )
        reuse.note_trained_in_place(self.trainer)
        return self.trainer

    def build_evaluators(self, trainer: TaskTrainer) -> dict[str, TaskEvaluator]:
        if self._has_chosen_best or not self.objective:
            return super().build_evaluators(trainer)
        objective, self.objective = self.objective, None
        evaluators = (scorer := self._scorer(trainer.loader)).build(trainer, self.callbacks)
        if DEFAULT_BEST_METRIC in scorer.reported:
            self.objective = objective
        else:
            _log.warning(
                "test_step reports no 'loss', so no checkpoint is kept as the best. Name one of "
                "%s as best_metric.",
                ", ".join(scorer.reported),
            )
        return evaluators
