"""Ports for servers that tests start, stop and start again.

The kernel gives a port that it chose to someone else as soon as it is closed. These lie below its range,
in blocks that each belong to one process, so a port stays free until its test binds it.
"""

import socket
from itertools import islice

BLOCK = 200
_claims = []


def _binds(port, kind=socket.SOCK_STREAM):
    holder = socket.socket(socket.AF_INET, kind)
    try:
        holder.bind(("127.0.0.1", port))
    except OSError:
        holder.close()
        return None
    return holder


def _own_ports():
    for first in range(10_000, 28_000, BLOCK):
        # The same number in UDP serves as a lock that ends with the process.
        if claim := _binds(first, socket.SOCK_DGRAM):
            _claims.append(claim)
            for port in range(first, first + BLOCK):
                if unused := _binds(port):
                    unused.close()
                    yield port


_ports = _own_ports()


def free_port(count=1):
    """The first of so many consecutive loopback ports, which are given to nobody else."""
    while len(ports := list(islice(_ports, count))) == count:
        if ports[-1] - ports[0] == count - 1:
            return ports[0]
    raise RuntimeError("the tests have run out of ports")
