"""Ports for servers that tests start."""

import socket

_given = set()


def free_port():
    """A loopback port that is free now, and that this run has not been given before."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _given:
            _given.add(port)
            return port
