"""Reads which processes make up a cluster, from TF_CONFIG or from Slurm."""

import dataclasses
import json
import os
from collections.abc import Mapping

from controller.compat import tf_private
from controller.errors import ConfigError
from controller.types import Json

# The ports of Slurm's tasks are below those that Linux hands out by itself.
_FIRST_PORT = 20_000
_NUM_PORTS = 12_000
_PORTS_PER_JOB = 16  # Jobs that are submitted together may share a node.


@dataclasses.dataclass(frozen=True)
class ClusterSpec:
    """The workers of a cluster.

    Attributes:
      addresses: Each worker's "host:port". The chief's is first.
      index: Which of them this process is.
    """

    addresses: tuple[str, ...]
    index: int

    @property
    def own_address(self) -> str:
        """This process's "host:port"."""
        return self.addresses[self.index]


def from_tf_config() -> ClusterSpec:
    """Returns the cluster that TF_CONFIG describes. If it is set but empty, that is one worker."""
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(text)
        if not config and "TF_CONFIG" in os.environ:
            return ClusterSpec(addresses=("",), index=0)
        cluster = config["cluster"]
        task = config["task"]
        is_listed = task["index"] in range(len(cluster[task["type"]]))
        is_valid = is_listed and all(_is_list_of_addresses(job) for job in cluster.values())
    except (ValueError, KeyError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise ConfigError(
            f"TF_CONFIG must list this process among the workers, but it is {text!r}. For example: "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        )
    if other_types := sorted({*cluster, task["type"]} - {"chief", "worker"}):
        raise ConfigError(
            f"TF_CONFIG may have only 'chief' and 'worker' tasks, not {other_types[0]!r}. For a "
            "separate evaluator, run --mode=continuous_eval outside the cluster."
        )
    chiefs = cluster.get("chief", [])
    addresses = (*chiefs, *cluster.get("worker", []))
    if len(set(addresses)) < len(addresses):
        raise ConfigError(f"TF_CONFIG gives two workers one address: {', '.join(addresses)}.")
    index = int(task["index"])
    if task["type"] == "worker":
        index += len(chiefs)
    return ClusterSpec(addresses, index)


def replace_in_tf_config(replacements: Mapping[str, str]) -> None:
    """Gives some of the workers in TF_CONFIG other addresses."""
    config = json.loads(os.environ["TF_CONFIG"])
    for job in config["cluster"].values():
        job[:] = [replacements.get(address, address) for address in job]
    os.environ["TF_CONFIG"] = json.dumps(config)


def tf_config_from_slurm() -> str:
    """Returns a TF_CONFIG for the tasks of this `srun`, in the order of their nodes."""
    try:
        hosts, counts = tf_private.expand_slurm_lists(
            os.environ["SLURM_STEP_NODELIST"], os.environ["SLURM_STEP_TASKS_PER_NODE"]
        )
        job_id = int(os.environ["SLURM_JOB_ID"])
        node_id = int(os.environ["SLURM_NODEID"])
        local_id = int(os.environ["SLURM_LOCALID"])
        task_hosts = [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]
    except (KeyError, ValueError) as error:
        why = f"{error} is not set" if isinstance(error, KeyError) else error
        raise ConfigError(
            f"The strategy 'slurm' needs srun's variables, but {why}. Launch with srun.",
            setting="Experiment.strategy",
        ) from error
    addresses = [f"{host}:{_slurm_port(job_id, index)}" for index, host in enumerate(task_hosts)]
    task = {"type": "worker", "index": sum(counts[:node_id]) + local_id}
    return json.dumps({"cluster": {"worker": addresses}, "task": task})


def host_and_port(address: str) -> tuple[str, int]:
    """Splits "host:port", and takes the brackets off an IPv6 host."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _slurm_port(job_id: int, task_index: int) -> int:
    return _FIRST_PORT + (job_id * _PORTS_PER_JOB + task_index) % _NUM_PORTS


def _is_list_of_addresses(job: Json) -> bool:
    return isinstance(job, list) and all(_has_port(address) for address in job)


def _has_port(address: str) -> bool:
    host, port = host_and_port(address)
    return bool(host) and 0 < port < 1 << 16
