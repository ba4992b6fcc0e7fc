"""Reads the run.json of formats 1 and 2."""

from controller.types import Json


def upgraded(content: dict[str, Json]) -> dict[str, Json]:
    """Returns the journal with the keys that its format lacks and that have no fixed default."""
    # Formats 1 and 2 say that a run diverged only in the words of its reason.
    has_diverged = str(content.get("reason")).startswith("Training diverged")
    return {"has_diverged": has_diverged, "earlier_objectives": []} | content


def in_place_of_a_copy(eval_splits: list[str]) -> dict[str, Json]:
    """Returns a stand-in for the copy of the journal, which a checkpoint of format 1 lacks."""
    unknown = dict.fromkeys(["train_steps", "objective", "retention", "stop", "config"])
    return unknown | {"eval_splits": eval_splits, "launches": [], "earlier_objectives": []}
