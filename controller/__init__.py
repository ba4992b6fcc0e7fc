"""Epicycle: a training controller for TensorFlow."""

import importlib
import os
import sys

import lazy_loader

__version__ = "0.3.0"

# Names load on first use, so that --help and --mode=status never wait for TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Or a trainer would take the whole card, and leave an evaluator none. It is read at the first op.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

if hasattr(sys, "ps1"):  # At a prompt or in a notebook, a class may be defined again.
    importlib.import_module("gin").enter_interactive_mode()
