"""Epicycle: a training controller for TensorFlow."""

import importlib
import sys

import lazy_loader

__version__ = "0.2.0"

# Names load on first use, so that --help and --mode=status never wait for TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if hasattr(sys, "ps1"):  # At a prompt or in a notebook, a class may be defined again.
    importlib.import_module("gin").enter_interactive_mode()
