"""Stands in for a node: runs one namespace's pods as local processes, each on its own loopback address.

As a kubelet does, it resolves secrets and `$(NAME)`, gives volumes and the service account's token, probes
for readiness, and stops a pod in order: the preStop hook, SIGTERM, then the sidecars. Images are not used:
commands come from this environment, and paths and Service names are rewritten. Nothing is isolated.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from huggingface_hub.constants import HF_HUB_CACHE

from tests.support.kube_proxy import Proxy
from tests.support.processes import Process

TICK_SECS = 0.1
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_IMAGE_ENV = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    "HF_HUB_CACHE": HF_HUB_CACHE,
    "HF_HUB_OFFLINE": "1",
    "KUBECONFIG": os.devnull,
    "PYTHONDONTWRITEBYTECODE": "",
}


class Kubelet:
    """`adapt` may change a pod's spec before it runs. `.pods` has all that ever ran, by name."""

    def __init__(self, space, adapt):
        self.space, self.pods = space, {}
        self.closing = threading.Event()
        self._adapt = adapt
        self._free = set(range(2, 255))
        self._services = {}
        self._lock = threading.RLock()
        self._threads = ThreadPoolExecutor(64)
        self._work = [self._threads.submit(self._follow)]

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            for pod in list(self.pods.values()):
                print(pod.logs())
        self.closing.set()
        self._threads.shutdown()
        for proxy in self._services.values():
            proxy.close()
        self.check()

    def check(self):
        """Raises if a container has crashed, or had to be killed."""
        for work in self._work:
            if work.done() and (error := work.exception()):
                raise RuntimeError(f"a pod went wrong: {error}") from error

    def serving(self, labels):
        pods = list(self.pods.values())
        return [p for p in pods if p.ready and not p.deleted.is_set() and labels.items() <= p.labels.items()]

    def service(self, name):
        """An address that leads to the Service's ready pods."""
        with self._lock:
            if name not in self._services:
                spec = self.space.get(f"services/{name}")["spec"]
                (port,) = spec["ports"]

                def backends():
                    return [(p.address, p.port(port["targetPort"])) for p in self.serving(spec["selector"])]

                self._services[name] = Proxy(self._take_address(), port["port"], backends)
            return self._services[name].address

    def _take_address(self):
        """The lowest, so that addresses are soon used again."""
        with self._lock:
            self._free.remove(number := min(self._free))
            return f"127.0.0.{number}"

    def _follow(self):
        while not self.closing.wait(TICK_SECS):
            listed = {pod["metadata"]["name"]: pod for pod in self.space.list("pods")}
            for name in listed.keys() - self.pods.keys():
                self._adapt(listed[name]["spec"])
                self.pods[name] = Pod(self, listed[name], self._take_address())
                self._work.append(self._threads.submit(self._run, self.pods[name]))
            for name, pod in self.pods.items():
                if name not in listed or listed[name]["metadata"].get("deletionTimestamp"):
                    pod.deleted.set()

    def _run(self, pod):
        with ExitStack() as stack:
            pod.run(stack)
        with self._lock:
            self._free.add(int(pod.address.rpartition(".")[2]))


class Pod:
    def __init__(self, kubelet, manifest, address):
        self.name, self.labels = manifest["metadata"]["name"], manifest["metadata"]["labels"]
        self.spec, self.address = manifest["spec"], address
        (self.main,) = self.spec["containers"]
        self.ready, self.deleted = False, threading.Event()
        self.processes = {}
        self._final_logs = None
        self._kubelet, self._space = kubelet, kubelet.space

    def port(self, name):
        return next(port["containerPort"] for port in self.main["ports"] if port["name"] == name)

    def url(self, port):
        return f"http://{self.address}:{self.port(port)}"

    def logs(self, last=3000):
        logs = self._final_logs or {name: process.log for name, process in self.processes.items()}
        return "\n".join(f"--- {self.name}/{name}\n{log[-last:]}" for name, log in logs.items())

    def run(self, stack):
        self._space.create(
            f"pods/{self.name}/binding", {"metadata": {"name": self.name}, "target": {"name": "local"}}
        )
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvroute-pod-")))
        sidecars = self.spec.get("initContainers", [])
        assert all(each.get("restartPolicy") == "Always" for each in sidecars)
        for container in (*sidecars, self.main):
            self.processes[container["name"]] = stack.enter_context(self._start(container, folder))
        try:
            self._space.report(self.name, self.address, ready=False)
            self._live()
            if self.deleted.is_set() and not self._kubelet.closing.is_set():
                self._terminate(sidecars)
        finally:
            self.ready = False
            self._final_logs = {name: process.log for name, process in self.processes.items()}

    def _live(self):
        while not (self.deleted.wait(TICK_SECS) or self._kubelet.closing.is_set()):
            for name, process in self.processes.items():
                if (status := process.popen.poll()) is not None:
                    assert self.spec["restartPolicy"] == "Never", (
                        f"{name} exited with {status}\n{self.logs()}"
                    )
                    self._space.report(
                        self.name, self.address, ready=False, phase="Failed" if status else "Succeeded"
                    )
                    return
            if not self.ready and all(
                self._probe(f"{kind}Probe") for kind in ("startup", "liveness", "readiness")
            ):
                self.ready = True
                self._space.report(self.name, self.address, ready=True)

    def _probe(self, kind):
        with suppress(OSError, httpx.TransportError):
            match self.main.get(kind):
                case {"httpGet": {"path": path, "port": port}}:
                    return httpx.get(self.url(port) + path, trust_env=False, verify=False).is_success
                case {"tcpSocket": {"port": port}}:
                    socket.create_connection((self.address, self.port(port)), timeout=5).close()
                case {"exec": {"command": command}}:
                    env = self.processes[self.main["name"]].env
                    return subprocess.run(command, env=env, capture_output=True).returncode == 0
            return True
        return False

    def _terminate(self, sidecars):
        deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
        if hook := self.main.get("lifecycle", {}).get("preStop"):
            env = self.processes[self.main["name"]].env
            subprocess.run(hook["exec"]["command"], env=env, check=True, timeout=deadline - time.monotonic())
        for container in (self.main, *reversed(sidecars)):
            self.processes[container["name"]].stop(deadline - time.monotonic())
        self._space.delete(f"pods/{self.name}", gracePeriodSeconds=0)

    def _start(self, container, folder):
        mounts = {each["mountPath"]: folder / each["name"] for each in container.get("volumeMounts", [])}
        for place in mounts.values():
            self._fill(place)
        env = {}
        for variable in container.get("env", []):
            env[variable["name"]] = self._value(variable, env, mounts)
        words = [
            self._localize(word, env, mounts) for word in (*container["command"], *container.get("args", []))
        ]
        if _ACCOUNT in mounts:
            token = self._space.token(self.spec["serviceAccountName"])
            env["KUBECONFIG"] = str(
                self._space.cluster.write_kubeconfig(mounts[_ACCOUNT], token, self._space.name)
            )
        return Process(words, _IMAGE_ENV | env)

    def _fill(self, place):
        place.mkdir(exist_ok=True)
        volume = next(each for each in self.spec["volumes"] if each["name"] == place.name)
        if "secret" in volume:
            for key, value in self._space.get(f"secrets/{volume['secret']['secretName']}")["data"].items():
                (place / key).write_bytes(b64decode(value))
        if "configMap" in volume:
            for key, text in self._space.get(f"configmaps/{volume['configMap']['name']}")["data"].items():
                (place / key).write_text(text)

    def _value(self, variable, env, mounts):
        match variable.get("valueFrom"):
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.address
            case {"secretKeyRef": {"name": name, "key": key}}:
                return b64decode(self._space.get(f"secrets/{name}")["data"][key]).decode()
        return self._localize(variable["value"], env, mounts)

    def _localize(self, text, env, mounts):
        if mounts:
            text = re.sub(
                rf"(?<![\w.-])({'|'.join(map(re.escape, mounts))})\b", lambda m: str(mounts[m[1]]), text
            )
        text = re.sub(rf"([\w-]+)\.{self._space.name}\.svc", lambda m: self._kubelet.service(m[1]), text)
        text = re.sub(r"\$\((\w+)\)", lambda m: env.get(m[1], m[0]), text)
        assert "0.0.0.0" not in text, "set listenAddress to $(POD_IP): tests stay on loopback"
        return text
