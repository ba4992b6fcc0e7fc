"""Suggests settings for an experiment, before it is trained."""

from typing import TYPE_CHECKING

from controller.api.arguments import require_experiment
from controller.config.config_source import ConfigSource
from controller.display.console import printing_messages
from controller.support import checks

if TYPE_CHECKING:
    from controller.experiment import Experiment
    from controller.jobs.tune.tuning import Tuning


def tune(
    experiment: "Experiment | ConfigSource", *, max_memory_gb: float | None = None
) -> "Tuning":
    """Suggests a learning rate, a microbatch, and whether to use XLA and bfloat16.

    Its trials run in other processes. It writes nothing, and leaves the experiment as it is.

    Args:
      max_memory_gb: The most memory that a trial may take. It is never more than 80% of what is
        free.
    """
    max_memory_gb = checks.optional_positive("max_memory_gb", max_memory_gb)
    if not isinstance(experiment, ConfigSource):  # The command line passes one of those.
        experiment = require_experiment(experiment)
    from controller.jobs.tune import recipe, tuning

    with printing_messages():
        return tuning.tune(recipe.of(experiment), max_memory_gb)
