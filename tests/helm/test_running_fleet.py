"""The chart's own containers, started by the real controllers and a stand-in kubelet."""

import json
import secrets
import threading
from base64 import b64decode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from redis import AuthenticationError, Redis

from tests.support.kube import example
from tests.support.kubelet import Kubelet
from tests.support.ports import free_port
from tests.support.vllm import BLOCK_SIZE, MODEL, START_SECS
from tests.support.waiting import eventually

pytestmark = [pytest.mark.integration, pytest.mark.vllm, pytest.mark.timeout(1500)]

EMULATED = "emulated"
ROUTERS = {"app.kubernetes.io/component": "router"}


def emulate(spec):
    """Puts an emulator in vLLM's place. It cuts its replies on SIGTERM, so only the hook can save them."""
    (main,) = spec["containers"]
    if main["image"].startswith("emulator:"):
        main["command"] = ["kvroute-loadgen", "emulate", "--replicas=1", "--profile=dense-8b"]
        kept = [word for word in main["args"] if word.startswith(("--host=", "--port="))]
        main["args"] = [*kept, f"--model={EMULATED}", f"--tokenizer={MODEL}", "--api-key=$(VLLM_API_KEY)"]
        (publisher,) = spec["initContainers"]
        publisher["args"] = [word for word in publisher["args"] if "ipc://" not in word]


def trial_values():
    values = example("cpu")
    values["vllm"] |= {"port": free_port(), "noticeSeconds": 1}
    values["vllm"]["env"]["KVROUTE_CPU_NO_MODEL"] = "10,0.01"
    values["router"] |= {"port": free_port(), "adminPort": free_port(), "noticeSeconds": 2}
    return values | {
        "models": {
            "real": {"replicas": 1},
            EMULATED: {"model": EMULATED, "replicas": 2, "image": {"repository": "emulator"}},
        },
        "listenAddress": "$(POD_IP)",
        "redis": {"port": free_port()},
        "service": {"port": free_port()},
        "auth": {"tenantsSecret": "tenants"},
    }


class Fleet:
    def __init__(self, space, kubelet, values):
        self.space, self.kubelet, self.values = space, kubelet, values
        self.url = f"http://{kubelet.service('demo-kvroute')}:{values['service']['port']}"
        self.keys = {k: b64decode(v).decode() for k, v in space.get("secrets/demo-kvroute")["data"].items()}

    def client(self, key="a-tenants-key", url=None):
        headers = {"authorization": f"Bearer {key}"}
        return httpx.Client(
            base_url=url or self.url, headers=headers, timeout=120, trust_env=False, verify=False
        )

    def ask_routers(self, method, path, **details):
        answers = []
        for router in self.kubelet.serving(ROUTERS):
            with self.client(self.keys["admin-key"], router.url("admin")) as admin:
                answers.append(admin.request(method, path, **details).raise_for_status().json())
        return answers

    def pool(self, name):
        return self.kubelet.serving({"kvroute/pool": name})

    def settle(self, timeout=240):
        """Until each Deployment is rolled out, and both routers have exactly its pods, fed through Redis."""

        def settled():
            self.kubelet.check()
            wanted = 0
            for each in self.space.list("apps/deployments"):
                count, status = each["spec"]["replicas"], each["status"]
                assert status.get("observedGeneration") == each["metadata"]["generation"]
                assert status.get("updatedReplicas", 0) == status.get("availableReplicas", 0) == count
                wanted += count
            assert len(self.space.list("pods", "app.kubernetes.io/component!=test")) == wanted
            urls = {pod.url("http") for pod in (*self.pool("real"), *self.pool(EMULATED))}
            answers = self.ask_routers("GET", "/workers")
            for workers in (answer["workers"] for answer in answers):
                assert {worker["url"] for worker in workers if worker["is_healthy"]} == urls, workers
                assert [t["events"]["kind"] for w in workers for t in w["targets"]] == ["redis"] * len(urls)
            return len(answers) == 2

        eventually(settled, timeout, interval=0.25)

    def upgrade(self, change):
        change(self.values)
        self.space.deploy("upgrade", self.values)
        self.settle()


@pytest.fixture(scope="module")
def fleet(cluster):
    space, values = cluster.namespace(**{"pod-security.kubernetes.io/enforce": "restricted"}), trial_values()
    tenants = json.dumps({"tenants": {"acme": {"keys": ["a-tenants-key"]}}})
    space.create("secrets", {"metadata": {"name": "tenants"}, "stringData": {"tenants.yaml": tenants}})
    space.deploy("install", values)
    with Kubelet(space, emulate) as kubelet:
        fleet = Fleet(space, kubelet, values)
        fleet.settle(START_SECS)
        yield fleet


def completion(model, words=200, **fields):
    return {"model": model, "prompt": secrets.token_hex(8) + " word" * words, "max_tokens": 1} | fields


def stream(client, body, started=lambda: None):
    """The replica that answered. Fails unless the reply was whole."""
    body |= {"stream": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
    with client.stream("POST", "/v1/completions", json=body) as reply:
        assert reply.status_code == 200, reply.read()
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        next(events)
        started()
        *_, usage, done = events
    assert (done, "usage" in json.loads(usage)) == ("[DONE]", True), usage
    assert json.loads(usage)["usage"]["completion_tokens"] == body["max_tokens"]
    return reply.headers["x-kvroute-replica"]


@contextmanager
def under_load(fleet, users=6):
    """Streams of about 3 s, which outlast a pod's notice. Any failure is raised on leaving."""
    stop, served = threading.Event(), Counter()

    def user():
        with fleet.client() as client:
            while not stop.is_set():
                served[stream(client, completion(EMULATED, max_tokens=400))] += 1

    with ThreadPoolExecutor(users) as threads:
        running = [threads.submit(user) for _ in range(users)]
        try:
            yield served
        finally:
            stop.set()
            for each in running:
                each.result()


def test_both_routers_learn_vllms_cache_through_redis_and_it_serves_a_hit(fleet):
    body = completion(MODEL)
    (pod,) = fleet.pool("real")
    # Straight to the replica, so that the routers can know of it only from its events.
    with fleet.client(fleet.keys["replica-key"], pod.url("http")) as direct:
        tokens = direct.post("/v1/completions", json=body).raise_for_status().json()["usage"]["prompt_tokens"]
    held = tokens // BLOCK_SIZE

    def known():
        workers = [w for each in fleet.ask_routers("GET", "/workers") for w in each["workers"]]
        return [w["targets"][0]["blocks"].get("gpu", 0) >= held for w in workers if w["model_id"] == MODEL]

    eventually(lambda: known() == [True, True])
    with fleet.client() as client:
        first, second = (client.post("/v1/completions", json=body).raise_for_status() for _ in range(2))
    hits = [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second)]
    assert hits == [0, (tokens - 1) // BLOCK_SIZE * BLOCK_SIZE]  # the tenant's salt keeps the first apart


def test_either_router_sends_a_prompt_to_the_replica_that_has_it(fleet):
    for _ in range(4):
        body = completion(EMULATED, words=8000)
        with fleet.client() as client:
            holder = stream(client, dict(body))

        def choices(body=body):
            answers = fleet.ask_routers("POST", "/explain?tenant=acme", json=body)
            return [(a["choice"], max(r["cached_tokens"] for r in a["replicas"]) > 7900) for a in answers]

        eventually(lambda holder=holder: choices() == [(holder, True)] * 2)


def test_every_door_has_its_key(fleet):
    (replica,), (router, _) = fleet.pool("real"), fleet.kubelet.serving(ROUTERS)
    for url, path, status in [
        (fleet.url, "/v1/models", 401),
        (replica.url("http"), "/v1/models", 401),
        (router.url("admin"), "/workers", 401),
        (router.url("admin"), "/metrics", 200),
    ]:
        with fleet.client("wrong", url) as client:
            assert client.get(path).status_code == status, path
    for key, status in ((fleet.keys["replica-key"], 200), ("wrong", 401)):  # vLLM itself leaves it open
        with fleet.client(key, replica.url("http")) as client:
            assert client.post("/invocations", json=completion(MODEL, words=1)).status_code == status
    redis = Redis(fleet.kubelet.service("demo-kvroute-redis"), fleet.values["redis"]["port"], retry=None)
    with redis, pytest.raises(AuthenticationError):
        redis.ping()


def test_helm_test_passes(fleet):
    fleet.space.run("helm", "test", "demo")
    log = fleet.kubelet.pods["demo-kvroute-test"].logs()
    assert log.count("prompt tokens were cached") == 2, log


def test_pods_come_and_go_under_load_with_no_failed_request(fleet):
    def restart_everything_but_vllm(values):
        for part in (values["models"][EMULATED], values["router"], values["redis"]):
            part["podAnnotations"] = {"restarted": "yes"}

    def all_at_work():
        served.clear()
        eventually(lambda: {pod.url("http") for pod in fleet.pool(EMULATED)} <= served.keys(), timeout=120)

    with under_load(fleet) as served:
        all_at_work()
        fleet.upgrade(lambda values: values["models"][EMULATED].update(replicas=3))
        all_at_work()
        fleet.upgrade(lambda values: values["models"][EMULATED].update(replicas=2))
        before = set(fleet.kubelet.serving({}))
        fleet.upgrade(restart_everything_but_vllm)
        assert before & set(fleet.kubelet.serving({})) == set(fleet.pool("real"))
        all_at_work()


def test_vllm_finishes_a_stream_before_it_is_stopped_and_its_publisher_outlives_it(fleet):
    (pod,) = fleet.pool("real")

    def scale_to_nothing():
        fleet.space.patch("apps/deployments/demo-kvroute-real/scale", {"spec": {"replicas": 0}})
        assert pod.deleted.wait(60)

    with fleet.client() as client:
        stream(client, completion(MODEL, max_tokens=400), started=scale_to_nothing)
    assert pod.processes["publisher"].popen.poll() is None
    fleet.settle()
    assert [process.popen.returncode for process in pod.processes.values()] == [0, 0]
    log = pod.logs(last=100_000)
    assert "shutdown triggered" in log
    assert "draining in-flight requests" not in log  # the hook left nothing for vLLM's own timeout
