"""Finds the one IP address of this machine at which the other workers reach this one."""

import errno
import ipaddress
import socket
from typing import TypeAlias

from controller.cluster.cluster_spec import ClusterSpec, host_and_port

IpAddress: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address

_LOOPBACK = ipaddress.IPv4Address("127.0.0.1")


class UnknownHost(OSError):
    """A worker's name does not resolve. Under Kubernetes it soon may."""

    def __init__(self, address: str) -> None:
        super().__init__(f"{address} does not resolve")
        self.address = address


def find(cluster: ClusterSpec) -> IpAddress:
    """Returns the address to listen on, or raises UnknownHost.

    That is the one that the worker's name stands for, unless the others could not reach it there:
    it is a NAT's or a Service's, or Debian has given the machine's own name a loopback address.
    Then it is the address from which this machine reaches the others.
    """
    own = [each for each in _resolve(cluster.own_address) if _is_of_this_machine(each)]
    for address in own:
        if not address.is_loopback:
            return address
    for peer in cluster.addresses:
        if peer == cluster.own_address:
            continue
        address = _resolve(peer)[0]
        # A worker on this machine reaches a loopback address, whatever its own address is.
        reaches_own = bool(own) and _is_of_this_machine(address)
        if not address.is_loopback and not reaches_own:
            return _source_of_route_to(address)
    return own[0] if own else _LOOPBACK


def as_seen_from_here(cluster: ClusterSpec, own: IpAddress) -> dict[str, str]:
    """Returns new addresses for the workers on this machine, if their name would mislead it.

    It would if it stands for a loopback address here, while they listen on `own`.
    """
    if own.is_loopback or not _resolve(cluster.own_address)[0].is_loopback:
        return {}
    own_name, _ = host_and_port(cluster.own_address)
    own_host = f"[{own}]" if own.version == 6 else str(own)
    replacements = {}
    for address in cluster.addresses:
        name, port = host_and_port(address)
        if name == own_name:
            replacements[address] = f"{own_host}:{port}"
    return replacements


def family_of(address: IpAddress) -> socket.AddressFamily:
    """Returns the family of the sockets that can use an address."""
    return socket.AF_INET6 if address.version == 6 else socket.AF_INET


def _resolve(address: str) -> list[IpAddress]:
    """Returns the IP addresses of a "host:port", with those of IPv4 first."""
    try:
        found = socket.getaddrinfo(*host_and_port(address), type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise UnknownHost(address) from error
    addresses = [ipaddress.ip_address(socket_address[0]) for *_, socket_address in found]
    return sorted(addresses, key=lambda each: each.version)


def _is_of_this_machine(address: IpAddress) -> bool:
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        # The last is for a link-local address, which means nothing without its interface.
        if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL):
            return False
        raise
    return True


def _source_of_route_to(address: IpAddress) -> IpAddress:
    """Asks the kernel which address it would send from. Nothing is sent."""
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 1))
        return ipaddress.ip_address(probe.getsockname()[0])
