"""Lists this process's devices, and logs which of them a launch uses."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

_log = logging.getLogger("epicycle")

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CONTROLLER_CLASS = "0x03"


def gpus() -> list[str]:
    """Returns the names of the logical GPUs, without starting TensorFlow."""
    count = sum(_count_logical_devices(card) for card in tf.config.get_visible_devices("GPU"))
    return [f"/gpu:{number}" for number in range(count)]


def has_whole_gpus() -> bool:
    """Returns whether there are GPUs and none is split into logical ones, which NCCL refuses."""
    cards = tf.config.get_visible_devices("GPU")
    return bool(cards) and len(gpus()) == len(cards)


def is_on_cpu() -> bool:
    """Returns whether this process sees no accelerator."""
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def split_cpu(count: int) -> bool:
    """Splits the CPU into `count` devices if it has fewer, and returns whether there are enough.

    Once TensorFlow has started, its devices stay as they are.
    """
    cpu = tf.config.list_physical_devices("CPU")[0]
    if _count_logical_devices(cpu) >= count:
        return True
    try:
        parts = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(cpu, parts)
    except RuntimeError:
        return False
    return True


def virtual_cpus(count: int) -> list[str]:
    """Returns the names of the first `count` CPU devices."""
    return [f"/cpu:{number}" for number in range(count)]


def kind_of(device: str) -> str:
    """Returns a device's type, such as "GPU"."""
    return tf.DeviceSpec.from_string(device).device_type


def short_name(device: str) -> str:
    """Returns a device's name without its job and task, such as "GPU:0"."""
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index}"


def is_host(device: str) -> bool:
    return short_name(device) == "CPU:0"


def announce(devices: Sequence[str], doing: str = "Using") -> None:
    """Logs the devices after the words `doing`, and warns of a GPU that TensorFlow cannot use."""
    models = _gpu_models() if kind_of(devices[0]) == "GPU" else []
    in_brackets = f" ({', '.join(models)})" if models else ""
    _log.info("%s %s%s.", doing, ", ".join(map(short_name, devices)), in_brackets)
    # TensorFlow's own warning is among the many lines that a launch hides.
    if _has_unusable_gpu():
        _log.warning(
            "This machine has an NVIDIA GPU that TensorFlow cannot use, so the CPU does the work. "
            "Install CUDA's libraries with Epicycle's `gpu` extra, check that nvidia-smi shows the "
            "card, or see TensorFlow's reason with --show_tf_logs. If the CPU is what you want, "
            "set CUDA_VISIBLE_DEVICES=-1."
        )


def _count_logical_devices(device: tf.config.PhysicalDevice) -> int:
    parts = tf.config.get_logical_device_configuration(device)
    return len(parts) if parts else 1


def _gpu_models() -> list[str]:
    cards = tf.config.get_visible_devices("GPU")
    models = {tf.config.experimental.get_device_details(card).get("device_name") for card in cards}
    return sorted(model for model in models if model)


def _has_unusable_gpu() -> bool:
    is_hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden_on_purpose or tf.config.list_physical_devices("GPU"):
        return False
    return any(
        vendor.read_text().startswith(_NVIDIA_VENDOR)
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CONTROLLER_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
