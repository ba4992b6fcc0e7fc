"""What Python programs call, and the command line too. It imports TensorFlow only when needed."""

from controller.api.fitting import fit
from controller.api.jobs import evaluate_continuously, plan, sweep
from controller.api.run import Run
from controller.api.training import load_experiment, train
from controller.config.recipe import Recipe
from controller.records.comparison import gather as compare
from controller.records.status import gather as status

__all__ = [
    "Recipe",
    "Run",
    "compare",
    "evaluate_continuously",
    "fit",
    "load_experiment",
    "plan",
    "status",
    "sweep",
    "train",
]
