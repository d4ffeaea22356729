"""What the chart renders, and what it refuses."""

import json

import pytest
import yaml

from replica.command.options import parse
from replica.launch import offload
from replica.launch.arguments import VllmArguments
from replica.publish import PublishOptions
from router.settings import Settings
from tests.support.kube import CHART, ToolError, example, render, run

pytestmark = pytest.mark.integration


def pod(objects, name):
    return objects[f"Deployment/demo-kvroute-{name}"]["spec"]["template"]["spec"]


def vllm(objects, name="vllm"):
    (container,) = pod(objects, name)["containers"]
    return container, VllmArguments(container["args"][1:])


def env(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def volume(spec, name):
    return next(
        {k: v for k, v in each.items() if k != "name"} for each in spec["volumes"] if each["name"] == name
    )


def settings(objects):
    return parse(Settings, pod(objects, "router")["containers"][0]["args"], "kvroute serve")


@pytest.fixture(scope="module")
def default():
    return render()


def test_lint_passes():
    run("helm", "lint", "--strict", "--kube-version", "1.34.0", CHART)


def test_no_values_give_a_whole_gpu_fleet(default):
    container, arguments = vllm(default)
    assert default["Deployment/demo-kvroute-router"]["spec"]["replicas"] == 2
    assert container["image"].startswith("vllm/vllm-openai:")
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert arguments.count("--max-num-seqs") == 256
    ours = json.loads(offload.flags(32 << 30, "")[1])
    assert arguments.json("--kv-transfer-config") | {"engine_id": ""} == ours
    labels = default["Deployment/demo-kvroute-vllm"]["spec"]["template"]["metadata"]["labels"]
    assert settings(default).labels.items() <= labels.items()
    assert {name.split("/")[0] for name in default} >= {"NetworkPolicy", "PodDisruptionBudget", "Role"}


def test_no_pod_gets_variables_from_services_and_only_the_routers_get_a_token(default):
    pods = {name: pod(default, name) for name in ("router", "vllm", "redis")}
    pods["test"] = default["Pod/demo-kvroute-test"]["spec"]
    assert not any(spec["enableServiceLinks"] for spec in pods.values())
    assert [name for name, spec in pods.items() if spec["automountServiceAccountToken"]] == ["router"]


def test_events_stay_inside_the_pod_and_only_routers_reach_it(default):
    events = vllm(default)[1].json("--kv-events-config")
    assert {events[key].rpartition("/")[0] for key in ("endpoint", "replay_endpoint")} == {"ipc:///events"}
    assert "emptyDir" in volume(pod(default, "vllm"), "events")
    routers = default["Deployment/demo-kvroute-router"]["spec"]["selector"]
    policy = default["NetworkPolicy/demo-kvroute-replicas"]["spec"]
    assert policy["podSelector"]["matchLabels"] == settings(default).labels
    assert policy["ingress"] == [{"ports": [{"port": "http"}], "from": [{"podSelector": routers}]}]


@pytest.mark.parametrize(
    ("values", "cache_gi", "shared_gi"),
    [
        (example("four-h100s")["vllm"], 80, 82),
        ({"memoryGi": 16}, 4, 6),
        ({"gpus": 8, "memoryGi": 1500}, 750, 766),
        ({"offloading": {"enabled": False}, "memoryGi": 8}, 0, 2),
        ({"gpus": 0}, 0, 1),
        ({"env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}, 0, 2),
        ({"extraArgs": ["--kv_offloading_size", 20]}, 0, 64),
    ],
)
def test_the_offloaded_cache_fits_shared_memory_and_the_limit(values, cache_gi, shared_gi):
    objects = render({"vllm": values})
    container, arguments = vllm(objects)
    sizes = arguments.json("--kv-transfer-config").get("kv_connector_extra_config", {})
    assert sizes.get("cpu_bytes_to_use", 0) == cache_gi << 30
    assert volume(pod(objects, "vllm"), "shared-memory")["emptyDir"]["sizeLimit"] == f"{shared_gi}Gi"
    assert shared_gi <= int(container["resources"]["limits"]["memory"].removesuffix("Gi"))


def test_each_model_overrides_the_shared_values_even_with_zero_or_false():
    shared = {"servedName": "main", "cacheVolume": {"persistentVolumeClaim": {"claimName": "models"}}}
    models = {
        "a": {},
        "b": {"model": "org/b", "gpus": 2, "replicas": 0, "offloading": {"enabled": False}},
        "c": {"gpus": 4, "memoryGi": 128, "extraArgs": ["-pp", 4], "cacheVolume": {"emptyDir": {}}},
        "off": {"enabled": False},
    }
    objects = render({"vllm": shared, "models": models})
    a, b, c = (vllm(objects, name)[1] for name in "abc")
    assert [each.text("--served-model-name") for each in (a, b, c)] == ["main", "org/b", "main"]
    assert [each.count("--tensor-parallel-size") for each in (a, b, c)] == [1, 2, 1]
    assert ["--kv-transfer-config" in each for each in (a, b, c)] == [True, False, True]
    assert objects["Deployment/demo-kvroute-b"]["spec"]["replicas"] == 0
    assert volume(pod(objects, "c"), "cache") == {"emptyDir": {}}
    assert not {"Deployment/demo-kvroute-off", "Deployment/demo-kvroute-vllm"} & objects.keys()


def test_the_users_text_and_numbers_arrive_unchanged():
    odd = """{"a": "it's: #1"}\nb"""
    values = {"extraArgs": ["--max-model-len", 1048576, odd], "env": {"A": odd, "B": 1000000, "HOME": "/x"}}
    container, _ = vllm(render({"vllm": values}))
    assert container["args"][-2:] == ["1048576", odd]
    assert [each["value"] for each in container["env"] if each["name"] in values["env"]] == [
        odd,
        "1000000",
        "/x",
    ]


def test_the_routers_get_the_flags_that_change_a_prompts_tokens():
    shared = ["--default_chat_template_kwargs", '{"a": "b=c"}', "--chat-template={{ messages }}"]
    models = {
        "a": {"model": "org/a", "extraArgs": ["--tokenizer", "org/t", "--tokenizer-mode=hf", *shared]},
        "b": {"model": "org/b", "extraArgs": [*shared, "--chat-template-content-format=openai"]},
    }
    found = settings(render({"models": models}))
    assert (found.tokenizer, found.default_chat_template_kwargs) == (["org/a=org/t"], {"a": "b=c"})
    assert (found.chat_template, found.chat_template_content_format) == ("{{ messages }}", "auto")
    assert settings(render({"vllm": {"extraArgs": ["--chat-template=/in/vllm.jinja"]}})).chat_template is None


def test_the_routers_can_write_a_recording(default):
    mounts = pod(default, "router")["containers"][0]["volumeMounts"]
    assert str(settings(default).record_folder) in {m["mountPath"] for m in mounts if not m.get("readOnly")}


def test_on_ipv6_the_publisher_names_its_replica_as_the_routers_do():
    objects = render({"ipv6": True})
    (publisher,) = pod(objects, "vllm")["initContainers"]
    words = [word.replace("$(POD_IP)", "fd00::5") for word in publisher["args"]]
    options = parse(PublishOptions, [*words, "--redis-url", env(publisher)["KVROUTE_REDIS_URL"]], "publish")
    assert options.worker_url == "http://[fd00::5]:8000"
    assert settings(objects).host == vllm(objects)[1].text("--host") == "::"


@pytest.mark.parametrize(
    ("values", "keyed"),
    [
        ({}, False),
        ({"ingress": {"enabled": True}}, True),
        ({"httpRoute": {"enabled": True}}, True),
        ({"service": {"type": "LoadBalancer"}}, True),
        ({"ingress": {"enabled": True}, "auth": {"requireKey": False}}, False),
        ({"auth": {"requireKey": True}}, True),
        ({"vllm": {"enabled": False}, "existing": {"urls": ["http://a"], "keySecret": {"name": "k"}}}, True),
    ],
)
def test_an_exposed_router_demands_a_key(values, keyed):
    assert ("KVROUTE_API_KEY" in env(pod(render(values), "router")["containers"][0])) is keyed


def test_the_hub_token_reaches_replicas_and_routers_only_through_a_secret():
    objects = render({"huggingFace": {"token": "hf_example"}})
    for name in ("router", "vllm"):
        reference = env(pod(objects, name)["containers"][0])["HF_TOKEN"]["secretKeyRef"]
        assert reference["key"] in objects[f"Secret/{reference['name']}"]["data"]
    assert "hf_example" not in json.dumps(objects)


def test_routers_alone_find_existing_replicas_each_way():
    existing = {
        "selector": {"app": "vllm"},
        "port": 81,
        "urls": ["http://a:1", "http://b:2"],
        "dns": ["http://c:3"],
    }
    found = settings(render({"vllm": {"enabled": False}, "existing": existing}))
    assert (found.labels, found.service_discovery_port) == ({"app": "vllm"}, 81)
    assert (found.worker_urls, found.service_discovery_dns) == (existing["urls"], existing["dns"])


@pytest.mark.parametrize("kind", ["keda", "hpa"])
def test_autoscaling_and_alerts_read_this_releases_routers(kind, tmp_path):
    objects = render({"autoscaling": {"enabled": True, "kind": kind}, "monitoring": {"alerts": True}})
    assert settings(objects).annotate_deletion_cost
    assert "replicas" not in objects["Deployment/demo-kvroute-vllm"]["spec"]
    scraped = objects["ServiceMonitor/demo-kvroute"]["spec"]["selector"]["matchLabels"].items()
    services = [each["metadata"] for each in objects.values() if each["kind"] == "Service"]
    (job,) = [each["name"] for each in services if scraped <= each["labels"].items()]
    ours = f'{{namespace="models",job="{job}"'

    groups = [
        g for each in objects.values() if each["kind"] == "PrometheusRule" for g in each["spec"]["groups"]
    ]
    if kind == "keda":
        query = objects["ScaledObject/demo-kvroute-vllm"]["spec"]["triggers"][0]["metadata"]["query"]
        groups.append({"name": "keda", "rules": [{"record": "query", "expr": query}]})
    queries = [rule["expr"] for group in groups for rule in group["rules"]]
    assert f'max(kvroute_desired_replicas{ours},model="Qwen/Qwen3-8B"}})' in queries
    assert all(query.count("{") == query.count(ours) > 0 for query in queries)
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_long_release_names_stay_apart_and_leave_room_for_kedas_prefix():
    values = {"models": {"a" * 16: {}}, "autoscaling": {"enabled": True}}
    one, other = (render(values, release="x" * 52 + end) for end in "ab")
    assert not one.keys() & other.keys()
    assert max(len("keda-hpa-" + each["metadata"]["name"]) for each in one.values()) <= 63


def test_the_schema_closes_every_object_that_it_describes():
    def objects(node):
        if isinstance(node, dict):
            yield from [node] if "properties" in node else []
            for child in node.values():
                yield from objects(child)

    described = list(objects(json.loads((CHART / "values.schema.json").read_text())))
    assert {each.get("additionalProperties") for each in described} == {False}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"modle": "x"}, "modle"),
        ({"vllm": {"offloading": {"sizeGb": 3}}}, "sizeGb"),
        ({"models": {"a": {"replica": 3}}}, "replica"),
        ({"models": {"router": {}}}, "router"),
        ({"router": {"policy": "cache-aware"}}, "cache_aware"),
        ({"vllm": {"offloading": {"sizeGi": 60}}}, "vllm.memoryGi is 64, .* raise it to 72"),
        ({"models": {"big": {"gpus": 8}}}, "models.big.memoryGi is 64, .* raise it to 97"),
        ({"vllm": {"extraArgs": ["--api_key=hidden"]}}, "cannot hold --api_key, which"),
        ({"vllm": {"extraArgs": ["-dp", "2"]}}, "data parallelism"),
        ({"vllm": {"enabled": False}}, "needs existing.selector"),
        ({"existing": {"selector": {"app": "vllm"}}}, "needs vllm.enabled=false"),
        ({"redis": {"enabled": False}}, "needs redis.external.url"),
        ({"redis": {"external": {"url": "redis://a"}}}, "needs redis.enabled=false"),
        ({"redis": {"enabled": False, "external": {"url": "redis://:pw@a"}}}, "passwordSecret"),
        ({"monitoring": {"podMonitor": True}}, "replicasFrom"),
        ({"autoscaling": {"enabled": True}, "models": {"a": {}, "b": {}}}, "both serve"),
    ],
)
def test_wrong_values_are_refused_with_their_cause(values, message):
    with pytest.raises(ToolError, match=message):
        render(values)
