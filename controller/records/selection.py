"""Finds the checkpoint that a user means by best, latest or a step."""

import logging

from controller.checkpoints import manifest, tensors
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import ConfigError, DamagedCheckpoint
from controller.policy.objective import Objective
from controller.records.journal import Journal
from controller.records.scores import Scores
from controller.support import files
from controller.support.messages import some

_log = logging.getLogger("epicycle")


def select(directory: str, wanted: str | None, objective: Objective | None) -> Checkpoint:
    """Returns a verified checkpoint. None wants the best if any has a score, else the latest."""
    steps = manifest.committed_steps(directory)
    if not steps:
        raise ConfigError(f"{directory} has no checkpoint.")
    if wanted in (None, "best"):
        scores = Scores(directory, Journal.read(directory), objective)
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
    if wanted in (None, "latest"):
        store = CheckpointStore(directory)
        if newest := store.newest_whole():
            store.warn_of_damage()
            return newest
    if int(str(wanted)) not in steps:
        shown = ", ".join(map(str, steps[-20:]))
        raise ConfigError(f"{directory} has no checkpoint at step {wanted}. It has {shown}.")
    return _verified(directory, int(str(wanted)))


def at_path(directory: str, step: str | None) -> Checkpoint:
    """In another run, by that run's own measure of best."""
    directory = files.checkpoint_directory(directory)
    return select(directory, step, Journal.read(directory).objective)


def _verified(directory: str, step: int) -> Checkpoint:
    try:
        tensors.verify(checkpoint := manifest.read_checkpoint(directory, step))
    except DamagedCheckpoint as damage:
        prefix = manifest.prefix_of(directory, step)
        raise DamagedCheckpoint(f"{prefix} is damaged: {damage.message}.") from damage
    return checkpoint
