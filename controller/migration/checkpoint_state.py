"""Reads the state in the manifest of a checkpoint of any format."""

from controller.checkpoints.manifest import Checkpoint
from controller.migration import names
from controller.types import Json


def upgraded(checkpoint: Checkpoint) -> dict[str, Json]:
    """Returns the checkpoint's state as today's format has it."""
    # Format 1 does not say whether a summary was pending.
    state = {"summary_pending": checkpoint.step > 0} | checkpoint.read_state()
    if checkpoint.format == 1 and "hooks" in state:
        state["hooks"] = names.hook_states_of_format_1(state["hooks"])
    return state
