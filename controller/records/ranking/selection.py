"""Finds the checkpoint that a user means by best, latest or a step."""

import logging
from collections.abc import Sequence

from controller.checkpoints import manifest, tensors
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import ConfigError, DamagedCheckpoint
from controller.policy.objective import Objective
from controller.records import replays
from controller.records.journal import Journal
from controller.records.ranking.scores import Scores
from controller.support import files
from controller.support.messages import some

_log = logging.getLogger("epicycle")


def steps_within(directory: str, within: range | None) -> list[int]:
    """Returns the steps of the checkpoints in that range, or with None of them all."""
    steps = manifest.committed_steps(directory)
    return steps if within is None else [step for step in steps if step in within]


def select(
    directory: str, wanted: str | None, objective: Objective | None, within: range | None = None
) -> Checkpoint:
    """Returns a verified checkpoint.

    Args:
      wanted: "best", "latest" or a step. None means the best if any has a score, else the latest.
      within: The steps that the best and the latest are chosen from, if not from all.
    """
    steps = steps_within(directory, within)
    if wanted not in (None, "best", "latest"):
        return _of_step(directory, int(str(wanted)))
    if not steps:
        raise ConfigError(f"{directory} has no checkpoint.")
    if wanted in (None, "best"):
        scores = Scores(directory, Journal.read(directory), objective, within)
        best_step = _best_step(directory, scores, steps)
        if best_step is not None:
            return _verified(directory, best_step)
        if wanted == "best":
            raise ConfigError(
                f"No checkpoint in {directory} has a score, so none is best. Run "
                "--mode=continuous_eval first, or pass --checkpoint=latest."
            )
        _log.info("No checkpoint in %s has a score, so the latest is used.", directory)
    if within is not None:
        return _verified(directory, steps[-1])
    return _newest_whole(directory)


def select_all(
    directory: str, wanted: str | None, objective: Objective | None, within: range | None = None
) -> list[Checkpoint]:
    """Selects as `select` does, and also takes "best:3" and "latest:3". The oldest comes first."""
    kind, _, number = (wanted or "").partition(":")
    first = select(directory, kind or None, objective, within)
    count = int(number or 1)
    if count == 1:
        return [first]
    if kind == "best":
        steps = _best_first(directory, objective, within, count)
        needed = "checkpoints with a score"
        setting = "keep_best"
    else:
        steps = _latest_first(directory, first.step, within, count)
        needed = "checkpoints"
        setting = "max_to_keep"
    if len(steps) < count:
        raise ConfigError(
            f"--checkpoint={wanted} needs {count} {needed}, and {directory} has {len(steps)}. "
            f"Ask for fewer, or train with a higher CheckpointHook.{setting}."
        )
    return [
        first if step == first.step else _verified(directory, step)
        for step in sorted(steps[:count])
    ]


def best_or_latest(directory: str, objective: Objective | None) -> Checkpoint:
    """Returns the best checkpoint, or with no message the latest if none has a score."""
    steps = manifest.committed_steps(directory)
    ranked = Scores(directory, Journal.read(directory), objective).rank(steps)
    return _verified(directory, ranked[0] if ranked else steps[-1])


def at_path(directory: str, step: str | None) -> Checkpoint:
    """Selects a checkpoint of another run, by that run's own measure of best."""
    directory = files.checkpoint_directory(directory)
    objective = None if step else Journal.read(directory).objective
    return select(directory, step, objective)


def _best_step(directory: str, scores: Scores, steps: Sequence[int]) -> int | None:
    """Returns the best of `steps` if any has a score, and says so if scores have been lost."""
    ranked = scores.rank(steps)
    if unknown := scores.maybe_best(steps):
        which = some(list(map(str, unknown)), "checkpoint")
        problem = f"The scores of {which} in {directory} are lost"
        if not ranked:
            raise ConfigError(
                f"{problem}, so the best is not known. Score them with --mode=eval "
                "--checkpoint=all, and pass the step that you want as --checkpoint."
            )
        _log.warning("%s, and one may be better than ckpt-%d.", problem, ranked[0])
    return ranked[0] if ranked else None


def _best_first(
    directory: str, objective: Objective | None, within: range | None, count: int
) -> list[int]:
    """Ranks the checkpoints, and warns if one of the best `count` steps has none."""
    scores = Scores(directory, Journal.read(directory), objective, within)
    steps = scores.rank(manifest.committed_steps(directory))
    gone = [str(step) for step in scores.rank(scores.history)[:count] if step not in steps]
    if gone and len(steps) >= count:
        _log.warning(
            "The best %d include %s that did not stay, so the next best stand in. To keep "
            "them, train with CheckpointHook.keep_best = %d.",
            count,
            some(gone, "step"),
            count,
        )
    return steps


def _latest_first(directory: str, latest: int, within: range | None, count: int) -> list[int]:
    """Lists the checkpoints back from `latest`, and warns if the first `count` have gaps."""
    steps = [step for step in reversed(steps_within(directory, within)) if step <= latest]
    retention = Journal.read(directory).retention
    max_to_keep = retention.max_to_keep if retention else None
    if max_to_keep and max_to_keep < count <= len(steps):
        _log.warning(
            "CheckpointHook.max_to_keep is %d, so the latest %d include older checkpoints that "
            "stayed for other reasons.",
            max_to_keep,
            count,
        )
    return steps


def _newest_whole(directory: str) -> Checkpoint:
    store = CheckpointStore(directory)
    newest = store.newest_intact()
    if not newest:
        raise ConfigError(f"{directory} has no checkpoint.")
    store.warn_of_damage()
    return newest


def _of_step(directory: str, step: int) -> Checkpoint:
    """Returns the checkpoint that was saved at `step`, or else its replay."""
    replays.require_step(directory, step)
    if step in manifest.committed_steps(directory):
        return _verified(directory, step)
    checkpoint = _verified(replays.folder(directory, step), step)
    if not replays.is_proven(checkpoint):
        _log.warning("%s is a replay that is not proven exact.", checkpoint.prefix)
    return checkpoint


def _verified(directory: str, step: int) -> Checkpoint:
    try:
        checkpoint = manifest.read_checkpoint(directory, step)
        tensors.verify(checkpoint)
    except DamagedCheckpoint as damage:
        prefix = manifest.prefix_of(directory, step)
        raise DamagedCheckpoint(f"{prefix} is damaged: {damage.message}.") from damage
    return checkpoint
