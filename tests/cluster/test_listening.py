"""Where a worker listens. Only loopback is used: any other network here is made up."""

import ipaddress
import json
import math
import socket
from pathlib import Path

import psutil
import pytest

from controller.cluster import cluster_spec, linking_private, listening, own_address, rendezvous
from controller.cluster.cluster_spec import ClusterSpec
from controller.errors import ConfigError, RunError
from tests.helpers import free_ports, wait_until

ip = ipaddress.ip_address


def listened_on(worker):
    """Returns the addresses of a process's listening sockets, as the kernel lists them."""
    sockets = psutil.Process(worker.pid).net_connections("tcp")
    addresses = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    return [f"{host.removeprefix('::ffff:')}:{port}" for host, port in addresses]


def tf_config(addresses, index):
    return json.dumps(
        {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    )


def test_a_worker_listens_on_its_own_address_alone_as_it_waits_and_after(spawn):
    addresses = [f"127.0.0.{2 + index}:{port}" for index, port in enumerate(free_ports(2))]
    task = ("import tests.cluster.test_start_up", "Experiment.task = @SlowToBuild()")
    chief = spawn(*task, env={"TF_CONFIG": tf_config(addresses, 0)})
    wait_until(lambda: listened_on(chief), chief)
    assert listened_on(chief) == addresses[:1]

    other = spawn(*task, env={"TF_CONFIG": tf_config(addresses, 1)})
    seen = set()

    def have_started():
        seen.update(listened_on(chief), listened_on(other))
        return len(list(Path().glob("building-*"))) == 2

    wait_until(have_started, chief, other)
    assert listened_on(chief) + listened_on(other) == addresses == sorted(seen)


@pytest.mark.parametrize(("name", "value"), [("_LIBRARIES", ()), ("_MAPS", Path("no_proc"))])
def test_a_build_whose_server_cannot_be_kept_to_an_address_is_refused(monkeypatch, name, value):
    monkeypatch.setattr(linking_private, name, value)
    with pytest.raises(ConfigError, match="cannot be kept"), listening.only_on(ip("127.0.0.2"), 1):
        pytest.fail("The server would have started.")


@pytest.fixture
def made_up_network(monkeypatch):
    """Makes this machine 192.0.2.1 and 192.0.2.2, with a route from the second to all others."""
    names = {"here": "192.0.2.1", "there": "192.0.2.9", "nat": "192.0.2.7", "debian": "127.0.1.1"}

    def resolve(host, port, **_):
        if host not in names:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (names[host], port))]

    def is_ours(address):
        return address.is_loopback or str(address) in ("192.0.2.1", "192.0.2.2")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(own_address, "_is_of_this_machine", is_ours)
    monkeypatch.setattr(own_address, "_source_of_route_to", lambda _: ip("192.0.2.2"))


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        (("here:1", "unknown:2"), "192.0.2.1"),
        (("nat:1", "there:2"), "192.0.2.2"),
        (("debian:1", "debian:2", "there:3"), "192.0.2.2"),
        (("debian:1", "debian:2"), "127.0.1.1"),
        (("debian:1", "here:2"), "127.0.1.1"),
        (("nat:1",), "127.0.0.1"),
    ],
)
def test_a_workers_own_address_is_one_that_the_others_reach(made_up_network, addresses, expected):
    assert own_address.find(ClusterSpec(addresses, 0)) == ip(expected)


def test_a_neighbour_is_sought_where_it_listens(made_up_network, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_config(["debian:1", "debian:2", "there:3"], 1))
    cluster = cluster_spec.from_tf_config()
    replacements = own_address.as_seen_from_here(cluster, own_address.find(cluster))
    cluster_spec.replace_in_tf_config(replacements)
    expected = ClusterSpec(("192.0.2.2:1", "192.0.2.2:2", "there:3"), 1)
    assert cluster_spec.from_tf_config() == expected


def test_a_name_that_does_not_resolve_is_waited_for_and_named(made_up_network, monkeypatch):
    monkeypatch.setattr(rendezvous, "MAX_WAIT_SECS", 0.05)
    with pytest.raises(RunError, match="the name in unknown:1 to resolve"):
        rendezvous.wait_for_own_address(ClusterSpec(("unknown:1", "there:2"), 0), math.inf)
