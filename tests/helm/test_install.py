"""Each mode of the chart on a real API server, which validates far more than `helm lint` does."""

import pytest

from tests.support.kube import example
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration

OPERATORS_KINDS = {
    "monitoring.coreos.com/v1": ["ServiceMonitor", "PodMonitor", "PrometheusRule"],
    "gateway.networking.k8s.io/v1": ["HTTPRoute"],
    "keda.sh/v1alpha1": ["ScaledObject"],
}
BUILT_IN = (
    "deployments,pods,services,secrets,configmaps,serviceaccounts,roles,rolebindings,pdb,netpol,ingress,hpa"
)
PROMETHEUS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]

MODES = {
    "defaults": {},
    "four-h100s": example("four-h100s"),
    "cpu": example("cpu"),
    "routers-only": example("routers-only"),
    "routers-for-urls": {
        "vllm": {"enabled": False},
        "existing": {"urls": ["http://127.0.0.2:8000"], "keySecret": {"name": "theirs"}},
        "redis": {"enabled": False},
    },
    "external-redis-and-hpa": {
        "redis": {
            "enabled": False,
            "external": {"url": "rediss://cache:6380/1", "passwordSecret": {"name": "cache"}},
        },
        "auth": {"existingSecret": "ours"},
        "autoscaling": {"enabled": True, "kind": "hpa"},
        "service": {"type": "NodePort"},
        "ipv6": True,
    },
    "several-models-with-every-switch": {
        "models": {"chat": {}, "code": {"model": "Qwen/Qwen3-32B", "gpus": 2, "podLabels": {"team": "1"}}},
        "vllm": {
            "cacheVolume": {"persistentVolumeClaim": {"claimName": "models"}},
            "nodeSelector": {"gpu": "h100"},
        },
        "huggingFace": {"token": "hf_example"},
        "imagePullSecrets": [{"name": "registry"}],
        "auth": {"tenantsSecret": "tenants"},
        "ingress": {
            "enabled": True,
            "hosts": ["*.example.com"],
            "tls": [{"secretName": "tls"}],
            "className": "nginx",
        },
        "httpRoute": {"enabled": True, "hostnames": ["llm.example.com"]},
        "monitoring": dict.fromkeys(["serviceMonitor", "podMonitor", "alerts", "dashboard"], True),
        "networkPolicy": dict.fromkeys(["clientsFrom", "adminFrom", "replicasFrom"], PROMETHEUS),
        "autoscaling": {"enabled": True},
    },
}


@pytest.fixture(scope="module", autouse=True)
def operators_kinds(cluster):
    """Only their names: the operators' own schemas are not at hand."""
    for api_version, kinds in OPERATORS_KINDS.items():
        group, version = api_version.split("/")
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        for kind in kinds:
            names = {"kind": kind, "plural": f"{kind.lower()}s"}
            approval = {"api-approved.kubernetes.io": "unapproved, for tests"}
            body = {
                "metadata": {"name": f"{names['plural']}.{group}", "annotations": approval},
                "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
            }
            cluster.api.post(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=body
            ).raise_for_status()
            eventually(lambda path=f"/apis/{api_version}/{names['plural']}": cluster.api.get(path).is_success)


def leftovers(space):
    kinds = ",".join([BUILT_IN, *(kind for kinds in OPERATORS_KINDS.values() for kind in kinds)])
    return space.run("kubectl", "get", kinds, "--selector=app.kubernetes.io/instance=demo", "--output=name")


def secrets_of(space):
    return [each["data"] for each in space.list("secrets", "app.kubernetes.io/instance=demo")]


@pytest.mark.parametrize("mode", MODES)
def test_installs_upgrades_and_uninstalls(space, mode):
    values = MODES[mode]
    space.deploy("install", values)
    wanted = sum(each["spec"]["replicas"] for each in space.list("apps/deployments"))
    eventually(lambda: len(space.list("pods")) == wanted, timeout=60)  # so Pod Security admits them
    keys = secrets_of(space)

    space.deploy("upgrade", values | {"image": {"tag": "next"}})
    eventually(lambda: any(p["spec"]["containers"][0]["image"] == "kvroute:next" for p in space.list("pods")))
    assert secrets_of(space) == keys
    assert leftovers(space)

    space.run("helm", "uninstall", "demo")
    eventually(lambda: not space.list("pods"), timeout=120)
    assert leftovers(space) == ""


def test_an_upgrade_leaves_an_autoscaled_fleet_at_its_size(space):
    def size():
        return space.get("apps/deployments/demo-kvroute-vllm")["spec"]["replicas"]

    space.deploy("install", {"vllm": {"replicas": 3}})
    space.deploy("upgrade", {"autoscaling": {"enabled": True}})
    assert size() == 3
    space.patch("apps/deployments/demo-kvroute-vllm/scale", {"spec": {"replicas": 5}})
    space.deploy("upgrade", {"autoscaling": {"enabled": True}, "image": {"tag": "next"}})
    assert size() == 5


def rights(space, account_space):
    """What the routers' account may do in `space`, beyond what any account may."""

    def of(account):
        with space.cluster.client(account_space.token(account)) as client:
            path, body = (
                "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews",
                {"spec": {"namespace": space.name}},
            )
            rules = client.post(path, json=body).raise_for_status().json()["status"]["resourceRules"]
        return {
            (verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]
        }

    return of("demo-kvroute") - of("default")


def test_the_routers_may_only_watch_pods_and_patch_them_only_under_autoscaling(space):
    watching = {("list", "pods"), ("watch", "pods")}
    space.deploy("install", {})
    eventually(lambda: rights(space, space) == watching)
    space.deploy("upgrade", {"autoscaling": {"enabled": True}})
    eventually(lambda: rights(space, space) == watching | {("patch", "pods")})


def test_routers_for_pods_in_another_namespace_get_rights_only_there(space):
    theirs = space.cluster.namespace()
    existing = {"selector": {"app": "vllm"}, "namespace": theirs.name, "isolate": True}
    space.deploy("install", {"vllm": {"enabled": False}, "existing": existing})
    eventually(lambda: rights(theirs, space) == {("list", "pods"), ("watch", "pods")})
    assert rights(space, space) == set()
    (policy,) = theirs.list("networking.k8s.io/networkpolicies")
    assert policy["spec"]["podSelector"] == {"matchLabels": {"app": "vllm"}}
