"""Rebuilds the checkpoint of any past step."""

import dataclasses
import logging
import tempfile

from controller.checkpoints import manifest, store
from controller.errors import ConfigError
from controller.jobs import destination
from controller.jobs.replayer import replaying
from controller.jobs.run_history import RunHistory
from controller.records import replays
from controller.records.logs.metrics import Row
from controller.records.ranking.scores import Scores

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Replay:
    """A checkpoint that a replay has rebuilt.

    Attributes:
      checkpoint: Its prefix.
      is_proven: Whether a digest shows that it has the run's own bits.
    """

    step: int
    checkpoint: str
    is_proven: bool


def replay(history: RunHistory, wanted: str) -> Replay:
    """Rebuilds the `wanted` step, which may be "best" for the best that was ever scored."""
    step = _best_step(history) if wanted == "best" else int(wanted)
    history.require_reached(step)
    # Hooks run after a summary, so only a later digest shows what they did at this step.
    proof_step = history.next_digest_step(step + 1) or history.next_digest_step(step)
    folder = replays.folder(history.directory, step)
    with (
        destination.replacing_folder(folder, history.directory) as draft,
        tempfile.TemporaryDirectory(prefix="epicycle-replay-") as unchecked,
        replaying(history, not_after=step - 1, end=proof_step or step) as replayer,
    ):
        replayer.advance(step)
        checkpoint = replayer.save(unchecked, is_proven=proof_step is not None)
        replayer.advance(proof_step or step)  # This raises if the replay differs from the run.
        store.copy(checkpoint, draft, checkpoint.read_state())
    verdict = _verdict(proof_step, replayer.checked)
    prefix = manifest.prefix_of(folder, step)
    _log.info("Rebuilt step %s as %s.\nIt is %s.", f"{step:,}", prefix, verdict)
    _log.info("Pass --checkpoint=%d to eval, export, predict or --fork_from.", step)
    return Replay(step, checkpoint=prefix, is_proven=proof_step is not None)


def _best_step(history: RunHistory) -> int:
    scores = Scores(history.directory, history.record, history.record.objective, history.steps)
    ranked = scores.rank(scores.history)
    if not ranked:
        raise ConfigError(f"{history.directory} has no scores, so no step is best.")
    return ranked[0]


def _verdict(proof_step: int | None, last_checked: Row | None) -> str:
    """Says whether the replay is proven exact, in words that follow "It is"."""
    if proof_step is not None:
        return f"proven exact: the weights have the recorded digest at step {proof_step:,}"
    if last_checked and not last_checked.digest:
        agreed = f"Its losses agree up to step {last_checked.step:,}"
        return f"not proven exact: it has no digests. {agreed}"
    return "not proven exact: the run has no digest at that step or later"
