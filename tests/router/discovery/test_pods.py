"""Discovery in a real router, against a real API server."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from router.app import Router
from router.discovery import pods
from router.settings import Settings
from tests.support.emulated import one_replica
from tests.support.kube import run_cluster
from tests.support.ports import free_port
from tests.support.waiting import eventually, eventually_async

pytestmark = pytest.mark.integration

PORT = free_port()
RBAC = "rbac.authorization.k8s.io"


@pytest.fixture(scope="module")
def cluster():
    with run_cluster() as started:
        yield started


@pytest.fixture
def space(cluster, tmp_path, monkeypatch):
    space = cluster.namespace()
    space.create("serviceaccounts", {"metadata": {"name": "router"}})
    monkeypatch.setenv(
        "KUBECONFIG", str(cluster.write_kubeconfig(tmp_path, space.token("router"), space.name))
    )
    monkeypatch.setattr(pods, "RETRY_SECS", (0.2,))
    return space


def grant(space, *verbs):
    name = {"name": "-".join(verbs)}
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": verbs}
    space.create(f"{RBAC}/roles", {"metadata": name, "rules": [rule]})
    accounts = {"kind": "Group", "name": f"system:serviceaccounts:{space.name}"}
    space.create(
        f"{RBAC}/rolebindings", {"metadata": name, "roleRef": {"kind": "Role"} | name, "subjects": [accounts]}
    )
    # The server judges by a cache of its own, which learns of the binding a moment later.
    asked = {"namespace": space.name, "resource": "pods", "verb": verbs[0]}
    review = {"spec": {"groups": [accounts["name"]], "resourceAttributes": asked}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    eventually(lambda: space.cluster.api.post(path, json=review).json()["status"]["allowed"])


def start_pod(space, name, number, *, ready=True, app="vllm"):
    ports = [{"name": "other", "containerPort": 1}, {"name": "http", "containerPort": PORT}]
    spec = {"nodeName": "local", "containers": [{"name": "vllm", "image": "none", "ports": ports}]}
    space.create("pods", {"metadata": {"name": name, "labels": {"app": app}}, "spec": spec})
    space.report(name, f"127.0.0.{number}", ready=ready)


def restart(cluster):
    cluster.server.kill()
    cluster.server.start()
    cluster.wait_until_ready()


def url(number):
    return f"http://127.0.0.{number}:{PORT}"


@asynccontextmanager
async def started(**settings):
    router = Router(
        Settings(**{"tokenizer": ["none"], "service_discovery": True, "selector": ["app=vllm"]} | settings)
    )
    try:
        await router.start()
        await asyncio.wait_for(router.discovery.listed(), 60)
        yield router
    finally:
        await router.close()


def serving(router):
    return {address for address, replica in router.fleet.replicas.items() if not replica.draining}


async def comes_to(router, *numbers):
    await eventually_async(lambda: serving(router) == set(map(url, numbers)), timeout=90)


def is_up(router):
    (metric,) = router.discovery.metrics()
    return metric.samples[0].value == 1


async def test_ready_pods_are_replicas_until_they_terminate(space, monkeypatch):
    monkeypatch.setattr(pods, "PAGE", 2)
    grant(space, "list", "watch")
    for number in (2, 3, 4):
        start_pod(space, f"vllm-{number}", number)
    start_pod(space, "loading", 5, ready=False)
    start_pod(space, "stranger", 6, app="other")
    async with started(worker_urls=[url(4)]) as router:
        assert serving(router) == {url(2), url(3), url(4)}
        assert router.discovery.pods[url(2)].name == "vllm-2"
        space.report("loading", "127.0.0.5", ready=True)
        await comes_to(router, 2, 3, 4, 5)
        space.delete("pods/vllm-4", gracePeriodSeconds=0)
        space.delete("pods/vllm-2", gracePeriodSeconds=600)  # still there, and still ready
        await comes_to(router, 3, 4, 5)
        space.report("vllm-3", "127.0.0.3", ready=False)
        space.patch("pods/loading", {"metadata": {"labels": {"app": "debugged"}}})
        await comes_to(router, 4)


async def test_a_reused_address_starts_with_an_empty_index(space):
    grant(space, "list", "watch")
    start_pod(space, "a-lost", 2)
    async with one_replica(host="127.0.0.2", port=PORT), started() as router:
        (old,) = await eventually_async(lambda: router.fleet.engines)
        await asyncio.sleep(1.1)  # pods' ages are in whole seconds
        start_pod(space, "a-heir", 2)
        await eventually_async(lambda: router.fleet.engines not in ([], [old]))
        assert router.discovery.pods[url(2)].name == "a-heir"
        (new,) = router.fleet.engines
        space.delete("pods/a-lost", gracePeriodSeconds=0)
        start_pod(space, "later", 3)
        await comes_to(router, 2, 3)
        assert router.fleet.engines == [new]


async def test_an_expired_watch_lists_again_without_alarm(space, monkeypatch, caplog):
    grant(space, "list", "watch")
    restart(space.cluster)  # it keeps no events from before
    listings, list_pods = [], pods.Pods._list

    async def first_from_long_ago(self):
        listings.append(await list_pods(self))
        return listings[-1] if len(listings) > 1 else "1"

    monkeypatch.setattr(pods.Pods, "_list", first_from_long_ago)
    async with started() as router:
        await eventually_async(lambda: len(listings) == 2)
        start_pod(space, "vllm", 2)
        await comes_to(router, 2)
    assert "cannot look" not in caplog.text


async def test_a_rotated_token_is_taken_up(space, tmp_path, monkeypatch):
    monkeypatch.setattr(pods, "WATCH_SECS", 0.2)
    grant(space, "list", "watch")
    async with started() as router:
        with space.cluster.client((tmp_path / "token").read_text()) as with_old_token:
            (tmp_path / "token").write_text(space.token("default"))
            space.delete("serviceaccounts/router")
            await eventually_async(lambda: with_old_token.get("/api").status_code == 401, interval=0.5)
        await asyncio.sleep(2 * pods.WATCH_SECS)
        start_pod(space, "vllm", 2)
        await comes_to(router, 2)
        assert is_up(router)


async def test_a_missing_right_is_named_and_can_be_granted_later(space, caplog):
    start_pod(space, "vllm", 2)
    async with started() as router:
        assert not is_up(router)
        assert any("cannot list" in getattr(record, "problem", "") for record in caplog.records)
        grant(space, "list", "watch")
        await comes_to(router, 2)


async def test_annotating_needs_patch_and_spares_a_pod_that_took_the_name(space):
    grant(space, "list", "watch")
    start_pod(space, "vllm", 2)
    async with started() as router:
        pod = router.discovery.pods[url(2)]
        with pytest.raises(OSError, match="403"):
            await router.discovery.annotate(pod, {"worth": "1"})
        grant(space, "patch")
        await router.discovery.annotate(pod, {"worth": "2"})
        with pytest.raises(OSError, match="uid"):
            await router.discovery.annotate(pod._replace(uid="another"), {"worth": "3"})
    assert space.get("pods/vllm")["metadata"]["annotations"] == {"worth": "2"}


async def test_the_replicas_stay_through_an_api_server_outage(space):
    grant(space, "list", "watch")
    start_pod(space, "vllm-2", 2)
    start_pod(space, "vllm-3", 3)
    async with started() as router:
        space.cluster.server.kill()
        await eventually_async(lambda: not is_up(router))
        await asyncio.sleep(1)
        assert serving(router) == {url(2), url(3)}
        # The router is held still meanwhile, so it gets no event for these changes.
        restart(space.cluster)
        space.delete("pods/vllm-2", gracePeriodSeconds=0)
        start_pod(space, "vllm-4", 4)
        await comes_to(router, 3, 4)
        assert is_up(router)


async def test_dns_discovery_needs_no_cluster():
    async with started(service_discovery=False, selector=[], service_discovery_dns=[url(9)]) as router:
        assert (serving(router), router.discovery.pods) == ({url(9)}, {})
