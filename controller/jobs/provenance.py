"""Describes a launch of an Experiment, and compares it with the one that saved its checkpoint."""

import dataclasses
import inspect
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from controller.checkpoints import warm_start
from controller.checkpoints.manifest import Checkpoint
from controller.engine.evaluation.evaluator import TaskEvaluator
from controller.engine.model import computations, outlying
from controller.engine.training.trainer import TaskTrainer
from controller.errors import EpicycleError
from controller.experiment import Experiment
from controller.fingerprints import arguments
from controller.hooks import steering
from controller.loop.edits import Edits
from controller.records import provenance, stored_config
from controller.records.config import Config
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import Provenance
from controller.records.ranking import selection
from controller.task import overrides

_log = logging.getLogger("epicycle")

_OUR_FOLDERS = [Path(__file__).parents[2] / name for name in ("controller", "tasks")]
# The settings of these are recorded one by one, or cannot shape the result.
_NOT_THE_TASKS = ("Controller", "Experiment", "Sampler", "Solver", "Sweep", "WarmStart")
_WAYS_ON = "Train in another directory (--model_dir), fork it from an earlier step (--fork_from)"


def describe(
    experiment: Experiment,
    trainer: TaskTrainer,
    evaluators: Mapping[str, TaskEvaluator],
    hooks: steering.Steering,
    config: Config,
) -> Provenance:
    """Returns the provenance of a launch, before its first step."""
    data = trainer.built.builder.data
    code = trainer.describe_code()
    for split, evaluator in evaluators.items():
        code[f"the loss or a metric of the {split!r} split"] = evaluator.code_digest
    outside_matrices = {}
    for split in (TRAIN_SPLIT, *evaluators):
        subject = f"a layer or a variable that prepares the {split!r} data"
        of_data = outlying.of_data(
            data.variables_read(split), trainer.state, is_seeded=experiment.has_seeded_script()
        )
        code[subject] = of_data.vectors
        outside_matrices[subject] = of_data.matrices
    if prefix := trainer.origin.warm_start or _warm_start_today(experiment):
        code["the checkpoint that WarmStart loads"] = warm_start.digest_of_weights(prefix)
    rates = trainer.state.optimizers.settings
    solver = {f"Solver.{name}": value for name, value in experiment.solver.arguments.items()}
    del solver["Solver.log_gradient_norm"]
    task = experiment.describe_task() | arguments.as_texts(_bound_for_task(experiment, config))
    settings = experiment.shaping_settings() | rates | {provenance.EAGER: trainer.is_eager}
    for split, evaluator in evaluators.items():
        count = evaluator.count_scored(experiment.hooks.evaluation.eval_steps)
        settings[f"The number of {split!r} examples to score"] = count or "all"
    length = experiment.arguments["train_steps"]
    initial = trainer.initial_weights
    if initial:
        of_step = _describe_outlying(experiment, trainer)
        initial = dataclasses.replace(initial, outlying=of_step.vectors)
        outside_matrices[provenance.INITIAL_WEIGHTS] = of_step.matrices
    return Provenance(
        platform=computations.describe_platform(trainer.state.parts),
        train_steps=experiment.train_steps,
        length=length if isinstance(length, str) else None,
        code=code,
        settings=arguments.as_texts(settings),
        arguments=task | arguments.as_texts(solver) | hooks.arguments,
        hooks=hooks.digests_given(data.used_by_code()),
        observers=hooks.observers,
        data={split: data.fingerprint(split) for split in (TRAIN_SPLIT, *evaluators)},
        ordered_splits=experiment.ordered_splits(),
        training_keys=data.training_keys(),
        initial_weights=initial,
        outside_matrices=outside_matrices,
        commit=_git_commit(_folder_of_users_code(experiment, config)),
    )


def find_edits(now: Provenance, checkpoint: Checkpoint | None, trainer: TaskTrainer) -> Edits:
    """Compares a launch with its checkpoint, which the trainer has restored."""
    earlier = now
    changes: provenance.Changes = {}
    if checkpoint:
        recorded = Provenance.of(checkpoint)
        earlier = recorded or _from_stored_config(checkpoint.directory)
        changes = now.changes_from(earlier)
        if recorded is None:
            changes |= trainer.built.builder.data.changes_of_samples(now.data)
        changes = with_change_of_model(changes, trainer)
    return Edits(
        provenance=now,
        earlier=earlier,
        changes=changes,
        acceptance=trainer.built.builder.data.acceptance,
        ways_on=_WAYS_ON,
        length_setting="Experiment.train_steps",
    )


def with_change_of_model(changes: provenance.Changes, trainer: TaskTrainer) -> provenance.Changes:
    """Adds that the model no longer gives its checkpoint's outputs, if that is so."""
    difference = trainer.origin.difference
    if not difference:
        return changes
    others = {subject: text for subject, text in changes.items() if subject != provenance.LOSS}
    return {provenance.MODEL: f"The model has changed: {difference}.", **others}


def _describe_outlying(experiment: Experiment, trainer: TaskTrainer) -> outlying.Description:
    """Describes the variables outside the model that the step reads."""
    has_initialize = overrides(experiment.task, "initialize")
    return outlying.of_step(
        trainer.state,
        is_seeded=experiment.has_seeded_script(),
        may_be_loaded=has_initialize or bool(experiment.warm_start.checkpoint),
    )


def _warm_start_today(experiment: Experiment) -> str | None:
    """Returns the prefix of the checkpoint that a new run would start from, if there is one."""
    try:
        checkpoint = experiment.warm_start.find(selection.at_path)
    except EpicycleError as error:  # A run that has begun does not need it any more.
        _log.debug("The warm start is not compared. %s", error.message)
        return None
    return checkpoint.prefix if checkpoint else None


def _from_stored_config(directory: str) -> Provenance:
    """Returns what is known of a checkpoint that has no provenance of its own."""
    config = stored_config.read(directory)
    values = config.values() if config else {}
    literals = {name: value for name, value in values.items() if not _has_reference(value)}
    texts = arguments.as_texts(literals)
    texts.pop("WarmStart.checkpoint", None)
    return Provenance(settings=texts, arguments=texts)


def _bound_for_task(experiment: Experiment, config: Config) -> dict[str, object]:
    """Returns the gin settings of the Task and of whatever it uses."""
    others = {*_NOT_THE_TASKS, *(type(hook).__name__ for hook in experiment.hooks)}
    settings = {}
    for name, value in config.values().items():
        owner = _owner_of(name)
        if owner is not None and owner not in others and not _has_reference(value):
            settings[name] = value
    return settings


def _owner_of(setting: str) -> str | None:
    """Returns "Owner" for a name such as "scope/module.Owner.parameter", or None for a macro."""
    parts = setting.rpartition("/")[2].split(".")
    return parts[-2] if len(parts) > 1 else None


def _has_reference(value: object) -> bool:
    """Returns whether a gin value names a configurable, as `@MyTask()` does."""
    return "@" in str(value)


def _folder_of_users_code(experiment: Experiment, config: Config) -> str:
    """Returns the folder of the user's own Task, or else of the gin files, or of the script."""
    task_module = inspect.getmodule(type(experiment.task))
    task_file = getattr(task_module, "__file__", None)
    if task_file and not any(map(Path(task_file).is_relative_to, _OUR_FOLDERS)):
        return os.path.dirname(task_file)
    if config.import_folders:
        return config.import_folders[0]
    script = getattr(sys.modules.get("__main__"), "__file__", None)  # A notebook has none.
    return os.path.dirname(script or "")


def _git_commit(folder: str) -> str | None:
    """Returns the commit that is checked out in `folder`, if it is in a repository."""
    command = ["git", "-C", folder or os.curdir, "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):  # Without git there is no commit to record.
        return None
    return done.stdout.strip() if done.returncode == 0 else None
