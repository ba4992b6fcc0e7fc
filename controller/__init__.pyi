# The public names. __init__.py reads them from here.
from . import data as data
from .api import Run as Run
from .api import load_experiment as load_experiment
from .api import train as train
from .api import tune as tune
from .checkpoints.standalone import load_latest_checkpoint as load_latest_checkpoint
from .checkpoints.standalone import save_checkpoint as save_checkpoint
from .errors import ConfigError as ConfigError
from .errors import RunError as RunError
from .experiment import Experiment as Experiment
from .hooks.action import ActionHook as ActionHook
from .hooks.base import Hook as Hook
from .hooks.base import State as State
from .hooks.checkpoint import CheckpointHook as CheckpointHook
from .hooks.early_stopping import EarlyStoppingHook as EarlyStoppingHook
from .hooks.evaluation import EvalHook as EvalHook
from .hooks.mlflow import MLflowHook as MLflowHook
from .hooks.plateau import PlateauHook as PlateauHook
from .hooks.profile import ProfileHook as ProfileHook
from .hooks.summary import SummaryHook as SummaryHook
from .interop.garden import GardenTask as GardenTask
from .interop.orbit_controller import OrbitController as OrbitController
from .jobs.export.trained_weights import load_trained_weights as load_trained_weights
from .keras_fit.fitting import fit as fit
from .keras_fit.keras_task import KerasTask as KerasTask
from .loop.controller import Controller as Controller
from .solver.comparisons import Comparison as Comparison
from .solver.solver import Solver as Solver
from .solver.weighted import Weighted as Weighted
from .task import InputContext as InputContext
from .task import Task as Task

__version__: str
