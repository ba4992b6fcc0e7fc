"""What a launch's last bits depend on, beyond its config and its data."""

import platform

import keras
import numpy as np
import tensorflow as tf

import controller
from controller.cluster.replicas import Replicas
from controller.compat import functions_private
from controller.engine.training import op_threads
from controller.types import Json


def describe(replicas: Replicas, xla: str | None, kernels: str) -> dict[str, Json]:
    """Returns this launch's versions, hardware, XLA mode and kernels, as reports name them."""
    extensions = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return {
        "Epicycle": controller.__version__,
        "TensorFlow": tf.__version__,
        "Keras": keras.__version__,
        "processor": " ".join([platform.machine(), *extensions[-1:]]),
        "threads": op_threads.count(),
        "device": replicas.kind,
        "replicas": replicas.count,
        "workers": replicas.workers.count,
        "XLA": xla,
        "kernels": kernels,
        "TF_ENABLE_ONEDNN_OPTS": int(functions_private.is_onednn_on()),
    }
