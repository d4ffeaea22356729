"""Child processes that cannot outlive us, and nor can their own children."""

import asyncio
import glob
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PYTHON = (sys.executable, "-P", "-m")
"""Runs one of our modules. -P keeps a `router.py` in the working folder from taking its place."""


class _Guard:
    """A process group of its own also keeps a terminal's Ctrl-C from the child, so that we can drain."""

    def __init__(self, leftovers: Sequence[str]) -> None:
        command = [*PYTHON, "replica.launch.guard", *leftovers]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self.group = self._process.pid

    def sweep(self) -> None:
        self._process.communicate()
        # In case someone killed the guard itself.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.group, signal.SIGKILL)


class Child:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], leftovers: Sequence[str] = (), **popen: Any
    ) -> None:
        """`leftovers` are patterns of files to remove once it has gone."""
        self._guard = _Guard(leftovers)
        try:
            self._process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, process_group=self._guard.group, **popen
            )
        except OSError:
            self._guard.sweep()
            raise
        self.pid = self._process.pid
        self.output = self._process.stdout

    @property
    def ending(self) -> str | None:
        """How it ended, or None while it runs."""
        status = self._process.poll()
        if status is None:
            return None
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    async def ended(self) -> str:
        while (ending := self.ending) is None:
            await asyncio.sleep(0.05)
        return ending

    async def stop(self, grace_secs: float = 0) -> None:
        """Gives it `grace_secs` to finish its work after SIGTERM, then ends its whole group."""
        try:
            if grace_secs:
                self._process.terminate()
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace_secs):
                        await self.ended()
        finally:
            await asyncio.to_thread(self._guard.sweep)
            self._process.poll()


@contextmanager
def private_folder() -> Iterator[Path]:
    """For sockets that only this user may open. It goes when we do."""
    # A socket's whole path must fit in 107 bytes, and vLLM's names take 37.
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 50 else "/tmp"
    folder = tempfile.mkdtemp(prefix="kvroute-", dir=parent)
    guard = _Guard([glob.escape(folder)])
    try:
        yield Path(folder)
    finally:
        guard.sweep()
