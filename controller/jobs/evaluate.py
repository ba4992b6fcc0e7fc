"""Scores saved checkpoints once, into a folder of their own."""

import logging
from collections.abc import Callable, Iterable

import tensorflow as tf

from controller.checkpoints import manifest, tensors
from controller.engine.evaluation.scorer import Scorer
from controller.errors import DamagedCheckpoint
from controller.experiment import Experiment
from controller.jobs import destination
from controller.loop.scoring import score_and_record
from controller.records import config
from controller.records.acceptance import Acceptance
from controller.records.config import Config
from controller.records.logs import split_log
from controller.records.logs.metrics import Row
from controller.records.ranking import selection
from controller.support.messages import describe_metrics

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
    """Scores the `wanted` checkpoint, or "all" of them, and returns the scores by step.

    The scores go to a new folder, so they have no say in which checkpoint is the best.

    Args:
      choose: Returns the checkpoints that a name such as "best" stands for.
      within: The steps that "all" covers, if not every one.
      read_config: Returns the config to store beside the scores, once the model is built.
      split: A split to score whole, in place of the evaluation splits.
    """
    if output:
        destination.require_empty(output)
    scorer = experiment.build_scorer(split, acceptance)
    scorer.try_out()
    # The checkpoints are chosen only now, after the slow part, since a live trainer prunes.
    all_steps = selection.steps_within(directory, within) if wanted == "all" else []
    chosen = choose("latest" if all_steps else wanted)
    scorer.load(chosen)  # A misfit shows before anything is written.
    folder = destination.for_scores(directory, output)
    with destination.suggesting_output(output):
        config.write_text(folder, read_config().text())

    eval_steps = None if split else experiment.hooks.evaluation.eval_steps
    # The split that the user names may be a path, which cannot name a folder as it is.
    subfolders = {name: destination.name_for(name) if split else name for name in scorer.writers}
    writers = {subfolders[name]: writer for name, writer in scorer.writers.items()}
    scores = {}
    with split_log.opened(folder, writers, keep=lambda row: True) as by_subfolder:
        logs = {name: by_subfolder[subfolder] for name, subfolder in subfolders.items()}
        for step in all_steps or [chosen[-1].step]:
            if all_steps and not try_loading(scorer, directory, step):
                continue
            rows = score_and_record(scorer.evaluators, logs, step, eval_steps)
            scores[step] = announce_scores(scorer, rows)
    _log.info("The scores are in %s.", folder)
    return scores


def try_loading(scorer: Scorer, directory: str, step: int) -> manifest.Checkpoint | None:
    """Loads and returns the checkpoint of `step`, or warns that it is damaged or has gone."""
    try:
        checkpoint = manifest.read_checkpoint(directory, step)
        tensors.verify(checkpoint)
        scorer.load([checkpoint])
    except (DamagedCheckpoint, FileNotFoundError, tf.errors.NotFoundError) as error:
        is_there = step in manifest.committed_steps(directory)
        _log.warning("Passing over ckpt-%d: %s.", step, error if is_there else "it was pruned")
        return None
    return checkpoint


def announce_scores(scorer: Scorer, rows: Iterable[tuple[str, Row]]) -> dict[str, float]:
    """Logs each split's scores as they come, and returns them all as `<split>/<name>`."""
    scores: dict[str, float] = {}
    for split, row in rows:
        named = {f"{split}/{name}": value for name, value in row.metrics.items()}
        _log.info("%s  %s", scorer.title, describe_metrics(named))
        scores |= named
    return scores
