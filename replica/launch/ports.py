"""Takes ports before anything slow starts, so that a busy one is found at once."""

import os
import socket

from replica.command.errors import UsageError


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UsageError(f"cannot listen on {host}:{port} ({flag}): {cause}") from None


def reserve() -> socket.socket:
    """A free loopback port. While we hold it the kernel gives it to no one else, but vLLM can ask for it."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder
