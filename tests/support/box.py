"""A box with pretended GPUs, and `kvroute up` as a process."""

import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.ports import free_port
from tests.support.processes import Process


class Box:
    """`env` puts a stand-in `nvidia-smi` and `vllm` first on PATH."""

    def __init__(self, folder, gpus):
        self.folder, self.model = folder, folder / "model"
        for name in ("bin", "model", "starts"):
            (folder / name).mkdir()
        rows = "".join(f"{index}, GPU-{index}abc-def\\n" for index in range(gpus))
        self.install("nvidia-smi", f"printf '{rows}'")
        script = Path(__file__).with_name("stand_in_vllm.py")
        self.install("vllm", f'exec {shlex.join([sys.executable, "-I", "-S", str(script)])} "$@"')
        self.env = {
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "STAND_IN_STARTS": str(folder / "starts"),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        }

    def install(self, name, script):
        program = self.folder / "bin" / name
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    def starts(self):
        """Each start of vLLM so far: its `pid`, its child's (`core`), its `argv` and its `env`."""
        return [json.loads(path.read_text()) for path in sorted((self.folder / "starts").glob("*.json"))]


class Up(Process):
    def __init__(self, *arguments, env=None):
        port, admin_port = free_port(), free_port()
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"
        ports = ["--port", port, "--admin-port", admin_port]
        super().__init__([sys.executable, "-m", "router", "up", *ports, *arguments], env)

    def wait_for_log(self, text, times=1, timeout=60):
        self.wait_until(lambda: self.log.count(text) >= times, timeout)

    def healthy_replicas(self):
        workers = httpx.get(f"{self.admin_url}/workers", trust_env=False, timeout=30).json()["workers"]
        return [worker["url"] for worker in workers if worker["is_healthy"]]

    def children(self, word):
        """Those with this word in their command line."""
        found = []
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.NoSuchProcess):
                if any(word in part for part in child.cmdline()):
                    found.append(child)
        return found


def survivors(session):
    """The live processes that descend from a `Process` with this id, orphans included."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
