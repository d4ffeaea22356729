"""A real `kvroute serve` process on free ports."""

import sys
from contextlib import contextmanager

from tests.support.ports import free_port
from tests.support.processes import Process


class Router(Process):
    def __init__(self, flags, env=None):
        port, admin_port = free_port(), free_port()
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"
        ports = ["--port", port, "--admin-port", admin_port]
        super().__init__([sys.executable, "-m", "router", "serve", *ports, *flags], env)


@contextmanager
def run_router(*flags, env=None, wait_for="/readiness"):
    """Gives `.url`, `.admin_url` and `.log`. With no healthy replica, wait for `/liveness` instead."""
    with Router(flags, env) as router:
        router.wait_for_200(router.url + wait_for)
        yield router
