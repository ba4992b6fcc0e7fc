"""Epicycle: a training controller for TensorFlow."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from controller import data as data
    from controller.api import Run as Run
    from controller.api import load_experiment as load_experiment
    from controller.api import train as train
    from controller.checkpoints.standalone import load_latest_checkpoint as load_latest_checkpoint
    from controller.checkpoints.standalone import save_checkpoint as save_checkpoint
    from controller.errors import ConfigError as ConfigError
    from controller.errors import RunError as RunError
    from controller.experiment import Experiment as Experiment
    from controller.hooks.action import ActionHook as ActionHook
    from controller.hooks.base import Hook as Hook
    from controller.hooks.base import State as State
    from controller.hooks.checkpoint import CheckpointHook as CheckpointHook
    from controller.hooks.early_stopping import EarlyStoppingHook as EarlyStoppingHook
    from controller.hooks.evaluation import EvalHook as EvalHook
    from controller.hooks.profile import ProfileHook as ProfileHook
    from controller.hooks.summary import SummaryHook as SummaryHook
    from controller.interop.garden import GardenTask as GardenTask
    from controller.interop.orbit_controller import OrbitController as OrbitController
    from controller.loop import Controller as Controller
    from controller.solver.comparisons import Comparison as Comparison
    from controller.solver.solver import Solver as Solver
    from controller.solver.weighted import Weighted as Weighted
    from controller.task import InputContext as InputContext
    from controller.task import Task as Task

# Names load on first use, so that --help and --mode=status never wait for TensorFlow.
_HOMES = {
    "ActionHook": "hooks.action",
    "CheckpointHook": "hooks.checkpoint",
    "Comparison": "solver.comparisons",
    "ConfigError": "errors",
    "Controller": "loop",
    "EarlyStoppingHook": "hooks.early_stopping",
    "EvalHook": "hooks.evaluation",
    "Experiment": "experiment",
    "GardenTask": "interop.garden",
    "Hook": "hooks.base",
    "InputContext": "task",
    "OrbitController": "interop.orbit_controller",
    "ProfileHook": "hooks.profile",
    "Run": "api",
    "RunError": "errors",
    "Solver": "solver.solver",
    "State": "hooks.base",
    "SummaryHook": "hooks.summary",
    "Task": "task",
    "Weighted": "solver.weighted",
    "load_experiment": "api",
    "load_latest_checkpoint": "checkpoints.standalone",
    "save_checkpoint": "checkpoints.standalone",
    "train": "api",
}
__all__ = sorted([*_HOMES, "data"])


if hasattr(sys, "ps1"):  # At a prompt or in a notebook, a class may be defined again.
    importlib.import_module("gin").enter_interactive_mode()


def __getattr__(name: str) -> Any:
    if name == "data":
        return importlib.import_module("controller.data")
    if name in _HOMES:
        return getattr(importlib.import_module(f"controller.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'controller' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
