"""Names a run's own files and folders. No split may take one of these names for its folder."""

import enum

# A file with one of these endings shows that its checkpoint was being changed.
CHECKPOINT_MARKERS = (".saving", ".uploading", ".deleting")


class Name(enum.StrEnum):
    """A file or a folder at the top of a run directory."""

    ACCEPTED_CHANGES = "accepted_changes.jsonl"
    BEST = "best.json"
    CALLBACK_LOGS = "callback_logs.json"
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
    """Returns whether a run needs this name for itself. It ignores case, as some disks do."""
    lowered = name.lower()
    # Hidden files are the run's locks and drafts.
    return lowered in set(Name) or lowered.startswith(("ckpt-", "."))
