"""Decides which kernels a step uses: from the model and the processor, never from a timing."""

import contextlib
import enum
import logging
import os
from collections.abc import Iterable, Iterator

import numpy as np

from controller.cluster import devices
from controller.compat import functions_private
from controller.engine.kernels import batch_norm, updates
from controller.types import Optimizer

_log = logging.getLogger("epicycle")


class Kernels(enum.StrEnum):
    """The kernels of a step. Each kind gives its own last bits, so a run keeps its first."""

    STOCK = "stock"  # Whatever Keras and TensorFlow do by themselves.
    FUSED = "fused"
    ONEDNN = "oneDNN"  # The fused ones, and oneDNN's convolutions and matrix products.


def quickest() -> Kernels:
    """Returns the quickest kernels that this process can use."""
    is_turned_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    return Kernels.ONEDNN if _can_use_onednn() and not is_turned_off else Kernels.FUSED


def going_on(began_with: Kernels) -> Kernels:
    """Returns the kernels that a run `began_with`, as far as this process has them."""
    is_out_of_reach = began_with is Kernels.ONEDNN and not _can_use_onednn()
    return Kernels.FUSED if is_out_of_reach else began_with


def warn_if_onednn_switched(was_on: bool) -> None:
    """Warns if TensorFlow's own use of oneDNN, which its import fixes, is not as the run began."""
    if functions_private.is_onednn_on() != was_on:
        _log.warning(
            "This run began with TensorFlow's oneDNN switched %s, so the last bits of its weights "
            "may differ from an unbroken run's. To keep them, set TF_ENABLE_ONEDNN_OPTS=%d.",
            "on" if was_on else "off",
            was_on,
        )


@contextlib.contextmanager
def tracing_with(kernels: Kernels, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Has a training step that is traced in the block use any fused ops of these kernels."""
    with contextlib.ExitStack() as patches:
        if kernels is not Kernels.STOCK:
            patches.enter_context(updates.fusing(optimizers))
        if kernels is not Kernels.STOCK and devices.is_on_cpu():  # A GPU leaves it to XLA.
            patches.enter_context(batch_norm.fusing())
        yield


def _can_use_onednn() -> bool:
    """Returns whether steps run on a processor with AVX2, below which oneDNN has few kernels."""
    extensions = np.show_config("dicts")["SIMD Extensions"]
    features = {*extensions.get("baseline", []), *extensions.get("found", [])}
    has_avx2 = not features.isdisjoint({"AVX2", "X86_V3"})
    return devices.is_on_cpu() and has_avx2 and functions_private.has_onednn_kernel("Conv2D")
