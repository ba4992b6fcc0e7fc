"""A sweep's trials, in Optuna's storage.

Each change is one write, and each proposal depends only on the seed and the trials before it. So
a kill at any moment changes nothing.
"""

import ast
import collections
import contextlib
import logging
import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from controller.errors import ConfigError, RunError
from controller.migration.names import Respelling
from controller.policy import space as spaces
from controller.policy.objective import Objective
from controller.support import files, locks
from controller.support.secrets import without_credentials
from controller.sweeps.settings import Sweep

# How a trial may end, as its attribute "outcome" records it.
COMPLETE = "complete"
PRUNED = "pruned"
DIVERGED = "diverged"
FAILED = "failed"

_TRIALS_BEFORE_PRUNING = 3
_STATES = {COMPLETE: TrialState.COMPLETE, PRUNED: TrialState.PRUNED}
_SAMPLERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}


class Study:
    """Proposes trials, and records their scores and outcomes.

    Make it, and call `add_trial`, only while holding the sweep's lock.
    """

    def __init__(self, directory: str, sweep: Sweep, objective: Objective, seed: int) -> None:
        optuna.logging.set_verbosity(logging.ERROR)
        self._directory = directory
        self._sweep = sweep
        self._objective = objective
        self._seed = seed
        self._distributions = {
            name: _distribution(dimension) for name, dimension in sweep.space.items()
        }
        self._respelling = Respelling({name: str(each) for name, each in sweep.space.items()})
        self._storage = (
            _open_database(sweep.storage) if sweep.storage else _open_journal_file(directory)
        )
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

    def values(self, trial: FrozenTrial) -> dict[str, str]:
        """Returns a trial's values in gin's syntax, under the names that the space has today."""
        return self._respelling.apply({name: str(value) for name, value in trial.params.items()})

    def bindings(self, trial: FrozenTrial) -> list[str]:
        """Returns a trial's values as lines of gin."""
        return [f"{name} = {value}" for name, value in sorted(self.values(trial).items())]

    def add_trial(self) -> FrozenTrial:
        """Adds a running trial with the sampler's next values, and returns it."""
        proposal = self._propose(self.trials())
        self._study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING, params=proposal, distributions=self._distributions
            )
        )
        return self.trials()[-1]

    def should_prune(self, number: int, scores: Mapping[int, float]) -> bool:
        """Records all of a trial's scores so far, by step, and returns whether it should stop."""
        known = self.trials()[number].intermediate_values
        for step in sorted(scores.keys() - known.keys()):
            self._storage.set_trial_intermediate_value(self._id_of(number), step, scores[step])
        # After a restart, the storage may hold scores from beyond the trial's checkpoint.
        as_now = optuna.trial.create_trial(state=TrialState.RUNNING, intermediate_values={**scores})
        return self._sweep.prune and self._study.pruner.prune(self._study, as_now)

    def record(self, number: int, outcome: str, score: float | None) -> None:
        """Records how a trial has ended, and its best score.

        A trial that failed stays open, since Optuna could not open it again for another try.
        """
        trial_id = self._id_of(number)
        self._storage.set_trial_user_attr(trial_id, "score", score)
        self._storage.set_trial_user_attr(trial_id, "outcome", outcome)
        if score is not None and outcome in _STATES:
            self._storage.set_trial_state_values(trial_id, _STATES[outcome], [score])
        elif outcome != FAILED:
            self._storage.set_trial_state_values(trial_id, TrialState.FAIL)

    def outcomes(self) -> collections.Counter[str]:
        return collections.Counter(trial.user_attrs["outcome"] for trial in self.trials())

    def best(self) -> tuple[FrozenTrial, float] | None:
        """Returns the best trial and its score, which counts also if the trial later diverged."""
        trials = self.trials()
        scores = {trial.number: trial.user_attrs["score"] for trial in trials if has_score(trial)}
        ranked = self._objective.rank(scores, scores)
        if not ranked:
            return None
        return trials[ranked[0]], scores[ranked[0]]

    def _propose(self, earlier: list[FrozenTrial]) -> dict[str, Any]:
        """Returns the next trial's values, which depend only on the seed and `earlier`."""
        space = self._sweep.space
        number = len(earlier)
        if self._sweep.sampler == "grid":
            return spaces.grid(space, self._seed)[number]
        sampler = _SAMPLERS[self._sweep.sampler](seed=hash((self._seed, number)) % 2**32)
        scratch_study = optuna.create_study(sampler=sampler, direction=self._study.direction)
        scratch_study.add_trials(map(self._for_the_sampler, earlier))
        proposal = dict(scratch_study.ask(self._distributions).params)
        for name, dimension in space.items():
            if isinstance(dimension, spaces.Range):
                proposal[name] = dimension.rounded(proposal[name])
        return proposal

    def _for_the_sampler(self, trial: FrozenTrial) -> FrozenTrial:
        """Returns a copy of a trial under today's names.

        A trial that failed gets the worst score, or the sampler would try its settings again.
        """
        params = {}
        for name, text in self.values(trial).items():
            is_choice = isinstance(self._sweep.space[name], spaces.Choices)
            params[name] = text if is_choice else ast.literal_eval(text)
        state = trial.state
        score = trial.value
        is_open = state is TrialState.RUNNING
        if state is TrialState.FAIL or (is_open and trial.user_attrs.get("outcome") == FAILED):
            state = TrialState.COMPLETE
            score = math.inf if self._objective.mode == "min" else -math.inf
        return optuna.trial.create_trial(
            state=state,
            value=score,
            params=params,
            distributions=self._distributions,
            intermediate_values=trial.intermediate_values,
        )

    def _id_of(self, number: int) -> int:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, number)

    def _require_this_folder(self) -> None:
        """Refuses a study that belongs to another folder.

        Claims and checkpoints are in the folder, so all who share the study must share it.
        """
        path = os.path.join(self._directory, "sweep_id")
        if not files.exists(path):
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


def has_score(trial: FrozenTrial) -> bool:
    return trial.user_attrs.get("score") is not None


def _distribution(dimension: spaces.Choices | spaces.Range) -> BaseDistribution:
    kinds = optuna.distributions
    if isinstance(dimension, spaces.Choices):
        return kinds.CategoricalDistribution(dimension.texts)
    kind: Any = kinds.IntDistribution if dimension.is_whole else kinds.FloatDistribution
    return kind(dimension.low, dimension.high, log=dimension.log)


def _open_database(url: str) -> optuna.storages.BaseStorage:
    try:
        return optuna.storages.RDBStorage(url)
    except Exception as error:
        is_down = type(error).__name__ == "OperationalError"
        cause = without_credentials(f"{error} {error.__cause__ or ''}").strip()
        kind = RunError if is_down else ConfigError
        raise kind(f"Cannot open Sweep.storage: {cause}") from None


def _open_journal_file(directory: str) -> optuna.storages.BaseStorage:
    path = files.appendable_path(os.path.join(directory, "optuna.journal"))
    lock: Any = _JournalLock(directory)
    lock.acquire()
    try:
        _drop_torn_line(path)
    finally:
        lock.release()
    return optuna.storages.JournalStorage(JournalFileBackend(path, lock))


def _drop_torn_line(path: str) -> None:
    """Removes a last line that a power cut has torn, since Optuna cannot read past one."""
    if not files.exists(path):
        return
    content = files.read(path)
    if not content.endswith(b"\n"):
        os.truncate(path, content.rfind(b"\n") + 1)


class _JournalLock:
    """A lock that dies with its process. Optuna's own outlives a kill by half a minute."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._held = contextlib.ExitStack()

    def acquire(self) -> bool:
        self._held.enter_context(locks.waiting_for(self._directory, ".journal.lock"))
        return True

    def release(self) -> None:
        self._held.close()
