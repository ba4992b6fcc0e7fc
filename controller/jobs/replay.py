"""Rebuilds the checkpoint of any past step."""

import dataclasses
import logging
import tempfile

from controller.checkpoints import manifest, store
from controller.errors import ConfigError
from controller.jobs import destination
from controller.jobs.replayer import RunHistory, replaying
from controller.records import replays
from controller.records.ranking.scores import Scores

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Replay:
    step: int
    checkpoint: str  # Its prefix.
    is_proven: bool  # Whether a digest shows that it has the run's own bits.


def replay(past: RunHistory, wanted: str) -> Replay:
    """`wanted` is a step, or "best" for the best that was ever scored."""
    step = _best_step(past) if wanted == "best" else int(wanted)
    past.require_reached(step)
    # Hooks run after a summary, so only a later digest shows what they did at this step.
    proof = past.proof_of(step + 1) or past.proof_of(step)
    folder = replays.folder(past.directory, step)
    with (
        destination.replacing_folder(folder, past.directory) as draft,
        tempfile.TemporaryDirectory(prefix="epicycle-replay-") as unchecked,
        replaying(past, step - 1, proof or step) as replayer,
    ):
        replayer.advance(step)
        checkpoint = replayer.save(unchecked, is_proven=proof is not None)
        replayer.advance(proof or step)
        store.copy(checkpoint, draft, checkpoint.read_state())
    if proof is not None:
        verdict = f"proven exact: the weights have the recorded digest at step {proof:,}"
    elif (row := replayer.checked) and not row.digest:
        verdict = f"not proven exact: it has no digests. Its losses agree up to step {row.step:,}"
    else:
        verdict = "not proven exact: the run has no digest at that step or later"
    prefix = manifest.prefix_of(folder, step)
    _log.info("Rebuilt step %s as %s.\nIt is %s.", f"{step:,}", prefix, verdict)
    _log.info("Pass --checkpoint=%d to eval, export, predict or --fork_from.", step)
    return Replay(step, prefix, proof is not None)


def _best_step(past: RunHistory) -> int:
    scores = Scores(past.directory, past.record, past.record.objective)
    if not (ranked := scores.rank(scores.history)):
        raise ConfigError(f"{past.directory} has no scores, so no step is best.")
    return ranked[0]
