"""Finds the checkpoint that a user means by best, latest or a step."""

import logging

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
    return [
        step for step in manifest.committed_steps(directory) if within is None or step in within
    ]


def select(
    directory: str, wanted: str | None, objective: Objective | None, within: range | None = None
) -> Checkpoint:
    """Returns a verified checkpoint. None wants the best if any has a score, else the latest."""
    steps = steps_within(directory, within)
    if wanted not in (None, "best", "latest"):
        return _of_step(directory, int(str(wanted)))
    if not steps:
        raise ConfigError(f"{directory} has no checkpoint.")
    if wanted in (None, "best"):
        scores = Scores(directory, Journal.read(directory), objective, within)
        ranked = scores.rank(steps)
        if unknown := scores.maybe_best(steps):
            which = some(list(map(str, unknown)), "checkpoint")
            loss = f"The scores of {which} in {directory} are lost"
            if not ranked:
                raise ConfigError(
                    f"{loss}, so the best is not known. Score them with --mode=eval "
                    "--checkpoint=all, and pass the step that you want as --checkpoint."
                )
            _log.warning("%s, and one may be better than ckpt-%d.", loss, ranked[0])
        if ranked:
            return _verified(directory, ranked[0])
        if wanted == "best":
            raise ConfigError(
                f"No checkpoint in {directory} has a score, so none is best. Run "
                "--mode=continuous_eval first, or pass --checkpoint=latest."
            )
        _log.info("No checkpoint in %s has a score, so the latest is used.", directory)
    if within is not None:
        return _verified(directory, steps[-1])
    store = CheckpointStore(directory)
    if not (newest := store.newest_whole()):
        raise ConfigError(f"{directory} has no checkpoint.")
    store.warn_of_damage()
    return newest


def _of_step(directory: str, step: int) -> Checkpoint:
    replays.require_step(directory, step)
    if step in manifest.committed_steps(directory):
        return _verified(directory, step)
    checkpoint = _verified(replays.folder(directory, step), step)
    if not replays.is_proven(checkpoint):
        _log.warning("%s is a replay that is not proven exact.", checkpoint.prefix)
    return checkpoint


def select_all(
    directory: str, wanted: str | None, objective: Objective | None, within: range | None = None
) -> list[Checkpoint]:
    """Also takes "best:3" and "latest:3". Returns them oldest first."""
    kind, _, number = (wanted or "").partition(":")
    first = select(directory, kind or None, objective, within)
    if (count := int(number or 1)) == 1:
        return [first]
    steps = [step for step in reversed(steps_within(directory, within)) if step <= first.step]
    remedy = "max_to_keep"
    if kind == "best":
        scores, remedy = Scores(directory, Journal.read(directory), objective, within), "keep_best"
        steps = scores.rank(manifest.committed_steps(directory))
        gone = [str(step) for step in scores.rank(scores.history)[:count] if step not in steps]
        if gone and len(steps) >= count:
            _log.warning(
                "The best %d include %s that did not stay, so the next best stand in. To keep "
                "them, train with CheckpointHook.keep_best = %d.",
                *(count, some(gone, "step"), count),
            )
    elif (rules := Journal.read(directory).retention) and len(steps) >= count > (
        rules.max_to_keep or count
    ):
        _log.warning(
            "CheckpointHook.max_to_keep is %d, so the latest %d include older checkpoints that "
            "stayed for other reasons.",
            *(rules.max_to_keep, count),
        )
    if len(steps) < count:
        raise ConfigError(
            f"--checkpoint={wanted} needs {count} checkpoints{' with a score' * (kind == 'best')}, "
            f"and {directory} has {len(steps)}. Ask for fewer, or train with a higher "
            f"CheckpointHook.{remedy}."
        )
    return [first if n == first.step else _verified(directory, n) for n in sorted(steps[:count])]


def best_or_latest(directory: str, objective: Objective | None) -> Checkpoint:
    steps = manifest.committed_steps(directory)
    ranked = Scores(directory, Journal.read(directory), objective).rank(steps)
    return _verified(directory, ranked[0] if ranked else steps[-1])


def at_path(directory: str, step: str | None) -> Checkpoint:
    """In another run, by that run's own measure of best."""
    directory = files.checkpoint_directory(directory)
    return select(directory, step, None if step else Journal.read(directory).objective)


def _verified(directory: str, step: int) -> Checkpoint:
    try:
        tensors.verify(checkpoint := manifest.read_checkpoint(directory, step))
    except DamagedCheckpoint as damage:
        prefix = manifest.prefix_of(directory, step)
        raise DamagedCheckpoint(f"{prefix} is damaged: {damage.message}.") from damage
    return checkpoint
