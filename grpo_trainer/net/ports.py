"""Listening sockets. A busy port is reported, never cleared."""

import errno
import logging
import socket
from contextlib import ExitStack
from ipaddress import ip_address

from grpo_trainer.errors import UserError

LOOPBACK = "127.0.0.1"

log = logging.getLogger(__name__)


def listen(host: str, port: int, flag: str = "--port", host_flag: str = "--host") -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is already in use; stop what holds it, or choose another with {flag}."
            ) from None
        raise UserError(f"Cannot listen on {host}:{port} ({error.strerror}); check {host_flag} and {flag}.") from None
    if not ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("%s is open to other machines, and no route asks for a password", host)
    return listener


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(listen(LOOPBACK, 0)).getsockname()[1] for _ in range(count)]
