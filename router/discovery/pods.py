"""Ready pods that match a selector: listed once, then watched, and listed again after any fault."""

import asyncio
import os
import random
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, NoReturn

from lightkube import ApiError, AsyncClient, KubeConfig
from lightkube.resources import core_v1
from lightkube.types import PatchType

from replica.command.errors import UsageError
from replica.command.urls import server_url
from router.discovery.options import DiscoveryOptions
from router.discovery.roster import Pod, Roster
from router.discovery.source import Source

VLLM_PORT = 8000
WATCH_SECS = 60.0
"""A connection that died in silence looks like a quiet watch, so each is opened again this often."""
RETRY_SECS = (0.25, 1.0, 2.0, 5.0)
PAGE = 100
"""Pods in one reply. Decoding it stalls every stream."""


class _Serving(NamedTuple):
    created: str
    url: str
    pod: Pod


class Pods(Source):
    def __init__(self, options: DiscoveryOptions, roster: Roster) -> None:
        super().__init__("kubernetes", roster)
        self._options = options
        self._serving: dict[str, _Serving] = {}
        try:
            self._client = _connect()
        except Exception as error:  # a broken file raises whatever its parser meets
            cause = _explain(error).splitlines()[0]
            raise UsageError(
                f"--service-discovery needs a pod's service account, or a kubeconfig file: {cause}"
            ) from None
        self._namespace = options.service_discovery_namespace or self._client.namespace

    async def run(self) -> NoReturn:
        pauses = iter(RETRY_SECS)
        try:
            while True:
                try:
                    version = await self._list()
                    while True:
                        version = await self._watch(version)
                        pauses = iter(RETRY_SECS)
                except Exception as error:  # whatever the API server does, the router goes on
                    if not (isinstance(error, ApiError) and error.status.code == 410):  # an expired watch
                        self.failed(_explain(error))
                await asyncio.sleep(next(pauses, RETRY_SECS[-1]) * random.uniform(0.5, 1))
                # The cluster's certificate may have been rotated, as its tokens are.
                with suppress(Exception):
                    old, self._client = self._client, _connect()
                    await old.close()
        finally:
            await self._client.close()

    async def annotate(self, pod: Pod, annotations: dict[str, str]) -> None:
        # The uid makes the patch fail on another pod that has since taken the name.
        patch = {"metadata": {"uid": pod.uid, "annotations": annotations}}
        try:
            await self._client.patch(
                core_v1.Pod, pod.name, patch, namespace=pod.namespace, patch_type=PatchType.MERGE
            )
        except Exception as error:
            raise OSError(_explain(error)) from None

    async def _list(self) -> str:
        labels: Any = self._options.labels
        listing = self._client.list(core_v1.Pod, namespace=self._namespace, labels=labels, chunk_size=PAGE)
        found = [self._read(pod) async for pod in listing]
        self._serving = {serving.pod.uid: serving for serving in found if serving}
        self._report()
        return listing.resourceVersion

    async def _watch(self, version: str) -> str:
        labels: Any = self._options.labels
        events: Any = self._client.watch(
            core_v1.Pod, namespace=self._namespace, labels=labels, resource_version=version
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(WATCH_SECS), aclosing(events):
                async for kind, pod in events:
                    version, uid = pod.metadata.resourceVersion, pod.metadata.uid
                    before = self._serving.pop(uid, None)
                    if serving := None if kind == "DELETED" else self._read(pod):
                        self._serving[uid] = serving
                    if serving != before:
                        self._report()
        return version

    def _report(self) -> None:
        # A pod on a lost node keeps an address that has passed to another. The newer one has it.
        self.saw({serving.url: serving.pod for serving in sorted(self._serving.values())})

    def _read(self, pod: Any) -> _Serving | None:
        meta, status = pod.metadata, pod.status
        ready = any(each.type == "Ready" and each.status == "True" for each in status.conditions or ())
        if meta.deletionTimestamp or not (ready and status.phase == "Running" and status.podIP):
            return None
        host = f"[{status.podIP}]" if ":" in status.podIP else status.podIP
        url = server_url(f"http://{host}:{self._options.service_discovery_port or _port(pod)}")
        return _Serving(str(meta.creationTimestamp), url, Pod(meta.namespace, meta.name, meta.uid))


def _port(pod: Any) -> int:
    ports = [port for container in pod.spec.containers for port in container.ports or ()]
    return int(min(ports, key=lambda port: port.name != "http").containerPort) if ports else VLLM_PORT


def _connect() -> AsyncClient:
    """As with kubectl, KUBECONFIG comes before the pod's own service account."""
    named = os.environ.get("KUBECONFIG", "").split(os.pathsep)[0]
    config = KubeConfig.from_file(named) if named else KubeConfig.from_env()
    # A proxy in the environment is there for downloads, and cannot reach the cluster's own address.
    return AsyncClient(config, trust_env=False)


def _explain(error: Exception) -> str:
    if isinstance(error, ApiError):
        advice = "; its Role must allow that" if error.status.code == 403 else ""
        return f"the API server answers {error.status.code}: {error.status.message}{advice}"
    return f"{type(error).__name__}: {error}".removesuffix(": ")
