"""Which processes make up a cluster, as TF_CONFIG or Slurm tells it."""

import dataclasses
import json
import os

from controller.compat import tf_private
from controller.errors import ConfigError

_FIRST_PORT, _PORTS = 20_000, 12_000  # Below those that Linux hands out by itself.
_PORTS_A_JOB = 16  # Jobs that are submitted together may share a node.


@dataclasses.dataclass(frozen=True)
class ClusterSpec:
    addresses: tuple[str, ...]  # The chief's is first.
    index: int  # This process's.


def from_tf_config() -> ClusterSpec:
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(text)
        if not config and "TF_CONFIG" in os.environ:
            return ClusterSpec(("",), 0)
        cluster, task = config["cluster"], config["task"]
        is_whole = task["index"] in range(len(cluster[task["type"]])) and all(
            isinstance(job, list) and all(map(_has_port, job)) for job in cluster.values()
        )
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
    chiefs, workers = cluster.get("chief", []), cluster.get("worker", [])
    addresses = (*chiefs, *workers)
    if len(set(addresses)) < len(addresses):
        raise ConfigError(f"TF_CONFIG gives two workers one address: {', '.join(addresses)}.")
    return ClusterSpec(addresses, int(task["index"]) + len(chiefs) * (task["type"] == "worker"))


def tf_config_from_slurm() -> str:
    """For the tasks of this `srun`, in the order of their nodes."""
    try:
        hosts, counts = tf_private.expand_slurm_lists(
            os.environ["SLURM_STEP_NODELIST"], os.environ["SLURM_STEP_TASKS_PER_NODE"]
        )
        job, node, local = (int(os.environ[f"SLURM_{n}"]) for n in ("JOB_ID", "NODEID", "LOCALID"))
        tasks = [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]
    except (KeyError, ValueError) as error:
        why = f"{error} is not set" if isinstance(error, KeyError) else error
        raise ConfigError(
            f"The strategy 'slurm' needs srun's variables, but {why}. Launch with srun.",
            setting="Experiment.strategy",
        ) from error
    addresses = [
        f"{host}:{_FIRST_PORT + (job * _PORTS_A_JOB + index) % _PORTS}"
        for index, host in enumerate(tasks)
    ]
    task = {"type": "worker", "index": sum(counts[:node]) + local}
    return json.dumps({"cluster": {"worker": addresses}, "task": task})


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _has_port(address: str) -> bool:
    host, port = host_and_port(address)
    return bool(host) and 0 < port < 1 << 16
