"""The settings of --mode=sweep. Every other mode passes over them."""

import gin

from controller.policy import space as spaces
from controller.support import checks

_DEFAULT_TRIALS = 20


@gin.configurable
class Sweep:
    """Searches for the settings with the best `Experiment.best_metric`.

    Args:
      space: From gin names to a list of choices, or {'low': ..., 'high': ..., 'log': True}.
      trials: How many runs in all. By default the whole grid, or else 20.
      sampler: "tpe", "random" or "grid". `Experiment.seed` seeds it.
      prune: Whether to stop a trial that is behind the median at one of its evaluations.
      storage: A database's URL, in place of a file in the sweep's folder.
    """

    def __init__(
        self,
        space: object = gin.REQUIRED,
        trials: int | None = None,
        sampler: str = "tpe",
        prune: bool = False,
        storage: str | None = None,
    ) -> None:
        self.space = spaces.checked(space)
        self.sampler = checks.choice("Sweep.sampler", sampler, ("tpe", "random", "grid"))
        self.prune = checks.boolean("Sweep.prune", prune)
        self.storage = None if storage is None else checks.text("Sweep.storage", storage)
        grid_size = len(spaces.grid(self.space, 0)) if sampler == "grid" else None
        trials = checks.optional_integer("Sweep.trials", trials) or grid_size or _DEFAULT_TRIALS
        self.trials = min(trials, grid_size) if grid_size else trials
