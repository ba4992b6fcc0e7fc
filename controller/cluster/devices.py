"""This process's devices: which there are, and what a launch says about them."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

_log = logging.getLogger("epicycle")

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"


def gpus() -> list[str]:
    """Without starting TensorFlow."""
    cards = tf.config.get_visible_devices("GPU")
    count = sum(len(tf.config.get_logical_device_configuration(each) or [each]) for each in cards)
    return [f"/gpu:{number}" for number in range(count)]


def split_cpu(count: int) -> bool:
    """Returns whether there are that many CPU devices. Once TensorFlow has started, they stay."""
    (cpu, *_) = tf.config.list_physical_devices("CPU")
    if len(tf.config.get_logical_device_configuration(cpu) or [cpu]) >= count:
        return True
    try:
        parts = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(cpu, parts)
    except RuntimeError:
        return False
    return True


def virtual_cpus(count: int) -> list[str]:
    return [f"/cpu:{number}" for number in range(count)]


def kind_of(device: str) -> str:
    """Such as "GPU"."""
    return tf.DeviceSpec.from_string(device).device_type


def short_name(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index}"


def is_host(device: str) -> bool:
    return short_name(device) == "CPU:0"


def announce(devices: Sequence[str], doing: str = "Using") -> None:
    cards = tf.config.get_visible_devices("GPU") if kind_of(devices[0]) == "GPU" else []
    models = {tf.config.experimental.get_device_details(each).get("device_name") for each in cards}
    known = f" ({', '.join(names)})" if (names := sorted(filter(None, models))) else ""
    _log.info("%s %s%s.", doing, ", ".join(map(short_name, devices)), known)
    # TensorFlow's own warning is among the many lines that a launch hides.
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not (is_hidden or tf.config.list_physical_devices("GPU")) and _has_nvidia_card():
        _log.warning(
            "This machine has an NVIDIA GPU that TensorFlow cannot use, so the CPU does the work. "
            "Install CUDA's libraries with Epicycle's `gpu` extra, check that nvidia-smi shows the "
            "card, or see TensorFlow's reason with --show_tf_logs. If the CPU is what you want, "
            "set CUDA_VISIBLE_DEVICES=-1."
        )


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().startswith(_NVIDIA)
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CONTROLLER)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
