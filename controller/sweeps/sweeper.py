"""Runs a sweep's trials one after another. Any number of processes may share its folder.

A process holds a trial by a lock, which the kernel drops if it dies. Another then takes it up.
"""

import contextlib
import functools
import logging
import math
import os
import time

from optuna.trial import FrozenTrial

from controller.compat import tf_private
from controller.config import imports
from controller.config.config_source import ConfigSource
from controller.errors import ConfigError, Diverged, RunError
from controller.records import journal, sweep_folder
from controller.support import files, locks, messages
from controller.support.stopping import EXIT_OUT_OF_TIME, StopToken
from controller.support.text import decode_text
from controller.sweeps import comparability, rehearsal, study, trial_process
from controller.sweeps.children import Child, ChildOutcome
from controller.sweeps.settings import Sweep
from controller.sweeps.study import Study

_log = logging.getLogger("epicycle")

_POLL_SECS = 0.5
_MAX_DEATHS = 3  # A trial's process may die this often, as when the system has no memory for it.
_MAX_FAILURES_IN_A_ROW = 3
_MAX_WARNINGS_PER_TRIAL = 3


class Sweeper:
    """Runs this process's share of a sweep.

    Making it rehearses the config, and refuses a folder whose sweep had other settings or code.
    """

    def __init__(
        self, config_source: ConfigSource, sweep: Sweep, seed: int, directory: str
    ) -> None:
        sweep_folder.require_usable(directory)
        if tf_private.has_started():
            raise ConfigError("A sweep needs a new process: this one has run TensorFlow.")
        self._config_source = config_source
        self._sweep = sweep
        self._directory = directory
        imports.import_shared()

        is_new = not sweep_folder.exists(directory)
        findings = rehearsal.rehearse(config_source, sweep.space, every_value=is_new)
        if findings.objective is None:
            raise ConfigError("A sweep needs an evaluation split and an Experiment.best_metric.")
        self._objective = findings.objective
        self._deadline = config_source.began + (findings.max_run_secs or math.inf)
        settings = _deciding_settings(findings, sweep)
        with sweep_folder.locked(directory):
            sweep_folder.require_same(directory, settings)
            self._require_same_program(findings)
            self._study = Study(directory, sweep, findings.objective, seed)

        # The trials that have failed in this launch. The next launch tries them again.
        self._failed: set[int] = set()
        self._failures_in_a_row = 0
        self._child: Child | None = None
        self._stop_token = StopToken()
        self._stop_token.on_request(self._stop_child)

    def run(self) -> int:
        """Runs trials until the sweep is over or a stop is requested, and returns the exit code."""
        _log.info("Sweeping %d trials in %s.", self._sweep.trials, self._directory)
        with self._stop_token.watching():
            while not (self._stop_token.is_requested() or self._is_over()):
                with contextlib.ExitStack() as claim:
                    trial = self._claim_next(claim)
                    if trial is None:
                        time.sleep(_POLL_SECS)  # The processes that hold the rest may yet die.
                    elif not trial.state.is_finished():  # Its holder may have just finished it.
                        self._run_trial(trial)
                if time.monotonic() >= self._deadline and not self._is_over():
                    self._stop_token.run_out_of_time()
        if self._stop_token.is_requested():
            _log.info("Interrupted: %s. Run the same command to resume.", self._stop_token.reason)
            return self._stop_token.exit_code
        self._conclude()
        return 0

    def _stop_child(self) -> None:
        if self._child:
            self._child.stop()

    def _require_same_program(self, findings: rehearsal.Findings | None = None) -> None:
        """Refuses other code or data than the sweep began with. It rehearses again if need be."""
        if findings is None:
            findings = rehearsal.rehearse(self._config_source, self._sweep.space, every_value=False)
        assert findings.provenance
        comparability.require_same_program(self._directory, findings.provenance)

    def _unfinished(self) -> list[int]:
        """Returns the numbers of the trials that this launch may still take up."""
        numbers = [trial.number for trial in self._study.trials() if not trial.state.is_finished()]
        return [number for number in numbers if number not in self._failed]

    def _has_all_trials(self) -> bool:
        return len(self._study.trials()) >= self._sweep.trials

    def _is_over(self) -> bool:
        return self._has_all_trials() and not self._unfinished()

    def _claim_next(self, claim: contextlib.ExitStack) -> FrozenTrial | None:
        """Claims a trial that nobody holds, or else a new one, for as long as `claim` is open.

        It returns None if other processes hold all the trials that are left.
        """

        def try_claim(number: int) -> bool:
            return claim.enter_context(locks.if_free(self._folder(number), ".claim.lock"))

        with sweep_folder.locked(self._directory):
            for number in self._unfinished():
                if try_claim(number):
                    return self._study.trials()[number]
            if not self._has_all_trials():
                number = self._study.add_trial().number
                if try_claim(number):
                    return self._study.trials()[number]
        return None

    def _run_trial(self, trial: FrozenTrial) -> None:
        """Trains a claimed trial, and records it. If it was stopped, the sweep stops as well."""
        folder = self._folder(trial.number)
        name = os.path.basename(folder)
        _log.info("%s: %s", name, ", ".join(self._study.bindings(trial)))
        for _ in range(_MAX_DEATHS):
            ending = self._train(trial, folder)
            if not ending.has_died or self._stop_token.is_requested():
                break
        if isinstance(ending.error, RunError) and not isinstance(ending.error, Diverged):
            # Such an error, as of a full disk, is no fault of this trial's settings.
            raise RunError(f"{name}: {ending.error.message}")
        exit_code = ending.result
        if exit_code == EXIT_OUT_OF_TIME:
            self._stop_token.run_out_of_time()
        elif exit_code:
            self._stop_token.stop_on(signal_number=exit_code - 128)
        elif not (ending.has_died and self._stop_token.is_requested()):
            self._record(trial, ending, folder)

    def _train(self, trial: FrozenTrial, folder: str) -> ChildOutcome:
        """Launches a trial in a child process, and waits for it."""
        # The trial's last process may still be dying with its parent.
        while locks.has_trainer(folder) and not self._stop_token.is_requested():
            time.sleep(_POLL_SECS / 5)
        if self._stop_token.is_requested():
            return ChildOutcome()
        values = self._study.values(trial)
        work = functools.partial(
            trial_process.run, self._config_source, values, folder, self._secs_left()
        )
        files.wait_for_upload(self._directory)  # The study lists a trial before that has files.
        self._child = Child(work, files.appendable_path(_log_path(folder)))
        if self._stop_token.is_requested():  # The request came before there was a child to stop.
            self._child.stop()
        answer = functools.partial(self._study.should_prune, trial.number)
        outcome = self._child.wait(answer=answer)
        files.refresh(self._directory)
        return outcome

    def _secs_left(self) -> float | None:
        if self._deadline == math.inf:
            return None
        return max(self._deadline - time.monotonic(), 0.01)

    def _record(self, trial: FrozenTrial, ending: ChildOutcome, folder: str) -> None:
        """Enters a trial's outcome and best score in the study, and reports them."""
        outcome = _outcome(ending, folder)
        is_retry = "outcome" in trial.user_attrs
        score = _best_score(folder)
        others = [
            self._folder(other.number)
            for other in self._study.trials()
            if other.number != trial.number and study.has_score(other)
        ]
        comparability.require_same_examples(folder, others, recheck=self._require_same_program)
        self._study.record(trial.number, outcome, score)

        _repeat_warnings(folder)
        line = outcome.capitalize()
        if score is not None:
            line += f", {self._objective.metric} {score:.4g}"
        if ending.result is None:
            cause = str(ending.error or "Its process died.").splitlines()[0]
            line += f". {cause} See {_log_path(folder)}"
        _log.info("  %s.", line)

        if outcome == study.FAILED:
            self._note_failure(trial.number, is_retry=is_retry)
        else:
            self._failures_in_a_row = 0

    def _note_failure(self, number: int, *, is_retry: bool) -> None:
        """Sets a trial aside for this launch, and gives up after too many new failures in a row."""
        self._failed.add(number)
        if not is_retry:
            self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise RunError("Three trials in a row have failed. The next launch tries them again.")

    def _conclude(self) -> None:
        """Reports the best trial, or raises if none has a score."""
        counts = ", ".join(f"{count} {name}" for name, count in self._study.outcomes().items())
        best = self._study.best()
        if best is None:
            raise RunError(f"No trial has a score: {counts}.")
        if self._failed:
            _log.warning("Some trials failed. Run the same command to try them again.")
        trial, score = best
        _log.info(
            "The sweep is over: %s.\nThe best is %s, with %s %.4g:\n\n%s\n\nSee all with "
            "--mode=compare.",
            counts,
            self._folder(trial.number),
            self._objective.metric,
            score,
            "\n".join(self._study.bindings(trial)),
        )

    def _folder(self, number: int) -> str:
        return os.path.join(self._directory, f"trial-{number:03}")


def _deciding_settings(findings: rehearsal.Findings, sweep: Sweep) -> dict[str, str]:
    """Returns the settings that every launch of one sweep must share."""
    settings = rehearsal.fixed_settings(findings.config, sweep.space)
    for name, dimension in sweep.space.items():
        settings[f"Sweep.space[{name!r}]"] = str(dimension)
    settings["Sweep.sampler"] = repr(sweep.sampler)
    return settings


def _outcome(ending: ChildOutcome, folder: str) -> str:
    if ending.result is None:
        return study.DIVERGED if isinstance(ending.error, Diverged) else study.FAILED
    was_pruned = journal.Journal.read(folder).reason == journal.PRUNED
    return study.PRUNED if was_pruned else study.COMPLETE


def _best_score(folder: str) -> float | None:
    scores = trial_process.scores_of(folder)
    ranked_steps = scores.rank(scores.history)
    return scores.history[ranked_steps[0]] if ranked_steps else None


def _repeat_warnings(folder: str) -> None:
    """Shows the first few warnings in a trial's log, which the user would not otherwise see."""
    log = decode_text(files.read(_log_path(folder)))
    warnings = [line for line in dict.fromkeys(log.splitlines()) if line.startswith("warning: ")]
    for line in warnings[:_MAX_WARNINGS_PER_TRIAL]:
        messages.warn_once(f"In a trial: {line.removeprefix('warning: ')}")


def _log_path(folder: str) -> str:
    return os.path.join(folder, "log.txt")
