"""Listening sockets. A busy port is reported, never cleared."""

import errno
import secrets
import socket
from ipaddress import ip_address

from grpo_trainer.errors import PeerFailure, UserError

LOOPBACK = "127.0.0.1"
_BELOW_EPHEMERAL = range(20_000, 29_000)
_claims: list[socket.socket] = []
"""Held until this process ends."""


def listen(host: str, port: int, flag: str = "--port", host_flag: str = "--host") -> socket.socket:
    """Open a listening socket. An error names the flag that would mend it."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is already in use",
                f"stop what holds it, or choose another with {flag}",
                code="port_in_use",
            ) from None
        raise UserError(
            f"Cannot listen on {host}:{port} ({error.strerror})", f"check {host_flag} and {flag}", code="cannot_listen"
        ) from None
    return listener


def address_towards(host: str) -> str:
    """The address from which this machine reaches that one. Connecting a datagram socket sends nothing."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first.
        with socket.socket(family, kind) as route:
            route.connect(address)
            return route.getsockname()[0]
    except OSError as error:
        raise PeerFailure(
            f"There is no route to {host} ({error.strerror})", "check its name", code="no_route"
        ) from None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def free_ports(count: int) -> list[int]:
    """A role may take a minute to bind its port, so it is one that no connection gets, and no other run of ours."""
    ports: list[int] = []
    while len(ports) < count:
        port, claim = secrets.choice(_BELOW_EPHEMERAL), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            claim.bind(f"\0grpo-port-{port}")
            socket.create_server((LOOPBACK, port)).close()
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise UserError(
                    f"Cannot listen on {LOOPBACK} ({error.strerror})", "bring loopback up", code="cannot_listen"
                ) from None
        else:
            _claims.append(claim)
            ports.append(port)
    return ports
