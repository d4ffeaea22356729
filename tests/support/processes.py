"""A process that a test starts, with its log. As a context manager, it leaves nothing behind."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress

import httpx

from tests.support.waiting import eventually


class Process:
    def __init__(self, command, env=None):
        """`env` is added to our own environment."""
        self.command, self.env = [str(word) for word in command], os.environ | (env or {})
        self._output = tempfile.NamedTemporaryFile("ab", prefix="kvroute-test-", suffix=".log")  # noqa: SIM115
        self.start()

    def start(self):
        self.popen = subprocess.Popen(
            self.command,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def pid(self):
        return self.popen.pid

    @property
    def log(self):
        """Everything that it has written, to either stream."""
        with open(self._output.name, errors="replace") as file:
            return file.read()

    def wait_until(self, check, timeout=60):
        """Like `eventually`, but fails at once if the process exits, and shows its log."""

        def check_while_alive():
            if self.popen.poll() is not None:
                raise RuntimeError(f"exited with status {self.popen.returncode}")
            return check()

        try:
            return eventually(check_while_alive, timeout)
        except (AssertionError, RuntimeError) as error:
            raise RuntimeError(f"{' '.join(self.command)}: {error}\n{self.log[-6000:]}") from None

    def wait_for_200(self, url, timeout=60):
        with httpx.Client(trust_env=False, verify=False) as client:
            self.wait_until(lambda: client.get(url).status_code == 200, timeout)

    def pause(self):
        os.killpg(self.pid, signal.SIGSTOP)

    def resume(self):
        os.killpg(self.pid, signal.SIGCONT)

    def stop(self, timeout=60):
        """Sends SIGTERM, waits, and returns the exit status."""
        self.popen.terminate()
        return self.popen.wait(timeout)

    def kill(self):
        """Kills it and its process group."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(f"--- {' '.join(self.command)}\n{self.log[-6000:]}")
        self._output.close()
