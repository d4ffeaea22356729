"""Each fault, planted on emulated replicas, is named with its fix, and nothing else is."""

import json
import sys
from contextlib import ExitStack
from importlib.resources import files

import msgspec
import pytest
import yaml
from tokenizers import Tokenizer

from router.doctor import probes
from router.doctor.findings import Report
from tests.support.planted import complete, emulated, new_ids, router_for, write_tokenizer
from tests.support.processes import Process
from tests.support.prompts import AGENT
from tests.support.scripted import ScriptedReplica, completion, rig, stall, status
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("model") / "right")


@pytest.fixture
def short_wait_for_events(monkeypatch):
    monkeypatch.setattr(probes, "EVENT_SECS", 2)


async def examine(router, **params):
    return msgspec.json.decode((await router.admin("/doctor", "POST", params=params)).data, type=Report)


def troubles(report, but=()):
    """What is said and advised, by check, status and replica."""
    return {
        (check.name, finding.status.value, replica): f"{finding.message} {finding.fix}"
        for check in report.checks
        for finding in check.findings
        for replica in finding.replicas or [None]
        if finding.status in ("fault", "warning") and check.name not in but
    }


def assert_found(report, expected, but=()):
    found = troubles(report, but)
    assert found.keys() == expected.keys(), found
    for key, words in expected.items():
        assert words in found[key]


def statuses(report):
    return {check.name: check.status.value for check in report.checks}


async def test_a_sound_fleet_raises_no_alarm(tokenizer):
    kinds = {}, {"gpu_blocks": 10_000, "data_parallel_size": 2}, {"event_delay": 0.2}
    async with (
        emulated(*kinds, tokenizer=tokenizer, api_key="k", host_cache=2) as replicas,
        router_for(replicas, "--tokenizer", tokenizer, "--worker-api-key", "k") as router,
    ):
        assert_found(await examine(router), {})
        for prompt in [new_ids(200) for _ in range(12)] * 3:
            await complete(router, prompt)
        report = await examine(router)
    assert_found(report, {})
    assert report.ok
    assert [name for name, state in statuses(report).items() if state != "ok"] == ["redis"]


async def test_a_sound_hybrid_raises_no_alarm(tokenizer):
    async with (
        emulated({}, tokenizer=tokenizer, profile="hybrid-27b") as replicas,
        router_for(replicas, "--tokenizer", tokenizer) as router,
    ):
        report = await examine(router)
    assert_found(report, {})
    assert {statuses(report)[name] for name in ("prefix_caching", "events", "tokens")} == {"ok"}


async def test_each_replicas_own_fault_is_laid_at_its_door(tokenizer, short_wait_for_events):
    kinds = [{}, {}, {"prefix_caching": False}, {"events": False}, {"replay_batches": 0}, {"api_key": "k"}]
    kinds += [{"block_size": 32}, {"max_model_len": 4096}, {"event_delay": 600, "replay_batches": 0}]
    async with emulated(*kinds, tokenizer=tokenizer) as replicas:
        _, dead, uncached, silent, forgetful, locked, coarse, short, cut_off = (r.url for r in replicas)
        await replicas[1].kill()
        async with router_for(replicas, "--tokenizer", tokenizer) as router:
            report = await examine(router)
    assert not report.ok
    assert_found(
        report,
        {
            ("replicas", "fault", dead): "cannot connect",
            ("replicas", "fault", locked): "--worker-api-key",
            ("prefix_caching", "fault", uncached): "--enable-prefix-caching",
            ("events", "fault", silent): "--kv-events-config",
            ("events", "fault", cut_off): "No events arrive from tcp://127.0.0.1:",
            ("events", "warning", forgetful): "replay_endpoint",
            ("alike", "warning", coarse): "--block-size is 32, where the rest of m has 16",
            ("alike", "warning", short): "--max-model-len is 4096",
        },
    )


async def test_swapped_event_sources_are_told_from_missing_ones(short_wait_for_events):
    async with emulated({}, {}) as (a, b):
        flags = [f"{one.url}={other.publishers[0].endpoint}" for one, other in ((a, b), (b, a))]
        async with router_for([a, b], "--kv-event-source", *flags) as router:
            report = await examine(router)
    swapped = {("events", "fault", each.url): "means this replica and no other" for each in (a, b)}
    assert_found(report, swapped, but=["tokens"])


@pytest.mark.parametrize(
    ("theirs", "said", "sample"),
    [
        ({"kind": "prefix-space"}, "The tokenizers differ: at token 1 ", "plain text"),
        (
            {"template": AGENT.replace("tool|tojson", "tool.function|tojson")},
            "differ on a chat with tools",
            "tools",
        ),
    ],
)
async def test_a_replica_with_other_tokens_is_named(tokenizer, tmp_path, theirs, said, sample):
    async with (
        emulated({}, {}, tokenizer=tokenizer) as usual,
        emulated({}, tokenizer=write_tokenizer(tmp_path / "odd", **theirs)) as (odd,),
        router_for([*usual, odd], "--tokenizer", tokenizer) as router,
    ):
        report = await examine(router)
    assert_found(
        report,
        {
            ("tokens", "fault", odd.url): said,
            ("alike", "fault", odd.url): sample,
            ("alike", "warning", odd.url): "model folder",
        },
    )


async def test_a_tokenizer_that_cannot_be_loaded_is_a_fault(tmp_path):
    async with emulated({}) as (replica,), router_for([replica], "--tokenizer", tmp_path) as router:
        assert_found(await examine(router), {("tokens", "fault", replica.url): "cannot load the tokenizer"})


async def test_a_server_that_is_no_engine_is_a_fault_and_one_for_embeddings_is_not():
    replicas = stranger, _ = await ScriptedReplica([]).start(), await ScriptedReplica().start()
    async with rig(replicas) as router:
        router.script(status(404))
        assert_found(await examine(router), {("replicas", "fault", stranger.url): "lists no model"})


async def test_a_model_with_no_chat_template_is_sound(tokenizer, tmp_path):
    async def completions_only(seen):
        if seen.path != "/v1/completions":
            return await status(400)(seen)
        prompt = json.loads(seen.body)["prompt"]
        ids = engines.encode(prompt).ids if isinstance(prompt, str) else prompt
        return seen.reply(json.dumps({"choices": [{"prompt_token_ids": ids}]}).encode())

    engines = Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
    async with rig(1, "--tokenizer", write_tokenizer(tmp_path / "base", template=None)) as router:
        router.script(completions_only)
        assert statuses(await examine(router))["tokens"] == "ok"


async def test_engines_that_report_no_hits_hang_fail_or_are_busy():
    async def without_details(seen):
        seen.reply(completion(prompt_tokens=9, completion_tokens=1))

    async def never_hits(seen):
        seen.reply(
            completion(prompt_tokens=9, completion_tokens=1, prompt_tokens_details={"cached_tokens": 0})
        )

    replicas = quiet, cold, hung, broken, busy = [await ScriptedReplica().start() for _ in range(5)]
    for replica, script in zip(
        replicas, (without_details, never_hits, stall, status(500), status(429)), strict=True
    ):
        replica.script = script
    async with rig(replicas) as router:
        report = await examine(router, timeout_secs=2)
    assert_found(
        report,
        {
            ("cached_tokens", "warning", quiet.url): "--enable-prompt-tokens-details",
            ("prefix_caching", "fault", cold.url): "did not hit",
            ("replicas", "fault", hung.url): "makes no tokens",
            ("replicas", "fault", broken.url): "status 500",
            ("replicas", "warning", busy.url): "Too busy",
        },
        but=["tokens", "events"],
    )


async def test_redis_and_its_publishers(redis_server):
    async with (
        emulated({}, {}) as (right, misnamed),
        router_for([right, misnamed], "--redis-url", redis_server.url) as router,
    ):
        missing = {("redis", "fault", each.url): "kvroute-replica publish" for each in (right, misnamed)}
        assert_found(await examine(router), missing, but=["tokens"])

        with ExitStack() as stack:
            for replica, name in ((right, right.url), (misnamed, "http://replica-1:8000")):
                flags = "--worker-url", replica.url, "--advertise-url", name, "--redis-url", redis_server.url
                stack.enter_context(Process([sys.executable, "-m", "replica", "publish", *flags]))
            feeds, engines = router.router.feeds, router.router.fleet.engines

            async def published():
                leases = await feeds.redis.keys("*:lease")
                return len(leases) == 2 and "redis" in {feeds.status(engine).kind for engine in engines}

            await eventually_async(published, 90)
            report = await examine(router)
        assert_found(
            report, {("redis", "fault", misnamed.url): "http://replica-1:8000. Set each"}, but=["tokens"]
        )
        assert "through Redis" in json.dumps(msgspec.to_builtins(report))

        redis_server.kill()
        assert "Check --redis-url" in troubles(await examine(router))["redis", "fault", None]


async def test_an_index_in_doubt():
    async with emulated({}) as (replica,), router_for([replica]) as router:
        (engine,), prompts = router.router.fleet.engines, [new_ids(200) for _ in range(6)]
        for prompt in prompts:
            await complete(router, prompt)
        await eventually_async(lambda: engine.cache.trust.agreed >= 5)
        replica.reset_cache(announce=False)
        for prompt in prompts:
            await complete(router, prompt)
        assert_found(
            await examine(router), {("index", "fault", replica.url): "lost its cache"}, but=["tokens"]
        )


async def test_a_working_set_larger_than_the_cache():
    async with emulated({}, gpu_blocks=400, max_model_len=4000) as replicas, router_for(replicas) as router:
        for prompt in [new_ids(1000) for _ in range(20)] * 5:
            await complete(router, prompt)
        report = await examine(router)
    assert_found(report, {("working_set", "fault", None): "had been evicted"}, but=["tokens"])


async def test_a_tier_slower_than_recomputing(tmp_path):
    # Ten times as slow, so that a busy machine's jitter cannot hide it.
    profile = yaml.safe_load((files("loadgen.engine") / "profiles/dense-8b.yaml").read_text())
    profile["timing"]["disk_token"] = 10 * profile["timing"]["token"]
    (path := tmp_path / "slow-disk.yaml").write_text(yaml.safe_dump(profile))
    engine = {"instant": False, "gpu_blocks": 300, "max_model_len": 4500, "disk_cache": 20}
    async with emulated(engine, profile=str(path)) as replicas, router_for(replicas) as router:
        for prompt in [new_ids(4000) for _ in range(4)] * 2:
            await complete(router, prompt, stream=True)
        report = await examine(router)
    assert_found(report, {("tiers", "fault", replicas[0].url): "Turn that tier off"}, but=["tokens"])


@pytest.mark.parametrize("secs", ["0", "nan", "soon", "1e9"])
async def test_a_wrong_timeout_is_refused(secs):
    async with rig(1) as router:
        assert (await router.admin("/doctor", "POST", params={"timeout_secs": secs})).status == 400
    assert not router.seen
