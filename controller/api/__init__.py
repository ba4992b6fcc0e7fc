"""What Python programs call, and the command line too. It imports TensorFlow only when needed."""

from controller.api.fitting import fit
from controller.api.jobs import evaluate_continuously, plan
from controller.api.run import Run
from controller.api.training import load_experiment, train
from controller.config.recipe import Recipe
from controller.records.status import gather as status

__all__ = [
    "Recipe",
    "Run",
    "evaluate_continuously",
    "fit",
    "load_experiment",
    "plan",
    "status",
    "train",
]
