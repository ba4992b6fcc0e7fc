"""The names of a run's own files and folders. No split may take one for its folder."""

import enum


class Name(enum.StrEnum):
    ACCEPTED_CHANGES = "accepted_changes.jsonl"
    BEST = "best.json"
    CONFIG = "config.gin"
    DAMAGED = "damaged"
    EARLIER_CONFIGS = "configs"
    EVALUATIONS = "evaluations"
    EVALUATOR_CLAIM = "evaluator.json"
    EXPORT = "export"
    FITS = "fits"
    JOURNAL = "run.json"
    LATEST_CHECKPOINT = "checkpoint"
    MLFLOW = "mlflow.json"
    POSITIONS = "positions"
    PREDICTIONS = "predictions"
    REPLAYS = "replays"
    TIMELINE = "timeline.jsonl"
    TRAINING_CURVES = "train"


def is_taken(name: str) -> bool:
    """Ignores case, as some file systems do. Hidden files are the run's locks and drafts."""
    return name.lower() in set(Name) or name.lower().startswith(("ckpt-", "."))
