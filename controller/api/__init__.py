"""What Python programs call, and the command line too.

- `training` has `load_experiment` and `train`, which returns a `Run`.
- `run` has the `Run`, which reads a run directory, and evaluates, exports or replays it.
- `tuning` has `tune`, which suggests settings.
- `jobs` has the modes that only the command line offers.
- `inspections` reads the steps to inspect, and turns the report into a table.
- `arguments` checks what the caller passed to any of these.

Each call checks what it can, and only then imports its module of `controller.jobs`. That is why
some imports are inside functions: they load TensorFlow, which takes seconds.
"""

from controller.api.inspections import parse_steps
from controller.api.jobs import evaluate_continuously, plan, sweep
from controller.api.run import Run, inspection_report
from controller.api.training import load_experiment, train
from controller.api.tuning import tune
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
    "inspection_report",
    "load_experiment",
    "parse_steps",
    "plan",
    "status",
    "sweep",
    "train",
    "tune",
]
