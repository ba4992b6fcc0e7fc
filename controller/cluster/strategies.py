"""Turns `Experiment.strategy` into replicas. It must run before TensorFlow's first op."""

import logging
import math
import os

import tensorflow as tf

from controller.cluster import cluster_spec, devices, listening, own_address, rendezvous
from controller.cluster.heartbeat import Heartbeat
from controller.cluster.replicas import Replicas
from controller.cluster.workers import Workers
from controller.compat import tf_private
from controller.errors import ConfigError, RunError
from controller.support import checks, native_logs

_log = logging.getLogger("epicycle")

_NAMES = ("auto", "default", "mirrored", "multi_worker", "slurm", "tpu")
_STRATEGY = "Experiment.strategy"
_VIRTUAL_CPUS = "Experiment.num_virtual_cpus"
_TOO_LATE = (
    "TensorFlow has already started, so it cannot be set up for {}. Do not make tensors or "
    "variables before training, as when a module is imported: make them in the Task."
)


def check(strategy: object, num_virtual_cpus: object, timeout_secs: object) -> None:
    """Checks an Experiment's settings for its strategy, without starting anything."""
    checks.number("Experiment.worker_timeout_secs", timeout_secs, positive=True)
    checks.optional_integer(_VIRTUAL_CPUS, num_virtual_cpus)
    if not isinstance(strategy, tf.distribute.Strategy):
        checks.choice(_STRATEGY, strategy, _NAMES)


def start(
    choice: str | tf.distribute.Strategy,
    num_virtual_cpus: int | None,
    timeout_secs: float,
    deadline: float = math.inf,
) -> Replicas:
    """Sets up the devices, joins any other workers, and returns the replicas to train on.

    Args:
      choice: A strategy, or the name of one.
      timeout_secs: A worker that is silent for this long counts as lost.
      deadline: When a wait for other workers to start has to end, by `time.monotonic`.
    """
    check(choice, num_virtual_cpus, timeout_secs)
    virtual_cpus = devices.virtual_cpus(int(num_virtual_cpus or 0))
    if not devices.split_cpu(len(virtual_cpus)):
        raise ConfigError(_TOO_LATE.format("virtual CPUs"), setting=_VIRTUAL_CPUS)
    if choice == "slurm":
        os.environ["TF_CONFIG"] = cluster_spec.tf_config_from_slurm()
        choice = "auto"
    if choice == "auto":
        choice = _choose_automatically(virtual_cpus)
    if len(virtual_cpus) > 1 and isinstance(choice, str) and choice != "mirrored":
        raise ConfigError(
            f"{_VIRTUAL_CPUS} needs the strategy 'mirrored', not {choice!r}.", setting=_VIRTUAL_CPUS
        )
    strategy = _create(choice, virtual_cpus, deadline) if isinstance(choice, str) else choice
    workers = Workers.of(strategy)
    heartbeat = Heartbeat(workers, timeout_secs) if workers.count > 1 else None
    replicas = Replicas(strategy, workers, heartbeat)
    _announce(replicas)
    return replicas


def for_scoring(
    choice: str | tf.distribute.Strategy | Replicas, num_virtual_cpus: int | None
) -> list[str]:
    """Returns the devices for the modes that read checkpoints, which start no strategy."""
    if isinstance(choice, Replicas):
        return choice.scoring_devices
    count = int(num_virtual_cpus or 0)
    if count > 1 and devices.split_cpu(count):
        return devices.virtual_cpus(count)
    gpus = devices.gpus()
    if choice == "default":
        gpus = gpus[:1]
    return gpus or devices.virtual_cpus(1)


def _announce(replicas: Replicas) -> None:
    workers = replicas.workers
    among = f", as worker {workers.index} of {workers.count}" if workers.count > 1 else ""
    doing = f"Training on {replicas.count} replicas{among}, with" if replicas.count > 1 else "Using"
    devices.announce(replicas.devices, doing)


def _choose_automatically(virtual_cpus: list[str]) -> str:
    """Returns the name of the strategy that uses every worker and device there is."""
    if "TF_CONFIG" in os.environ and len(cluster_spec.from_tf_config().addresses) > 1:
        return "multi_worker"
    return "mirrored" if len(virtual_cpus or devices.gpus()) > 1 else "default"


def _create(name: str, virtual_cpus: list[str], deadline: float) -> tf.distribute.Strategy:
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
    return _join_cluster(cluster_spec.from_tf_config(), deadline)


def _join_cluster(cluster: cluster_spec.ClusterSpec, deadline: float) -> tf.distribute.Strategy:
    """Waits for the other workers, and returns a multi-worker strategy."""
    if not cluster.own_address:  # With an empty TF_CONFIG, TensorFlow starts no server.
        return _multi_worker_strategy(cluster)
    has_peers = len(cluster.addresses) > 1
    if has_peers and tf_private.has_started():
        raise ConfigError(_TOO_LATE.format("workers"), setting=_STRATEGY)
    own = rendezvous.wait_for_own_address(cluster, deadline)
    if replacements := own_address.as_seen_from_here(cluster, own):
        cluster_spec.replace_in_tf_config(replacements)
        cluster = cluster_spec.from_tf_config()
    if has_peers:
        _log.info("Waiting for all %d workers. This one is at %s.", len(cluster.addresses), own)
        rendezvous.wait_for_all(cluster, own, deadline)
    _, port = cluster_spec.host_and_port(cluster.own_address)
    with listening.only_on(own, port):
        return _multi_worker_strategy(cluster)


def communication_options() -> tf.distribute.experimental.CommunicationOptions:
    """Returns the options by which workers with GPUs use NCCL.

    Unasked, TensorFlow sends their gradients through the host and gRPC.
    """
    kinds = tf.distribute.experimental.CommunicationImplementation
    kind = kinds.NCCL if devices.has_whole_gpus() else kinds.AUTO
    return tf.distribute.experimental.CommunicationOptions(implementation=kind)


def _multi_worker_strategy(cluster: cluster_spec.ClusterSpec) -> tf.distribute.Strategy:
    """Starts TensorFlow and its server."""
    try:
        with native_logs.held_back():
            return tf_private.multi_worker_strategy_that_does_not_wait(communication_options())
    except RuntimeError as error:
        raise ConfigError(_TOO_LATE.format(f"workers ({error})"), setting=_STRATEGY) from error
    except tf.errors.OpError as error:
        raise RunError(
            f"This worker cannot listen at {cluster.own_address}: {error.message}. "
            "Is another program using that port?"
        ) from error
