"""A real Kubernetes control plane on loopback, with no nodes; and Helm, with and without it."""

import itertools
import json
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import httpx
import yaml

from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
CONTROLLERS = "deployment,replicaset,garbagecollector,serviceaccount,root-ca-cert-publisher"

_numbers = itertools.count()


def tool(name):
    found = shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name)
    assert found, f"{name} is missing; `make tools` installs it"
    return found


class ToolError(Exception):
    pass


def run(name, *words, stdin=None, env=None):
    """Its output. No tool is shown the cluster of whoever runs the tests."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HELM_", "KUBE"))} | {
        "KUBECONFIG": os.devnull,
        **(env or {}),
    }
    command = [tool(name), *map(str, words)]
    done = subprocess.run(command, input=stdin, env=env, text=True, capture_output=True, timeout=400)
    if done.returncode:
        raise ToolError(f"{name} {words[0]}: {done.stderr}{done.stdout}")
    return done.stdout


def example(name):
    return yaml.safe_load((CHART / "examples" / f"{name}.yaml").read_text())


def render(values=None, release="demo"):
    """The chart's objects by `Kind/name`."""
    flags = ("--namespace", "models", "--kube-version", "1.34.0", "--values", "-")
    text = run("helm", "template", release, CHART, *flags, stdin=json.dumps(values or {}))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in yaml.safe_load_all(text) if each}


class Cluster:
    """`.api` is an administrator's HTTP client, and `.server` the API server's process."""

    def __init__(self, stack):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvroute-kube-")))
        self.url = f"https://127.0.0.1:{free_port()}"
        self._authority = self.folder / "certs/apiserver.crt"
        token = secrets.token_hex(16)
        self.server = stack.enter_context(self._start_server(self._start_etcd(stack), token))
        self.server.wait_until(lambda: self._authority.read_text().count("END CERTIFICATE") == 2)
        self.api = stack.enter_context(self.client(token))
        self.wait_until_ready()
        self.kubeconfig = self.write_kubeconfig(self.folder / "admin", token, "default")
        flags = ("--controllers", CONTROLLERS, "--secure-port=0", "--leader-elect=false")
        stack.enter_context(
            Process([tool("kube-controller-manager"), "--kubeconfig", self.kubeconfig, *flags])
        )

    def _start_etcd(self, stack):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        command = [
            *(tool("etcd"), "--data-dir", self.folder / "etcd", "--initial-cluster", f"default={peers}"),
            *("--listen-client-urls", clients, "--advertise-client-urls", clients),
            *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
        ]
        stack.enter_context(Process(command))
        return clients

    def _start_server(self, etcd, token):
        key, tokens = self.folder / "accounts.key", self.folder / "tokens.csv"
        run("openssl", "genrsa", "-out", key, 2048)
        tokens.write_text(f"{token},admin,1,system:masters\n")
        flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.url.rpartition(":")[2],
            "endpoint-reconciler-type": "none",  # it refuses a loopback address
            "cert-dir": self.folder / "certs",
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-account-issuer": "kvroute-tests",
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        return Process([tool("kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())])

    def wait_until_ready(self):
        self.server.wait_until(lambda: self.api.get("/readyz").is_success, timeout=180)

    def client(self, token):
        trust = ssl.create_default_context(cafile=self._authority)
        headers = {"authorization": f"Bearer {token}"}
        return httpx.Client(base_url=self.url, headers=headers, verify=trust, timeout=60, trust_env=False)

    def write_kubeconfig(self, folder, token, namespace):
        """As in a pod, the token is in a file of its own, `token`, that may be replaced."""
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(token)
        server = {"server": self.url, "certificate-authority": str(self._authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"tokenFile": str(folder / "token")}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}
            ],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        (folder / "config").chmod(0o600)
        return folder / "config"

    def namespace(self, **labels):
        name = f"test-{next(_numbers)}"
        self.api.post(
            "/api/v1/namespaces", json={"metadata": {"name": name, "labels": labels}}
        ).raise_for_status()
        space = Namespace(self, name)
        eventually(lambda: space.get("serviceaccounts/default"), timeout=120)
        return space


class Namespace:
    """Paths are relative to it, like `pods/NAME` or `apps/deployments`."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def _path(self, path):
        group, _, rest = path.partition("/")
        if group == "apps" or "." in group:
            return f"/apis/{group}/v1/namespaces/{self.name}/{rest}"
        return f"/api/v1/namespaces/{self.name}/{path}"

    def _call(self, method, path, **details):
        reply = self.cluster.api.request(method, self._path(path), **details)
        assert reply.is_success or (reply.status_code == 404 and method != "POST"), reply.text
        return reply.json() if reply.is_success else None

    def get(self, path):
        return self._call("GET", path)

    def list(self, path, selector=""):
        return self._call("GET", path, params={"labelSelector": selector})["items"]

    def create(self, path, body):
        return self._call("POST", path, json=body)

    def patch(self, path, body):
        return self._call("PATCH", path, json=body, headers={"content-type": "application/merge-patch+json"})

    def delete(self, path, **options):
        return self._call("DELETE", path, json=options)

    def token(self, account):
        return self.create(f"serviceaccounts/{account}/token", {"spec": {}})["status"]["token"]

    def report(self, pod, address, *, ready, phase="Running"):
        """What a kubelet would say of a pod."""
        conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": _now()}]
        status = {"phase": phase, "podIP": address, "podIPs": [{"ip": address}], "conditions": conditions}
        self.patch(f"pods/{pod}/status", {"status": status})

    def run(self, name, *words, stdin=None):
        """Helm or kubectl, as the administrator."""
        env = {"KUBECONFIG": str(self.cluster.kubeconfig), "HOME": str(self.cluster.folder)}
        return run(name, *words, "--namespace", self.name, stdin=stdin, env=env)

    def deploy(self, verb, values, release="demo"):
        return self.run("helm", verb, release, CHART, "--values", "-", stdin=json.dumps(values))


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@contextmanager
def run_cluster():
    with ExitStack() as stack:
        yield Cluster(stack)
