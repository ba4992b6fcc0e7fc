"""Waits until every worker is there, before TensorFlow starts.

TensorFlow's own wait hears no signal, and takes the dying workers of an earlier launch for peers.
So the others hold a connection to the chief's port, and it tells them who is still missing.
"""

import contextlib
import errno
import json
import logging
import selectors
import socket
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import cast

from controller.cluster import own_address
from controller.cluster.cluster_spec import ClusterSpec, host_and_port
from controller.cluster.own_address import IpAddress
from controller.errors import RunError, Terminated
from controller.support.messages import describe_secs
from controller.support.stopping import EXIT_OUT_OF_TIME

_log = logging.getLogger("epicycle")

MAX_WAIT_SECS = 600.0
_POLL_SECS = 0.1
_SILENCE_SECS = 5.0  # A worker connects again if the chief says nothing for this long.
_FIRST_LOG_SECS = 2.0
_LOG_EVERY_SECS = 30.0
_MAX_NAMED = 16


def wait_for_own_address(cluster: ClusterSpec, deadline: float) -> IpAddress:
    """Returns the address for this worker to listen on, once the names that it needs resolve."""
    timer = _WaitTimer(deadline)
    while True:
        try:
            return own_address.find(cluster)
        except own_address.UnknownHost as error:
            timer.check(missing=[f"the name in {error.address} to resolve"])
        except OSError as error:
            raise RunError(f"This worker has no route to the others: {error}") from error
        time.sleep(_POLL_SECS)


def wait_for_all(cluster: ClusterSpec, own: IpAddress, deadline: float) -> None:
    """Returns once every worker of the cluster has called this.

    Args:
      own: The address that this worker listens on.
      deadline: When max_run_secs is up, by `time.monotonic`.
    """
    timer = _WaitTimer(deadline)
    if cluster.index == 0:
        _wait_as_chief(cluster.addresses, own, timer)
    else:
        while not _wait_as_worker(cluster, timer):
            timer.check(missing=cluster.addresses[:1])
            time.sleep(_POLL_SECS)


class _WaitTimer:
    """Limits the wait for other workers, and logs who is missing now and then."""

    def __init__(self, deadline: float) -> None:
        self._began = time.monotonic()
        self._deadline = deadline
        self._next_log_at = self._began + _FIRST_LOG_SECS

    def check(self, missing: Sequence[str]) -> None:
        """Raises an error that names the `missing`, if the wait for them has to end."""
        now = time.monotonic()
        names = ", ".join(missing[:_MAX_NAMED])
        if len(missing) > _MAX_NAMED:
            names += f" and {len(missing) - _MAX_NAMED} more"
        if now >= self._deadline:
            _log.warning("max_run_secs is up, while still waiting for %s.", names)
            raise Terminated(EXIT_OUT_OF_TIME)
        secs_left = self._began + MAX_WAIT_SECS - now
        if secs_left <= 0:
            raise RunError(
                f"Gave up waiting for {names} after {describe_secs(MAX_WAIT_SECS)}. Check that "
                "every worker was launched, and that the others can reach the chief's port."
            )
        if now >= self._next_log_at:
            self._next_log_at = now + _LOG_EVERY_SECS
            _log.info("Waiting for %s, for up to %s more.", names, describe_secs(secs_left))


def _wait_as_chief(addresses: Sequence[str], own: IpAddress, timer: _WaitTimer) -> None:
    """Accepts connections until every other worker has one open, and then tells them so."""
    address_by_greeting = {
        _greeting(addresses, index): address for index, address in enumerate(addresses)
    }
    arrived: dict[socket.socket, str] = {}

    def find_missing() -> list[str]:
        return [address for address in addresses[1:] if address not in arrived.values()]

    with contextlib.ExitStack() as connections, selectors.DefaultSelector() as selector:
        with _listen(addresses[0], own, timer) as server:
            selector.register(server, selectors.EVENT_READ)
            while missing := find_missing():
                timer.check(missing)
                _send_missing(arrived, missing)
                for key, _ in selector.select(_POLL_SECS):
                    ready = cast(socket.socket, key.fileobj)
                    if ready is server:
                        connection = connections.enter_context(server.accept()[0])
                        selector.register(connection, selectors.EVENT_READ)
                    elif address := address_by_greeting.get(_read(ready)):
                        arrived[ready] = address
                    else:  # It has gone, or it is no worker of this launch.
                        selector.unregister(ready)
                        arrived.pop(ready, None)
                        ready.close()
        _send_missing(arrived, [])


def _wait_as_worker(cluster: ClusterSpec, timer: _WaitTimer) -> bool:
    """Connects to the chief once, and returns whether it said that all are there."""
    # The chief's name may not resolve yet, or its port may be closed or another program's.
    with (
        contextlib.suppress(OSError, ValueError),
        socket.create_connection(host_and_port(cluster.addresses[0]), _SILENCE_SECS) as chief,
        chief.makefile("rb") as replies,
    ):
        chief.sendall(_greeting(cluster.addresses, cluster.index))
        while missing := json.loads(replies.readline())["missing"]:
            timer.check(missing)
        return True
    return False


def _listen(address: str, own: IpAddress, timer: _WaitTimer) -> socket.socket:
    """Returns a server socket on `own` and the address's port, as soon as that is free."""
    _, port = host_and_port(address)
    while True:
        try:
            return socket.create_server((str(own), port), family=own_address.family_of(own))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise RunError(f"The chief cannot listen at {address}: {error}") from error
        timer.check(missing=[f"another program to let go of port {port}"])
        time.sleep(_POLL_SECS)


def _greeting(addresses: Sequence[str], index: int) -> bytes:
    """Returns the line by which the chief knows worker `index` of this cluster.

    It leaves out the hosts, which each worker may spell in its own way.
    """
    ports = [host_and_port(address)[1] for address in addresses]
    checksum = zlib.crc32(repr(ports).encode())
    return f"epicycle {index} {checksum}\n".encode()


def _send_missing(connections: Iterable[socket.socket], missing: Sequence[str]) -> None:
    line = json.dumps({"missing": missing}).encode() + b"\n"
    for connection in connections:
        with contextlib.suppress(ConnectionError):  # The next read shows that it has gone.
            connection.sendall(line)


def _read(connection: socket.socket) -> bytes:
    try:
        return connection.recv(1024)
    except ConnectionError:
        return b""
