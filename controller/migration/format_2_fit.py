"""Completes what a checkpoint of format 2 records of a call of `controller.fit`."""

from collections.abc import Mapping

from controller.policy.epochs import Epochs
from controller.types import Json


def completed(record: Mapping[str, Json], epochs: Epochs) -> dict[str, Json]:
    """Returns the record with the keys that format 2 lacks. A later format's is left as it is.

    Format 2 tells where a call began only through its `epochs`, and does not tell where the call
    came in its script.
    """
    defaults = {"initial_epoch": epochs.first, "began_at": epochs.first_step, "turn": {}}
    return {**defaults, **record}


def upgraded_trainer_state(content: dict[str, Json]) -> dict[str, Json]:
    """Adds whether the run can be replayed, which format 2 shows only by a record of its call."""
    return {"can_be_replayed": "fit" not in content} | content
