"""Runs a sweep's trials one after another. Any number of processes may share its folder.

A process holds a trial by a lock, which the kernel drops if it dies. Another then takes it up.
"""

import collections
import contextlib
import functools
import json
import logging
import math
import os
import time
from typing import Any

from controller.config.recipe import Recipe
from controller.errors import ConfigError, Diverged, RunError
from controller.modes import sweep_trial
from controller.records.journal import Journal, journal_path
from controller.support import files, locks, messages
from controller.support.interruption import EXIT_OUT_OF_TIME, Interruption
from controller.sweep import Sweep
from controller.sweeps import rehearsal
from controller.sweeps.children import Child, Ending
from controller.sweeps.study import Study

_log = logging.getLogger("epicycle")

_POLL_SECS = 0.5
_MAX_DEATHS = 3  # Of one trial's process, as when the system has no memory for it.
_MAX_FIRST_FAILURES = 3


class Sweeper:
    def __init__(self, recipe: Recipe, sweep: Sweep, seed: int, directory: str) -> None:
        if not files.is_local(directory):
            raise ConfigError("A sweep needs locks, so --model_dir cannot be in an object store.")
        if files.exists(journal_path(directory)):
            raise ConfigError(f"{directory} holds a run. Give the sweep a --model_dir of its own.")
        self._recipe, self._sweep, self._directory = recipe, sweep, directory
        self._settings_path = os.path.join(directory, "sweep.json")
        found = rehearsal.rehearse(
            recipe, sweep.space, every_value=not files.exists(self._settings_path)
        )
        if not found.imports_start_tensorflow:
            recipe.import_modules()
        self._objective, self._deadline = (
            found.objective,
            recipe.began + (found.max_run_secs or math.inf),
        )
        settings = {f"Sweep.space[{name!r}]": str(each) for name, each in sweep.space.items()}
        with self._taking_turns():
            self._require_same(found.fixed | settings | {"Sweep.sampler": repr(sweep.sampler)})
            self._study = Study(directory, sweep, found.objective, seed)
        self._child: Child | None = None
        self._interruption = Interruption(lambda: self._child.stop() if self._child else None)

    def run(self) -> int:
        """Returns the exit code."""
        _log.info("Sweeping %d trials in %s.", self._sweep.trials, self._directory)
        with self._interruption.watching():
            while not (self._interruption or self._is_over()):
                with contextlib.ExitStack() as claim:
                    if (trial := self._claim_next(claim)) is None:
                        time.sleep(_POLL_SECS)  # Their processes may yet die.
                    else:
                        self._take(trial)
                if time.monotonic() >= self._deadline and not self._is_over():
                    self._interruption.run_out_of_time()
        if self._interruption:
            _log.info("Interrupted: %s. Run the same command to resume.", self._interruption.reason)
            return self._interruption.exit_code
        self._conclude()
        return 0

    def _taking_turns(self) -> contextlib.AbstractContextManager[None]:
        return locks.waiting_for(self._directory, ".sweep.lock")

    def _require_same(self, settings: dict[str, str]) -> None:
        """Or the trials could not be compared."""
        if not files.exists(self._settings_path):
            files.replace(self._settings_path, json.dumps(settings, indent=1).encode() + b"\n")
        first = json.loads(files.read(self._settings_path))
        names = (
            name for name in sorted({*first, *settings}) if first.get(name) != settings.get(name)
        )
        if changes := [
            f"{n}: {first.get(n, 'unset')} -> {settings.get(n, 'unset')}" for n in names
        ]:
            lines = "\n  ".join(
                [f"The sweep in {self._directory} began with other settings:", *changes]
            )
            raise ConfigError(f"{lines}\nUndo that, or start another in a new --model_dir.")

    def _is_over(self) -> bool:
        trials = self._study.trials()
        return len(trials) >= self._sweep.trials and all(t.state.is_finished() for t in trials)

    def _claim_next(self, claim: contextlib.ExitStack) -> Any:
        """One that nobody holds, or else a new one. None if others hold all that are left."""
        with self._taking_turns():
            for trial in self._study.trials():
                if not trial.state.is_finished() and self._try_claim(trial.number, claim):
                    return self._study.trials()[trial.number]
            if len(self._study.trials()) < self._sweep.trials:
                trial = self._study.add_trial()
                return trial if self._try_claim(trial.number, claim) else None
        return None

    def _try_claim(self, number: int, claim: contextlib.ExitStack) -> bool:
        return claim.enter_context(locks.if_free(self._folder(number), ".claim.lock"))

    def _take(self, trial: Any) -> None:
        if trial.state.is_finished():  # Its holder finished it just before letting go.
            return
        folder, settings = self._folder(trial.number), ", ".join(self._study.bindings(trial))
        _log.info("%s: %s", os.path.basename(folder), settings)
        for _ in range(_MAX_DEATHS):
            if (ending := self._train(trial, folder)) != Ending() or self._interruption:
                break
        if outcome := self._outcome(ending, folder):
            scores = sweep_trial.scores_of(folder)
            best = next((scores.history[step] for step in scores.rank(scores.history)), None)
            self._study.finish(trial.number, outcome, best)
            score = "" if best is None else f", {self._objective.metric} {best:.4g}"
            why = f" {str(ending.error).splitlines()[0]}" if ending.error else ""
            _log.info("  %s%s.%s", outcome.capitalize(), score, why)
            self._require_hope()

    def _train(self, trial: Any, folder: str) -> Ending:
        while locks.has_trainer(folder) and not self._interruption:  # It is dying with its parent.
            time.sleep(_POLL_SECS / 5)
        if self._interruption:
            return Ending()
        left = None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0.01)
        values = {name: str(value) for name, value in trial.params.items()}
        work = functools.partial(sweep_trial.run, self._recipe, values, folder, left)
        self._child = Child(work, os.path.join(folder, "log.txt"))
        if self._interruption:
            self._child.stop()
        return self._child.wait(functools.partial(self._study.should_prune, trial.number))

    def _outcome(self, ending: Ending, folder: str) -> str | None:
        """None if the trial has more to do."""
        if isinstance(ending.error, Diverged):
            return "diverged"
        if isinstance(ending.error, RunError):  # Such as a full disk, which is not its fault.
            raise RunError(f"{os.path.basename(folder)}: {ending.error.message}")
        if ending.result is None:
            return None if self._interruption else "failed"
        code, unused = ending.result
        for name in unused:
            messages.warn_once(f"A trial has not used {name}, which is in Sweep.space.")
        if code == EXIT_OUT_OF_TIME:
            self._interruption.run_out_of_time()
        elif code:
            self._interruption.stop_on(code - 128)
        else:
            return "pruned" if Journal.read(folder).reason == sweep_trial.PRUNED else "complete"
        return None

    def _outcomes(self) -> collections.Counter[str]:
        finished = (each for each in self._study.trials() if each.state.is_finished())
        return collections.Counter(each.user_attrs["outcome"] for each in finished)

    def _require_hope(self) -> None:
        outcomes = self._outcomes()
        if outcomes["failed"] == outcomes.total() >= _MAX_FIRST_FAILURES:
            raise RunError(f"Every trial so far has failed. See {self._folder(0)}/log.txt.")

    def _conclude(self) -> None:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self._outcomes().items())
        if (best := self._study.best()) is None:
            raise RunError(f"No trial has a score: {counts}. Each folder has a log.txt.")
        _log.info(
            "The sweep is over: %s.\nThe best is %s, with %s %.4g:\n\n%s\n\nSee all with "
            "--mode=compare.",
            *(counts, self._folder(best.number), self._objective.metric, best.value),
            "\n".join(self._study.bindings(best)),
        )

    def _folder(self, number: int) -> str:
        return os.path.join(self._directory, f"trial-{number:03}")
