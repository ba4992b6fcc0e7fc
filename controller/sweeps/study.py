"""A sweep's trials, in Optuna's storage.

Each change is one write, and each proposal depends only on the seed and the trials before it. So
a kill at any moment changes nothing.
"""

import collections
import contextlib
import logging
import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from controller.errors import ConfigError, RunError
from controller.policy import space as spaces
from controller.policy.objective import Objective
from controller.support import files, locks
from controller.support.secrets import without_credentials
from controller.sweeps.settings import Sweep

FAILED = "failed"
_TRIALS_BEFORE_PRUNING = 3
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


class Study:
    """Make it, and call `add_trial`, only while holding the sweep's lock."""

    def __init__(self, directory: str, sweep: Sweep, objective: Objective, seed: int) -> None:
        optuna.logging.set_verbosity(logging.ERROR)
        self._directory, self._sweep, self._objective, self._seed = (
            directory,
            sweep,
            objective,
            seed,
        )
        self._distributions = {name: _distribution(each) for name, each in sweep.space.items()}
        self._storage = _open_storage(directory, sweep.storage)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=os.path.basename(directory) if sweep.storage else "sweep",
            direction="minimize" if objective.mode == "min" else "maximize",
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING),
            load_if_exists=True,
        )
        self._require_this_folder()

    def trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def bindings(self, trial: FrozenTrial) -> list[str]:
        return [f"{name} = {value}" for name, value in sorted(trial.params.items())]

    def add_trial(self) -> FrozenTrial:
        proposal = self._propose(self.trials())
        self._study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING, params=proposal, distributions=self._distributions
            )
        )
        return self.trials()[-1]

    def should_prune(self, number: int, scores: Mapping[int, float]) -> bool:
        """`scores` are all that the trial has had, by step."""
        known = self.trials()[number].intermediate_values
        for step in sorted(scores.keys() - known.keys()):
            self._storage.set_trial_intermediate_value(self._id_of(number), step, scores[step])
        # After a restart, the storage may hold scores from beyond the trial's checkpoint.
        as_now = optuna.trial.create_trial(state=TrialState.RUNNING, intermediate_values={**scores})
        return self._sweep.prune and self._study.pruner.prune(self._study, as_now)

    def record(self, number: int, outcome: str, score: float | None) -> None:
        """A trial that failed stays open, since Optuna could not open it again for another try."""
        trial_id = self._id_of(number)
        self._storage.set_trial_user_attr(trial_id, "score", score)
        self._storage.set_trial_user_attr(trial_id, "outcome", outcome)
        if score is not None and outcome in _STATES:
            self._storage.set_trial_state_values(trial_id, _STATES[outcome], [score])
        elif outcome != FAILED:
            self._storage.set_trial_state_values(trial_id, TrialState.FAIL)

    def outcomes(self) -> collections.Counter[str]:
        return collections.Counter(each.user_attrs["outcome"] for each in self.trials())

    def best(self) -> tuple[FrozenTrial, float] | None:
        """With its score, which counts also if the trial later diverged."""
        trials = self.trials()
        recorded = ((each.number, each.user_attrs.get("score")) for each in trials)
        scores = {number: score for number, score in recorded if score is not None}
        return next(((trials[n], scores[n]) for n in self._objective.rank(scores, scores)), None)

    def _propose(self, earlier: list[FrozenTrial]) -> dict[str, Any]:
        space, number = self._sweep.space, len(earlier)
        if self._sweep.sampler == "grid":
            return spaces.grid(space, self._seed)[number]
        samplers = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}
        sampler = samplers[self._sweep.sampler](seed=hash((self._seed, number)) % 2**32)
        copy = optuna.create_study(sampler=sampler, direction=self._study.direction)
        copy.add_trials(map(self._with_failure_as_worst, earlier))
        proposal = copy.ask(self._distributions).params
        ranges = {name: each for name, each in space.items() if isinstance(each, spaces.Range)}
        return proposal | {name: each.rounded(proposal[name]) for name, each in ranges.items()}

    def _with_failure_as_worst(self, trial: FrozenTrial) -> FrozenTrial:
        """A sampler passes over a failure, and would try its settings again."""
        has_failed = trial.state is TrialState.RUNNING and trial.user_attrs.get("outcome") == FAILED
        if not (has_failed or trial.state is TrialState.FAIL):
            return trial
        worst = math.inf if self._objective.mode == "min" else -math.inf
        return optuna.trial.create_trial(
            value=worst, params=trial.params, distributions=trial.distributions
        )

    def _id_of(self, number: int) -> int:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, number)

    def _require_this_folder(self) -> None:
        """Claims and checkpoints are in the folder, so all who share the study must share it."""
        if not files.exists(path := os.path.join(self._directory, "sweep_id")):
            files.replace(path, uuid.uuid4().hex.encode())
        ours = files.read(path).decode()
        if "folder" not in self._study.user_attrs:
            if any(name.startswith("trial-") for name in files.list_names(self._directory)):
                raise ConfigError(
                    f"{self._directory} has trials that its storage does not list. Use the "
                    "Sweep.storage that it began with, or a new --model_dir."
                )
            self._study.set_user_attr("folder", ours)
        if self._study.user_attrs["folder"] != ours:
            raise ConfigError(
                f"The study {self._study.study_name!r} in Sweep.storage is another folder's. To "
                "share it, use that folder. For a new sweep, give --model_dir another name."
            )


def _distribution(dimension: spaces.Choices | spaces.Range) -> Any:
    kinds = optuna.distributions
    if isinstance(dimension, spaces.Choices):
        return kinds.CategoricalDistribution(dimension.texts)
    kind: Any = kinds.IntDistribution if dimension.is_whole else kinds.FloatDistribution
    return kind(dimension.low, dimension.high, log=dimension.log)


def _open_storage(directory: str, url: str | None) -> optuna.storages.BaseStorage:
    if url:
        try:
            return optuna.storages.RDBStorage(url)
        except Exception as error:
            is_down = type(error).__name__ == "OperationalError"
            cause = without_credentials(f"{error} {error.__cause__ or ''}").strip()
            kind = RunError if is_down else ConfigError
            raise kind(f"Cannot open Sweep.storage: {cause}") from None
    path = os.path.join(directory, "optuna.journal")
    lock: Any = _JournalLock(directory)
    lock.acquire()
    try:  # Optuna cannot read past a line that a power cut has torn.
        if files.exists(path) and not (content := files.read(path)).endswith(b"\n"):
            os.truncate(path, content.rfind(b"\n") + 1)
    finally:
        lock.release()
    return optuna.storages.JournalStorage(JournalFileBackend(path, lock))


class _JournalLock:
    """Optuna's own outlives a process that is killed, by half a minute."""

    def __init__(self, directory: str) -> None:
        self._directory, self._held = directory, contextlib.ExitStack()

    def acquire(self) -> bool:
        self._held.enter_context(locks.waiting_for(self._directory, ".journal.lock"))
        return True

    def release(self) -> None:
        self._held.close()
