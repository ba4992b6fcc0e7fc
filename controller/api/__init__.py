"""What Python programs call, and the command line too. It imports TensorFlow only when needed."""

from controller.api.jobs import evaluate_continuously, plan, sweep
from controller.api.run import Run
from controller.api.training import load_experiment, train
from controller.config.config_source import ConfigSource
from controller.jobs.export import formats
from controller.records.comparison import gather as compare
from controller.records.status import gather as status

EXPORT_FORMATS = tuple(formats.FORMATS)  # The default comes first.

__all__ = [
    "EXPORT_FORMATS",
    "ConfigSource",
    "Run",
    "compare",
    "evaluate_continuously",
    "load_experiment",
    "plan",
    "status",
    "sweep",
    "train",
]
