"""Keeps TensorFlow's server to one address.

That server runs any graph that it is sent. It asks for every interface, and has no setting for
that. So while it starts, its call of `bind` comes here and is given the worker's own address. It
never listens on another, even for an instant.
"""

import contextlib
import ctypes
import errno
import socket
import struct
from collections.abc import Iterator

from controller.cluster import linking_private
from controller.cluster.own_address import IpAddress
from controller.errors import ConfigError

_BIND = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, use_errno=True)
_usual_bind = _BIND(("bind", ctypes.CDLL(None)))
# Another thread may still be inside a replacement when its block ends, so none is ever freed.
_replacements: list[object] = []


@contextlib.contextmanager
def only_on(address: IpAddress, port: int) -> Iterator[None]:
    """Has a server that TensorFlow starts on `port` within the block listen on `address` alone."""
    if address.is_unspecified:  # The user has asked for every interface.
        yield
        return

    @_BIND
    def bind(descriptor: int, requested: int, length: int) -> int:
        family, requested_port = _family_and_port(ctypes.string_at(requested, length))
        if family not in (socket.AF_INET, socket.AF_INET6) or requested_port != port:
            return _usual_bind(descriptor, requested, length)
        try:
            _bind(descriptor, address, port)
        except OSError as error:  # TensorFlow takes it from here, as from the C function.
            ctypes.set_errno(error.errno or errno.EINVAL)
            return -1
        return 0

    _replacements.append(bind)
    replacement = ctypes.cast(bind, ctypes.c_void_p).value
    assert replacement
    with linking_private.replacing("bind", replacement) as count:
        if not count:
            raise ConfigError(
                f"This build of TensorFlow cannot be kept to the address {address}. Use PyPI's "
                "build for Linux. Or, on a network that you trust, write this worker's own address "
                f'as "0.0.0.0:{port}" in its TF_CONFIG, and it will listen on every interface.'
            )
        yield


def _family_and_port(socket_address: bytes) -> tuple[int, int]:
    """Reads the two fields that a C `sockaddr` of either version of IP begins with."""
    family, port = struct.unpack_from("=H2s", socket_address.ljust(4))
    return family, int.from_bytes(port, "big")


def _bind(descriptor: int, address: IpAddress, port: int) -> None:
    """Binds a socket of TensorFlow's, which is one for both versions of IP if there is IPv6."""
    borrowed = socket.socket(fileno=descriptor)
    try:
        needs_mapping = borrowed.family == socket.AF_INET6 and address.version == 4
        host = f"::ffff:{address}" if needs_mapping else str(address)
        borrowed.bind((host, port))
    finally:
        borrowed.detach()
