"""Pod annotations: how rarely they are written, and that Kubernetes acts on them."""

import asyncio
import socket
from types import SimpleNamespace

import aiohttp
import pytest

from router.app import Router
from router.discovery.roster import Pod
from router.scaling import deletion_costs, scaling
from router.scaling.deletion_costs import ANNOTATION, DeletionCosts
from router.settings import Settings
from tests.support.emulated import complete, one_replica
from tests.support.kube import run_cluster
from tests.support.ports import free_port
from tests.support.waiting import eventually_async

RBAC = "rbac.authorization.k8s.io"


def recorded(count, failing=False):
    writes = []

    async def annotate(pod, annotations):
        writes.append((pod.name, annotations[ANNOTATION]))
        if failing:
            raise OSError("the API server answers 403")

    pods = {str(number): Pod("space", str(number), str(number)) for number in range(count)}
    return DeletionCosts(SimpleNamespace(pods=pods, annotate=annotate)), writes


async def test_a_pod_is_written_again_only_for_a_real_change_and_not_at_once():
    costs, writes = recorded(1)
    for now, seconds in ((0, 2.0), (30, 9.0), (60, 2.2), (90, 9.0), (200, 1e12)):
        await costs.write({"0": seconds}, now)
    assert [value for _, value in writes] == ["2000", "9000", str(2**31 - 1)]


async def test_a_large_fleet_is_written_a_few_pods_at_a_time():
    costs, writes = recorded(20)
    worth = dict.fromkeys(map(str, range(20)), 1.0)
    await costs.write(worth, 0)
    assert len(writes) == deletion_costs.MOST_WRITES
    await costs.write(worth, 30)
    assert sorted(name for name, _ in writes) == sorted(worth)


async def test_a_refusal_ends_the_round_and_is_logged_once(caplog):
    costs, writes = recorded(3, failing=True)
    for now in (0, 30):
        await costs.write(dict.fromkeys("012", 1.0), now)
    assert (len(writes), costs.failures, len(caplog.records)) == (2, 2, 1)


@pytest.mark.integration
async def test_scaling_down_removes_the_pod_whose_cache_is_worth_least(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "APPRAISE_SECS", 0.2)
    monkeypatch.setattr(deletion_costs, "POD_SECS", 0.0)
    monkeypatch.setattr(deletion_costs, "FLOOR_SECS", 1e-4)  # instant replicas make any cache cheap
    port, labels = free_port(), {"app": "vllm"}
    with run_cluster() as cluster:
        space = cluster.namespace()
        allow_patching(space)
        kubeconfig = cluster.write_kubeconfig(tmp_path, space.token("router"), space.name)
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        container = {"name": "vllm", "image": "none", "ports": [{"containerPort": port}]}
        template = {"metadata": {"labels": labels}, "spec": {"nodeName": "local", "containers": [container]}}
        spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
        space.create("apps/replicasets", {"metadata": {"name": "vllm"}, "spec": spec})

        def costs():
            living = (
                pod["metadata"] for pod in space.list("pods") if "deletionTimestamp" not in pod["metadata"]
            )
            return {pod["name"]: int(pod.get("annotations", {}).get(ANNOTATION, -1)) for pod in living}

        await eventually_async(lambda: len(costs()) == 2, timeout=90)
        older, newer = costs()
        router = Router(
            Settings(
                tokenizer=["none"],
                service_discovery=True,
                selector=["app=vllm"],
                annotate_deletion_cost=True,
                warm_replicas=False,
            )
        )
        async with one_replica(host="127.0.0.2", port=port), one_replica(host="127.0.0.3", port=port):
            # Left to itself, Kubernetes would remove the pod that has been ready for the shorter time.
            space.report(older, "127.0.0.2", ready=True)
            await asyncio.sleep(2)
            space.report(newer, "127.0.0.3", ready=True)
            main = socket.create_server(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{main.getsockname()[1]}"
            try:
                await router.start()
                await router.server.listen(main, None)
                await eventually_async(
                    lambda: sum(e.available for e in router.fleet.engines) == 2, timeout=90
                )
                other = router.fleet.replicas[f"http://127.0.0.2:{port}"]
                other.draining = True
                router.fleet.suspect(other)
                async with aiohttp.ClientSession(url) as client:
                    for number in range(4):
                        await complete(client, [7] * 4000 + [number] * 20)
                router.fleet.add(other.url)
                await eventually_async(lambda: costs()[newer] > costs()[older] == 0, timeout=90, interval=0.2)
            finally:
                await router.close()
        space.patch("apps/replicasets/vllm", {"spec": {"replicas": 1}})
        await eventually_async(lambda: len(costs()) == 1, timeout=90)
        assert list(costs()) == [newer]


def allow_patching(space):
    name = {"name": "router"}
    space.create("serviceaccounts", {"metadata": name})
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch", "patch"]}
    space.create(f"{RBAC}/roles", {"metadata": name, "rules": [rule]})
    account = {"kind": "ServiceAccount", "namespace": space.name} | name
    space.create(
        f"{RBAC}/rolebindings", {"metadata": name, "roleRef": {"kind": "Role"} | name, "subjects": [account]}
    )
