"""Workers that have not begun to train: who they are, how they meet, and how they are stopped."""

import functools
import json
import os
import signal
import socket
import time
from pathlib import Path

import gin
import pytest

from controller.cluster import cluster_spec, rendezvous
from controller.errors import ConfigError
from tests import toy
from tests.engine.test_multi_worker import environments, finish
from tests.helpers import saved, wait_until

BATCH_OF_12 = "Experiment.batch_size = 12"


@gin.configurable
class SlowToBuild(toy.Toy):
    def build_model(self):
        Path(f"building-{os.getpid()}").touch()
        time.sleep(600)


def address(environment, index):
    return json.loads(environment["TF_CONFIG"])["cluster"]["worker"][index]


def wait_little():
    rendezvous.MAX_WAIT_SECS = 1


@pytest.mark.parametrize("signalled", [[0], [1], [0, 1]])
def test_a_signal_stops_workers_that_are_building_their_model(spawn, signalled):
    task = ("import tests.cluster.test_start_up", "Experiment.task = @SlowToBuild()")
    workers = [spawn(*task, env=each) for each in environments(2)]
    wait_until(lambda: len(list(Path().glob("building-*"))) == 2, *workers)
    for index in signalled:
        workers[index].terminate()
    finish(workers, 128 + signal.SIGTERM)
    assert not saved()


def test_those_who_wait_name_the_absent_and_hear_a_signal(spawn):
    first, second, _ = environments(3)
    workers = [spawn(env=first), spawn(env=second)]
    absent = f"Waiting for {address(first, 2)}, for up to"
    for worker, number in zip(workers, (signal.SIGTERM, signal.SIGUSR1), strict=True):
        wait_until(lambda: all(absent in each.output() for each in workers), worker)
        worker.send_signal(number)
        finish([worker], 128 + number)


@pytest.mark.parametrize("index", [0, 1])
def test_a_wait_ends_with_max_run_secs_or_with_its_own_limit(spawn, index):
    environment = environments(2)[index]
    absent = address(environment, 1 - index)
    (output,) = finish([spawn("Experiment.max_run_secs = 1", env=environment)], 75)
    assert f"still waiting for {absent}" in output
    (output,) = finish([spawn(env=environment, before=wait_little)], 1)
    assert f"Gave up waiting for {absent}" in output and "Traceback" not in output


def test_a_worker_that_dies_while_it_waits_is_replaced_by_one_that_spells_hosts_differently(spawn):
    (chief, second, third), spawn = (
        environments(3),
        functools.partial(spawn, *toy.BARE, BATCH_OF_12),
    )
    workers = [spawn(env=chief), spawn(env=second)]
    wait_until(lambda: f"Waiting for {address(chief, 2)}," in workers[1].output(), *workers)
    workers.pop().kill()
    with socket.create_connection(cluster_spec.host_and_port(address(chief, 0))) as health_check:
        health_check.sendall(b"GET / HTTP/1.0\r\n\r\n")
    second = {"TF_CONFIG": second["TF_CONFIG"].replace("127.0.0.1", "localhost")}
    finish([*workers, spawn(env=third), spawn(env=second)])
    assert saved() == [30]


def test_slurms_tasks_are_taken_in_the_order_of_their_nodes(monkeypatch):
    variables = {"STEP_NODELIST": "gpu[9-10],a1", "STEP_TASKS_PER_NODE": "2(x2),1", "JOB_ID": "7"}
    for name, value in (variables | {"NODEID": "1", "LOCALID": "1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("TF_CONFIG", cluster_spec.tf_config_from_slurm())
    found = cluster_spec.from_tf_config()
    hosts = [cluster_spec.host_and_port(each)[0] for each in found.addresses]
    assert (hosts, found.index) == (["gpu9", "gpu9", "gpu10", "gpu10", "a1"], 3)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert not any(each in cluster_spec.tf_config_from_slurm() for each in found.addresses)
    monkeypatch.delenv("SLURM_STEP_NODELIST")
    with pytest.raises(ConfigError, match=r"SLURM_STEP_NODELIST' is not set\. Launch with srun"):
        cluster_spec.tf_config_from_slurm()
