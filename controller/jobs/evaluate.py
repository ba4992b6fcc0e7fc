"""Scores saved checkpoints: once, or as a trainer writes them."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable

import tensorflow as tf

from controller.checkpoints import manifest, tensors
from controller.engine.evaluation.scorer import Scorer
from controller.errors import DamagedCheckpoint
from controller.experiment import Experiment
from controller.jobs import destination
from controller.loop import testing
from controller.loop.scoring import score_and_record
from controller.records import config
from controller.records.acceptance import Acceptance
from controller.records.config import Config
from controller.records.journal import Journal
from controller.records.logs import split_log
from controller.records.logs.metrics import Row
from controller.records.ranking import best, selection
from controller.records.ranking.scores import Scores
from controller.support import files
from controller.support.messages import describe_metrics
from controller.support.stopping import StopToken

_log = logging.getLogger("epicycle")


def evaluate_once(
    experiment: Experiment,
    directory: str,
    wanted: str | None,
    *,
    choose: Callable[[str | None], list[manifest.Checkpoint]],
    within: range | None,
    read_config: Callable[[], Config],
    output: str | None,
    split: str | None,
    acceptance: Acceptance,
) -> dict[int, dict[str, float]]:
    """Returns the scores by step. They go to a new folder, so they choose nothing."""
    if output:
        destination.require_empty(output)
    scorer = experiment.build_scorer(split, acceptance)
    scorer.try_out()
    # Chosen only now, after the slow part, since a live trainer prunes.
    steps = selection.steps_within(directory, within) if wanted == "all" else []
    chosen = choose("latest" if steps else wanted)
    scorer.load(chosen)  # A misfit shows before anything is written.
    folder = destination.for_scores(directory, output)
    with destination.suggesting_output(output):
        config.write_text(folder, read_config().text())
    eval_steps, scores = None if split else experiment.hooks.evaluation.eval_steps, {}
    names = {each: destination.name_for(each) if split else each for each in scorer.writers}
    writers = {names[each]: writer for each, writer in scorer.writers.items()}
    with split_log.opened(folder, writers, lambda row: True) as by_folder:
        logs = {each: by_folder[name] for each, name in names.items()}
        for step in steps or [chosen[-1].step]:
            if not steps or _try_loading(scorer, directory, step):
                results = score_and_record(scorer.evaluators, logs, step, eval_steps)
                scores[step] = _announced(scorer, results)
    _log.info("The scores are in %s.", folder)
    return scores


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
        self._passed_over = -1

    def run(self) -> int:
        """Returns the exit code."""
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
            done = max(self._passed_over, min(log.last_step for log in self._logs.values()))
            waiting = [step for step in manifest.committed_steps(self._directory) if step > done]
            if waiting:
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
                time.sleep(0.2 if files.is_local(self._directory) else 5)

    def _list_best(self) -> None:
        """A live trainer does so itself."""
        record = Journal.read(self._directory)
        if record.retention and not record.is_live(self._directory):
            checkpoints, _ = manifest.list_checkpoints(self._directory)
            scores = Scores(self._directory, record, record.objective)
            before, launches = scores.listed, {each.step: each.launch for each in checkpoints}
            if (listed := scores.list_best(launches, record.retention.keep_best)) != before:
                best.write(self._directory, listed, writer=".evaluator")

    def _is_over(self, record: Journal) -> bool:
        """A trainer that holds the lock of a finished run is about to extend it."""
        return record.has_ended and not record.is_live(self._directory)

    def _score_test_splits(self, record: Journal) -> None:
        if self._tester:
            limits = self._directory, record.objective, self._stop.is_requested
            scores = testing.score_the_best(self._tester, *limits)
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

    def _drop_stale_scores(self, record: Journal) -> None:
        """A trainer that resumed from an earlier step will save other weights at later ones."""
        if len(record.launches) != self._launches_seen:
            self._list_best()  # While a split's folder that was lost is still seen to be.
            self._open_logs.close()
            logs = split_log.opened(
                self._directory,
                self._scorer.writers,
                lambda row: record.still_stands(row.step, row.launch),
            )
            self._logs = self._open_logs.enter_context(logs)
            self._launches_seen, self._passed_over = len(record.launches), -1

    def _score(self, step: int) -> None:
        checkpoint = _try_loading(self._scorer, self._directory, step)
        if checkpoint is None:
            self._passed_over = step
            return
        limits = self._settings.eval_steps, self._stop.is_requested
        evaluators = self._scorer.evaluators
        _announced(
            self._scorer, score_and_record(evaluators, self._logs, step, *limits, checkpoint.launch)
        )


def _try_loading(scorer: Scorer, directory: str, step: int) -> manifest.Checkpoint | None:
    try:
        checkpoint = manifest.read_checkpoint(directory, step)
        tensors.verify(checkpoint)
        scorer.load([checkpoint])
    except (DamagedCheckpoint, FileNotFoundError, tf.errors.NotFoundError) as error:
        is_there = step in manifest.committed_steps(directory)
        _log.warning("Passing over ckpt-%d: %s.", step, error if is_there else "it was pruned")
        return None
    return checkpoint


def _announced(scorer: Scorer, results: Iterable[tuple[str, Row]]) -> dict[str, float]:
    scores: dict[str, float] = {}
    for split, row in results:
        scores |= (named := {f"{split}/{name}": value for name, value in row.metrics.items()})
        _log.info("%s  %s", scorer.title, describe_metrics(named))
    return scores
