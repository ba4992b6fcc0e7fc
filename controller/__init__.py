"""Epicycle is a training controller for TensorFlow, built on Orbit and configured with gin.

`__init__.pyi` lists the public names. Each layer below imports only from those after it.

- Entry points: `cli`, `keras_fit`, and `api`, which has `train` and `Run`.
- Jobs: `sweeps`, `interop`, and `jobs`, which has the modes. `config` reads gin files into an
  `experiment`, which wires a Task to the engine. `display` shows progress.
- The `loop` decides when to save, summarise and evaluate. The `engine` runs the steps.
- What users subclass and bind: `task`, `hooks`, `runners` and `solver`.
- Storage and devices: `records`, `migration`, `fingerprints`, `checkpoints`, `data` and `cluster`.
- Foundations: `policy`, `compat`, `support`, `errors` and `types`.
"""

import importlib
import os
import sys

import lazy_loader

from controller.support import garbage as _garbage

__version__ = "0.3.0"

# Names load on first use, so that --help and --mode=status never wait for TensorFlow.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _garbage.collection_paused()(_load)

# Without this, a trainer would take all of a GPU's memory and leave an evaluator none. TensorFlow
# reads it at the first op.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

if hasattr(sys, "ps1"):  # At a prompt or in a notebook, a class may be defined again.
    importlib.import_module("gin").enter_interactive_mode()
