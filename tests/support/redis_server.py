"""A real Redis on a free port, which a test can pause, kill and restart."""

import shutil
import socket
import tempfile

from tests.support.ports import free_port
from tests.support.processes import Process


class RedisServer(Process):
    """`with RedisServer() as redis:` gives `.url`, `.pause()`, `.resume()`, `.kill()` and `.restart()`."""

    def __init__(self, *flags, program="redis-server"):
        assert shutil.which(program), f"{program} is not on PATH; `make test` installs it"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._folder = tempfile.TemporaryDirectory(prefix="kvroute-redis-")
        place = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self._folder.name]
        super().__init__([program, *place, "--save", "", *flags])

    def start(self):
        super().start()
        self.wait_until(self._answers)

    def restart(self):
        """Comes back on the same port, empty."""
        self.kill()
        self.start()

    def _answers(self):
        with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64)

    def __exit__(self, *details):
        super().__exit__(*details)
        self._folder.cleanup()
