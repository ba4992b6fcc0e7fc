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
from controller.sweeps import comparability, rehearsal, trial_process
from controller.sweeps.children import Child, Ending
from controller.sweeps.settings import Sweep
from controller.sweeps.study import FAILED, Study

_log = logging.getLogger("epicycle")

_POLL_SECS = 0.5
_MAX_DEATHS = 3  # Of one trial's process, as when the system has no memory for it.
_MAX_FAILURES_IN_A_ROW = 3
_MAX_WARNINGS_SHOWN = 3  # Of each trial.


class Sweeper:
    def __init__(self, recipe: ConfigSource, sweep: Sweep, seed: int, directory: str) -> None:
        sweep_folder.require_usable(directory)
        if tf_private.has_started():
            raise ConfigError("A sweep needs a new process: this one has run TensorFlow.")
        self._recipe, self._sweep, self._directory = recipe, sweep, directory
        imports.import_shared()
        is_new = not sweep_folder.exists(directory)
        found = rehearsal.rehearse(recipe, sweep.space, every_value=is_new)
        if found.objective is None:
            raise ConfigError("A sweep needs an evaluation split and an Experiment.best_metric.")
        self._objective = found.objective
        self._deadline = recipe.began + (found.max_run_secs or math.inf)
        settings = rehearsal.fixed_settings(found.config, sweep.space)
        settings |= {f"Sweep.space[{name!r}]": str(each) for name, each in sweep.space.items()}
        with sweep_folder.locked(directory):
            sweep_folder.require_same(directory, settings | {"Sweep.sampler": repr(sweep.sampler)})
            self._require_same_program(found)
            self._study = Study(directory, sweep, found.objective, seed)
        self._failed: set[int] = set()  # In this launch. The next one tries them again.
        self._failures_in_a_row = 0
        self._child: Child | None = None
        self._stop_token = StopToken()
        self._stop_token.on_request(lambda: self._child.stop() if self._child else None)

    def run(self) -> int:
        """Returns the exit code."""
        _log.info("Sweeping %d trials in %s.", self._sweep.trials, self._directory)
        with self._stop_token.watching():
            while not (self._stop_token.is_requested() or self._is_over()):
                with contextlib.ExitStack() as claim:
                    if (trial := self._claim_next(claim)) is None:
                        time.sleep(_POLL_SECS)  # Their processes may yet die.
                    elif not trial.state.is_finished():  # Its holder did not just finish it.
                        self._take(trial)
                if time.monotonic() >= self._deadline and not self._is_over():
                    self._stop_token.run_out_of_time()
        if self._stop_token.is_requested():
            _log.info("Interrupted: %s. Run the same command to resume.", self._stop_token.reason)
            return self._stop_token.exit_code
        self._conclude()
        return 0

    def _require_same_program(self, found: rehearsal.Findings | None = None) -> None:
        found = found or rehearsal.rehearse(self._recipe, self._sweep.space, every_value=False)
        assert found.provenance
        comparability.require_same_program(self._directory, found.provenance)

    def _unfinished(self) -> list[int]:
        trials = (each for each in self._study.trials() if not each.state.is_finished())
        return [each.number for each in trials if each.number not in self._failed]

    def _is_over(self) -> bool:
        return len(self._study.trials()) >= self._sweep.trials and not self._unfinished()

    def _claim_next(self, claim: contextlib.ExitStack) -> FrozenTrial | None:
        """One that nobody holds, or else a new one. None if others hold all that are left."""

        def try_claim(number: int) -> bool:
            return claim.enter_context(locks.if_free(self._folder(number), ".claim.lock"))

        with sweep_folder.locked(self._directory):
            number = next(filter(try_claim, self._unfinished()), None)
            if number is None and len(self._study.trials()) < self._sweep.trials:
                number = next(filter(try_claim, [self._study.add_trial().number]), None)
            return None if number is None else self._study.trials()[number]

    def _take(self, trial: FrozenTrial) -> None:
        folder = self._folder(trial.number)
        _log.info("%s: %s", os.path.basename(folder), ", ".join(self._study.bindings(trial)))
        for _ in range(_MAX_DEATHS):
            ending = self._train(trial, folder)
            if not ending.has_died or self._stop_token.is_requested():
                break
        if isinstance(ending.error, RunError) and not isinstance(ending.error, Diverged):
            raise RunError(f"{os.path.basename(folder)}: {ending.error.message}")  # A full disk.
        if ending.result == EXIT_OUT_OF_TIME:
            self._stop_token.run_out_of_time()
        elif ending.result:
            self._stop_token.stop_on(ending.result - 128)
        elif not (ending.has_died and self._stop_token):
            self._record(trial, ending, folder)

    def _train(self, trial: FrozenTrial, folder: str) -> Ending:
        while locks.has_trainer(folder) and not self._stop_token:  # It is dying with its parent.
            time.sleep(_POLL_SECS / 5)
        if self._stop_token.is_requested():
            return Ending()
        left = None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0.01)
        values = {name: str(value) for name, value in trial.params.items()}
        work = functools.partial(trial_process.run, self._recipe, values, folder, left)
        self._child = Child(work, _log_path(folder))
        if self._stop_token.is_requested():
            self._child.stop()
        return self._child.wait(functools.partial(self._study.should_prune, trial.number))

    def _record(self, trial: FrozenTrial, ending: Ending, folder: str) -> None:
        outcome, is_retry = _outcome(ending, folder), "outcome" in trial.user_attrs
        scores = trial_process.scores_of(folder)
        best = next((scores.history[step] for step in scores.rank(scores.history)), None)
        others = [
            self._folder(each.number)
            for each in self._study.trials()
            if each.number != trial.number and each.user_attrs.get("score") is not None
        ]
        comparability.require_same_examples(folder, others, self._require_same_program)
        self._study.record(trial.number, outcome, best)
        _repeat_warnings(folder)
        line = outcome.capitalize()
        if best is not None:
            line += f", {self._objective.metric} {best:.4g}"
        if ending.result is None:
            cause = str(ending.error or "Its process died.").splitlines()[0]
            line += f". {cause} See {_log_path(folder)}"
        _log.info("  %s.", line)
        if outcome == FAILED:
            self._failed.add(trial.number)
        self._failures_in_a_row = (
            self._failures_in_a_row + (not is_retry) if outcome == FAILED else 0
        )
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise RunError("Three trials in a row have failed. The next launch tries them again.")

    def _conclude(self) -> None:
        counts = ", ".join(f"{count} {name}" for name, count in self._study.outcomes().items())
        if (found := self._study.best()) is None:
            raise RunError(f"No trial has a score: {counts}.")
        if self._failed:
            _log.warning("Some trials failed. Run the same command to try them again.")
        best, score = found
        _log.info(
            "The sweep is over: %s.\nThe best is %s, with %s %.4g:\n\n%s\n\nSee all with "
            "--mode=compare.",
            *(counts, self._folder(best.number), self._objective.metric, score),
            "\n".join(self._study.bindings(best)),
        )

    def _folder(self, number: int) -> str:
        return os.path.join(self._directory, f"trial-{number:03}")


def _outcome(ending: Ending, folder: str) -> str:
    if ending.result is None:
        return "diverged" if isinstance(ending.error, Diverged) else FAILED
    return "pruned" if journal.Journal.read(folder).reason == journal.PRUNED else "complete"


def _repeat_warnings(folder: str) -> None:
    lines = dict.fromkeys(decode_text(files.read(_log_path(folder))).splitlines())
    for line in [each for each in lines if each.startswith("warning: ")][:_MAX_WARNINGS_SHOWN]:
        messages.warn_once(f"In a trial: {line.removeprefix('warning: ')}")


def _log_path(folder: str) -> str:
    return os.path.join(folder, "log.txt")
