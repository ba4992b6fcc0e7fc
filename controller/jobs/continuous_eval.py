"""Scores checkpoints as a trainer in another process writes them."""

import contextlib
import logging
import math
import time

from controller.checkpoints import manifest
from controller.experiment import Experiment
from controller.jobs import evaluate
from controller.loop import testing
from controller.loop.scoring import score_and_record
from controller.records.journal import Journal
from controller.records.logs import split_log
from controller.records.ranking import best
from controller.records.ranking.scores import Scores
from controller.support.messages import describe_metrics
from controller.support.stopping import StopToken

_log = logging.getLogger("epicycle")

_POLL_SECS = 0.2


class ContinuousEvaluator:
    """Scores each checkpoint once, in order. It writes only scores."""

    def __init__(self, experiment: Experiment, directory: str) -> None:
        self._directory = directory
        self._settings = experiment.hooks.evaluation
        self._scorer = experiment.build_scorer()
        self._scorer.try_out()
        self._tester = experiment.build_tester(self._scorer.loader)
        self._logs: dict[str, split_log.SplitLog] = {}
        self._open_logs = contextlib.ExitStack()
        self._stop = StopToken()
        self._launches_seen: int | None = None
        self._passed_over = -1  # The last step whose checkpoint could not be loaded.

    def run(self) -> int:
        """Follows the run until it ends, a signal comes or time runs out. Returns the exit code."""
        with self._stop.watching(), self._open_logs:
            self._follow()
        return self._stop.exit_code

    def _follow(self) -> None:
        timeout = self._settings.continuous_timeout_secs or math.inf
        idle_since = time.monotonic()
        _log.info("Scoring the checkpoints of %s.", self._directory)
        while not self._stop.is_requested():
            # The journal is read first: once it says complete, the last checkpoint is listed.
            record = Journal.read(self._directory)
            self._drop_stale_scores(record)
            if waiting := self._waiting_steps():
                self._score(waiting[0])
                self._list_best()
                idle_since = time.monotonic()
            elif self._is_over(record):
                self._list_best()
                self._score_test_splits(record)
                self._report_the_end(record)
                return
            elif time.monotonic() - idle_since > timeout:
                _log.info("No new checkpoint in %g s (EvalHook.continuous_timeout_secs).", timeout)
                return
            else:
                time.sleep(_POLL_SECS)

    def _drop_stale_scores(self, record: Journal) -> None:
        """Opens the logs afresh after each new launch, without the rows that no longer stand.

        A trainer that resumed from an earlier step will save other weights at the later ones.
        """
        if len(record.launches) == self._launches_seen:
            return
        self._list_best()  # This comes first, since opening the logs hides a folder that was lost.
        self._open_logs.close()
        logs = split_log.opened(
            self._directory,
            self._scorer.writers,
            lambda row: record.still_stands(row.step, row.launch),
        )
        self._logs = self._open_logs.enter_context(logs)
        self._launches_seen = len(record.launches)
        self._passed_over = -1

    def _waiting_steps(self) -> list[int]:
        """Returns the steps of the checkpoints that have yet to be scored on every split."""
        last_scored = min(log.last_step for log in self._logs.values())
        done = max(self._passed_over, last_scored)
        return [step for step in manifest.committed_steps(self._directory) if step > done]

    def _score(self, step: int) -> None:
        checkpoint = evaluate.try_loading(self._scorer, self._directory, step)
        if checkpoint is None:
            self._passed_over = step
            return
        rows = score_and_record(
            self._scorer.evaluators,
            self._logs,
            step,
            eval_steps=self._settings.eval_steps,
            should_stop=self._stop.is_requested,
            launch=checkpoint.launch,
        )
        evaluate.announce_scores(self._scorer, rows)

    def _list_best(self) -> None:
        """Updates the list of the best checkpoints, unless a live trainer does so itself."""
        record = Journal.read(self._directory)
        if not record.retention or record.is_live(self._directory):
            return
        checkpoints, _ = manifest.list_checkpoints(self._directory)
        scores = Scores(self._directory, record, record.objective)
        before = scores.listed
        launches = {checkpoint.step: checkpoint.launch for checkpoint in checkpoints}
        listed = scores.list_best(launches, record.retention.keep_best)
        if listed != before:
            best.write(self._directory, listed, writer=".evaluator")

    def _is_over(self, record: Journal) -> bool:
        # A trainer that holds the lock of a finished run is about to extend it.
        return record.has_ended and not record.is_live(self._directory)

    def _score_test_splits(self, record: Journal) -> None:
        if self._tester:
            scores = testing.score_the_best(
                self._tester, self._directory, record.objective, self._stop.is_requested
            )
            _log.info("%s  %s", self._tester.title, describe_metrics(scores))

    def _report_the_end(self, record: Journal) -> None:
        scores = Scores(self._directory, record, None)
        steps = manifest.committed_steps(self._directory)
        if unscored := [step for step in steps if scores.missing_splits(step)]:
            _log.info(
                "The run is %s. These checkpoints were passed over, and --mode=eval can score "
                "them: %s.",
                record.status,
                ", ".join(map(str, unscored)),
            )
        else:
            _log.info("The run is %s, and every checkpoint is scored.", record.status)
