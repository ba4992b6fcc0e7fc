"""Turns `Experiment.strategy` into replicas. It must run before TensorFlow's first op."""

import json
import logging
import os
from typing import Any

import tensorflow as tf

from controller.cluster.heartbeat import Heartbeat
from controller.cluster.replicas import Replicas
from controller.cluster.workers import Workers
from controller.errors import ConfigError
from controller.support import checks, native_logs

_log = logging.getLogger("epicycle")

_NAMES = ("auto", "default", "mirrored", "multi_worker", "tpu")
_STRATEGY, _VIRTUAL_CPUS = "Experiment.strategy", "Experiment.num_virtual_cpus"
_TOO_LATE = (
    "TensorFlow has already started, so it cannot be set up for {}. Do not make tensors or "
    "variables before training, as when a module is imported: make them in the Task."
)


def check(strategy: Any, num_virtual_cpus: Any, timeout_secs: Any) -> None:
    checks.number("Experiment.worker_timeout_secs", timeout_secs, positive=True)
    checks.optional_integer(_VIRTUAL_CPUS, num_virtual_cpus)
    if not isinstance(strategy, tf.distribute.Strategy):
        checks.choice(_STRATEGY, strategy, _NAMES)


def _split_cpu(num_virtual_cpus: Any) -> list[str]:
    """Returns the names of the virtual devices."""
    count = checks.optional_integer(_VIRTUAL_CPUS, num_virtual_cpus) or 0
    if count > 1:
        (cpu, *_) = tf.config.list_physical_devices("CPU")
        if len(tf.config.get_logical_device_configuration(cpu) or ()) < count:
            try:
                parts = [tf.config.LogicalDeviceConfiguration()] * count
                tf.config.set_logical_device_configuration(cpu, parts)
            except RuntimeError as error:
                raise ConfigError(
                    _TOO_LATE.format("virtual CPUs"), setting=_VIRTUAL_CPUS
                ) from error
    return [f"/cpu:{number}" for number in range(count)]


def start(choice: Any, num_virtual_cpus: Any, timeout_secs: Any) -> Replicas:
    check(choice, num_virtual_cpus, timeout_secs)
    virtual_cpus = _split_cpu(num_virtual_cpus)
    if choice == "auto":
        choice = _fitting(virtual_cpus)
    if len(virtual_cpus) > 1 and isinstance(choice, str) and choice != "mirrored":
        raise ConfigError(
            f"{_VIRTUAL_CPUS} needs the strategy 'mirrored', not {choice!r}.", setting=_VIRTUAL_CPUS
        )
    strategy = _named(choice, virtual_cpus) if isinstance(choice, str) else choice
    workers = Workers.of(strategy)
    heartbeat = Heartbeat(workers, timeout_secs) if workers.count > 1 else None
    replicas = Replicas(strategy, workers, heartbeat)
    if replicas.count > 1:
        among = f", as worker {workers.index} of {workers.count}" if workers.count > 1 else ""
        _log.info("Training on %d replicas%s.", replicas.count, among)
    return replicas


def _fitting(virtual_cpus: list[str]) -> str:
    if "TF_CONFIG" in os.environ and _cluster_size() > 1:
        return "multi_worker"
    devices = virtual_cpus or tf.config.list_physical_devices("GPU")
    return "mirrored" if len(devices) > 1 else "default"


def _named(name: str, virtual_cpus: list[str]) -> tf.distribute.Strategy:
    if name == "default":
        return tf.distribute.get_strategy()
    if name == "mirrored":
        # The usual NCCL has no CPU kernels.
        to_one_device = tf.distribute.ReductionToOneDevice() if virtual_cpus else None
        return tf.distribute.MirroredStrategy(virtual_cpus or None, to_one_device)
    if name == "tpu":
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(os.getenv("TPU_NAME", "local"))
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    _log.info("Waiting for all %d workers of TF_CONFIG.", _cluster_size())
    try:
        with native_logs.held_back():
            return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise ConfigError(_TOO_LATE.format(f"workers ({error})"), setting=_STRATEGY) from error


def _cluster_size() -> int:
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(text)
        if not config and "TF_CONFIG" in os.environ:
            return 1
        cluster, task = config["cluster"], config["task"]
        is_listed = task["index"] in range(len(cluster[task["type"]]))
        is_whole = is_listed and all(isinstance(each, list) for each in cluster.values())
    except (ValueError, KeyError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise ConfigError(
            f"TF_CONFIG must list this process among the workers, but it is {text!r}. For example: "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        )
    if others := sorted({*cluster, task["type"]} - {"chief", "worker"}):
        raise ConfigError(
            f"TF_CONFIG may have only 'chief' and 'worker' tasks, not {others[0]!r}. For a "
            "separate evaluator, run --mode=continuous_eval outside the cluster."
        )
    return sum(map(len, cluster.values()))
