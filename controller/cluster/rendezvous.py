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
from collections.abc import Sequence
from typing import Any

from controller.cluster.cluster_spec import ClusterSpec, host_and_port
from controller.errors import RunError, Terminated
from controller.support.messages import describe_secs
from controller.support.stopping import EXIT_OUT_OF_TIME

_log = logging.getLogger("epicycle")

MAX_WAIT_SECS = 600.0
_POLL_SECS, _SILENCE_SECS = 0.1, 5.0
_FIRST_LINE_SECS, _LINE_SECS = 2.0, 30.0
_MAX_NAMED = 16


def meet(roster: ClusterSpec, deadline: float) -> None:
    """`deadline` is when max_run_secs is up."""
    patience = _Deadline(deadline)
    if roster.index == 0:
        _receive(roster.addresses, patience)
    else:
        while not _visit(roster, patience):
            patience.wait_for(roster.addresses[:1])
            time.sleep(_POLL_SECS)


class _Deadline:
    def __init__(self, deadline: float) -> None:
        self._began, self._deadline = time.monotonic(), deadline
        self._next_line = self._began + _FIRST_LINE_SECS

    def wait_for(self, missing: Sequence[str]) -> None:
        now, names = time.monotonic(), ", ".join(missing[:_MAX_NAMED])
        if len(missing) > _MAX_NAMED:
            names += f" and {len(missing) - _MAX_NAMED} more"
        if now >= self._deadline:
            _log.warning("max_run_secs is up, while still waiting for %s.", names)
            raise Terminated(EXIT_OUT_OF_TIME)
        if (left := self._began + MAX_WAIT_SECS - now) <= 0:
            raise RunError(
                f"Gave up waiting for {names} after {describe_secs(MAX_WAIT_SECS)}. Check that "
                "every worker was launched, and that the others can reach the chief's port."
            )
        if now >= self._next_line:
            self._next_line = now + _LINE_SECS
            _log.info("Waiting for %s, for up to %s more.", names, describe_secs(left))


def _receive(addresses: Sequence[str], patience: _Deadline) -> None:
    known = {_greeting(ClusterSpec(tuple(addresses), n)): each for n, each in enumerate(addresses)}
    guests: dict[Any, str] = {}
    with contextlib.ExitStack() as connections, selectors.DefaultSelector() as selector:
        with _listening(addresses[0], patience) as door:
            selector.register(door, selectors.EVENT_READ)
            while missing := [each for each in addresses[1:] if each not in guests.values()]:
                patience.wait_for(missing)
                _tell(guests, missing)
                for key, _ in selector.select(_POLL_SECS):
                    ready: Any = key.fileobj
                    if ready is door:
                        newcomer = connections.enter_context(door.accept()[0])
                        selector.register(newcomer, selectors.EVENT_READ)
                    elif address := known.get(_read(ready)):
                        guests[ready] = address
                    else:  # It has gone, or it is no worker of this launch.
                        selector.unregister(ready)
                        guests.pop(ready, None)
                        ready.close()
        _tell(guests, [])


def _visit(roster: ClusterSpec, patience: _Deadline) -> bool:
    """Returns whether the chief said that all are there."""
    # The chief's name may not resolve yet, or its port may be closed or another program's.
    with (
        contextlib.suppress(OSError, ValueError),
        socket.create_connection(host_and_port(roster.addresses[0]), _SILENCE_SECS) as chief,
        chief.makefile("rb") as news,
    ):
        chief.sendall(_greeting(roster))
        while missing := json.loads(news.readline())["missing"]:
            patience.wait_for(missing)
        return True
    return False


def _listening(address: str, patience: _Deadline) -> socket.socket:
    is_dual = socket.has_dualstack_ipv6()
    family, port = socket.AF_INET6 if is_dual else socket.AF_INET, host_and_port(address)[1]
    while True:
        try:
            return socket.create_server(("", port), family=family, dualstack_ipv6=is_dual)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise RunError(f"The chief cannot listen at {address}: {error}") from error
        patience.wait_for([f"another program to let go of port {port}"])
        time.sleep(_POLL_SECS)


def _greeting(roster: ClusterSpec) -> bytes:
    """Without hosts, which each worker may spell in its own way."""
    ports = [host_and_port(each)[1] for each in roster.addresses]
    return f"epicycle {roster.index} {zlib.crc32(repr(ports).encode())}\n".encode()


def _tell(guests: dict[Any, str], missing: Sequence[str]) -> None:
    for guest in guests:
        with contextlib.suppress(ConnectionError):  # The next read shows that it has gone.
            guest.sendall(json.dumps({"missing": missing}).encode() + b"\n")


def _read(connection: Any) -> bytes:
    try:
        return connection.recv(1024)
    except ConnectionError:
        return b""
