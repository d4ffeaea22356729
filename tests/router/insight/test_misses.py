"""Each cause, planted in a workload, through the real router and emulated replicas."""

import json
from itertools import count

import pytest

from tests.support import misses as planted
from tests.support.misses import Writer, admin, asking, emulated, misses, play

pytestmark = pytest.mark.integration


@pytest.fixture(params=["text", "text, no usage", "tokens", "tokens, no usage"])
def mode(request, tmp_path):
    """How the fleet is started, how its prompts are written, and the fields that they are sent with."""
    exact = request.param.startswith("tokens")
    fleet = {"tokenizer": planted.tokenizer_folder(tmp_path)} if exact else {}
    return fleet, Writer(size=0.4 if exact else 1), {"stream": True} if "usage" in request.param else {}


def first(found):
    assert found["alarms"] == [found["causes"][0]["cause"]], found
    return found["causes"][0]


async def test_changed_prompts_are_named_with_their_place_and_clean_ones_raise_no_alarm(mode):
    fleet, writer, fields = mode
    async with emulated(**fleet) as router:
        await play(router, [*planted.chats(writer), *planted.questions(writer)], **fields)
        clean = await misses(router)
        assert clean["alarms"] == []
        assert {each["cause"] for each in clean["causes"]} <= {"routed_away", "block_rounding"}
        assert clean["possible_hit_rate"] - clean["hit_rate"] < 0.06

        expected = set()
        for workload, kind, where in (
            (planted.timestamps, "timestamp", "messages[0]"),
            (planted.request_ids, "id", "messages[0]"),
            (planted.reordered_tools, "reordered_tools", "tools[0]"),
            (planted.reordered_documents, "reordered_documents", "messages[1]"),
        ):
            await play(router, workload(writer), **fields)
            expected.add((kind, where))
            changed = first(await misses(router))
            assert {(change["kind"], change["where"]) for change in changed["changes"]} == expected
        assert changed["cause"] == "prompt_changed"
        assert changed["gpu_seconds"] > 0
        assert next(c["offset"] for c in changed["changes"] if c["kind"] == "timestamp") == 21


async def test_a_small_cache_is_named_as_eviction(mode):
    fleet, writer, fields = mode
    async with emulated(**fleet, gpu_blocks=200, max_model_len=3000) as router:
        documents = [writer.text(600) for _ in range(14)]
        await play(router, [asking(each, writer.text(10)) for each in documents * 3], **fields)
        assert first(await misses(router))["cause"] == "evicted"


async def test_round_robin_is_named_as_routing(mode):
    fleet, writer, fields = mode
    async with emulated("--policy", "round_robin", **fleet) as router:
        documents = [writer.text(600) for _ in range(7)]
        await play(router, [asking(each, writer.text(10)) for each in documents * 2], **fields)
        assert first(await misses(router))["cause"] == "routed_away"


async def test_large_blocks_are_named_as_rounding(mode):
    fleet, writer, fields = mode
    async with emulated(**fleet, profile="hybrid-27b") as router:
        system = writer.text(520 if fleet else 1000)
        await play(router, [asking(system, writer.text(20)) for _ in range(24)], **fields)
        assert first(await misses(router))["cause"] == "block_rounding"


async def test_hits_that_do_not_come_blame_the_index_and_the_replicas_figures_stand():
    async with emulated(events=False) as router:
        bodies = planted.questions(Writer(), 10)
        usages = []
        for body in bodies:
            usages += await play(router, [body])
            for replica in router.replicas:  # behind the router's back
                await router.call("POST", replica.url + "/v1/completions", json={"prompt": "x"})
                assert (await router.call("POST", replica.url + "/reset_prefix_cache")).status == 200
        found = await misses(router)
        assert first(found)["cause"] == "index_wrong"
        assert found["prompt_tokens"] == sum(usage["prompt_tokens"] for usage in usages)
        assert found["hit_rate"] == 0


async def test_dropped_reasoning_is_named_until_the_template_keeps_it(tmp_path):
    writer = Writer(size=0.4)
    async with emulated(tokenizer=planted.tokenizer_folder(tmp_path)) as router:
        await play(router, planted.agent(writer, chat_template_kwargs={"preserve_thinking": True}))
        assert (await misses(router))["alarms"] == []
        await play(router, [*planted.agent(writer), *planted.agent(writer), *planted.agent(writer)])
        changed = first(await misses(router))
        assert (changed["kind"], changed["where"]) == ("dropped_reasoning", "template")
        assert "preserve_thinking" in changed["advice"]


@pytest.mark.parametrize("thinking", [False, True])
async def test_a_template_that_opens_a_reply_and_later_does_not_loses_that_reply(tmp_path, thinking):
    writer, turns, generated = Writer(), [], 0
    async with emulated(tokenizer=planted.tokenizer_folder(tmp_path), replicas=1) as router:
        for _ in range(5):
            turns.append(planted.message("user", writer.text(10)))
            fields = {
                "max_tokens": 150,
                "ignore_eos": True,
                "chat_template_kwargs": {"enable_thinking": thinking},
            }
            reply = json.loads((await router.post({"messages": turns, **fields})).data)
            turns.append(reply["choices"][0]["message"] | {"reasoning": writer.text(50)})
            generated += reply["usage"]["completion_tokens"]
        causes = {each["cause"]: each for each in (await misses(router))["causes"]}
    if thinking:
        assert causes["prompt_changed"]["kind"] == "dropped_reasoning"
        assert causes["prompt_changed"]["tokens"] == pytest.approx(generated * 4 / 5, rel=0.1)
    else:
        assert "prompt_changed" not in causes


async def test_a_host_tier_is_counted_apart(tmp_path):
    fleet = {"gpu_blocks": 200, "max_model_len": 3000, "host_cache": 20, "replicas": 1}
    async with emulated(tokenizer=planted.tokenizer_folder(tmp_path), **fleet) as router:
        writer = Writer(size=0.4)
        usages = await play(router, [asking(writer.text(600), "Why?") for _ in range(6)] * 2)
        cached = (await misses(router))["cached"]
        assert cached["host"] > 4 * cached["gpu"]
        assert sum(cached.values()) == sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages)


async def test_a_timestamp_loses_each_conversations_history_too():
    clock = count()
    bodies = list(planted.chats(Writer(), stamp=lambda: f"Now: 10:{next(clock):02}\n"))
    async with emulated() as router:
        await play(router, bodies)
        stamped = await misses(router)
    async with emulated() as router:
        await play(router, planted.chats(Writer()))
        clean = await misses(router)
    assert stamped["hit_rate"] == 0
    assert stamped["possible_hit_rate"] == pytest.approx(clean["possible_hit_rate"], abs=0.02)


@pytest.mark.parametrize("shown", [False, True])
async def test_text_is_shown_only_on_request(shown):
    bodies = planted.timestamps(Writer())
    async with emulated(*["--misses-show-text"] * shown) as router:
        await play(router, [*bodies, *(asking("Be brief. " * 60, f"2027-03-01 {n}") for n in range(4))])
        for path in ("/misses", "/prefixes"):
            assert (b"2027-03-01" in (await router.admin(path)).data) == shown
        assert b"2027-03-01" not in (await router.admin("/metrics")).data


async def test_prompts_are_never_compared_across_tenants(tmp_path):
    tenants = {"secret": "s" * 16, "tenants": {name: {"keys": [name], "group": "all"} for name in "abcdef"}}
    (tmp_path / "tenants.yaml").write_text(json.dumps(tenants))
    async with emulated("--tenants-file", tmp_path / "tenants.yaml") as router:
        *bodies, last = planted.timestamps(Writer(), 7)
        for name, body in zip("abcdef", bodies, strict=True):
            await play(router, [body], {"authorization": f"Bearer {name}"})
        assert "prompt_changed" not in [each["cause"] for each in (await misses(router))["causes"]]
        await play(router, [last], {"authorization": "Bearer c"})
        assert [change["tenant"] for change in (await misses(router))["causes"][0]["changes"]] == ["c"]


async def test_a_refused_prompt_was_never_cached_and_so_never_evicted():
    async with emulated(max_model_len=2000, replicas=1) as router:
        body = asking(Writer().text(600), "Why?")
        assert (await router.post(body | {"max_tokens": 1999})).status == 400
        await play(router, [body])
        found = await misses(router)
        assert found["requests"] == 1
        assert found["possible_hit_rate"] < 0.02


async def test_prefixes_form_a_tree_and_metrics_match_the_report():
    writer = Writer()
    system, documents = writer.text(200), [writer.text(300) for _ in range(3)]
    bodies = [asking(system, f"{each} {writer.text(30)}") for each in documents * 5]
    async with emulated(replicas=1) as router:
        await play(router, bodies)
        found, (root,) = await misses(router), (await admin(router, "/prefixes"))["prefixes"]
        metrics = (await router.admin("/metrics")).data.decode()
        for query, status in (("?window_secs=nan", 400), ("?model=n", 404), ("?model=m&window_secs=60", 200)):
            assert (await router.admin("/misses" + query)).status == status
    assert (root["requests"], root["where"]) == (15, "messages[1]")
    assert root["replicas"] == [{"name": router.replicas[0].url, "cached_tokens": root["tokens"]}]
    assert [child["requests"] for child in root["children"]] == [5, 5, 5]
    lines = [line for line in metrics.splitlines() if line.startswith("kvroute_prompt_token_outcomes_total")]
    assert sum(float(line.split()[-1]) for line in lines) == found["prompt_tokens"]


async def test_a_sample_of_conversations_tells_the_same_story():
    clock = count()
    bodies = list(planted.chats(Writer(), 60, 4, lambda: f"At {1_800_000_000 + next(clock)}: "))
    reports = []
    for rate in (1, 0.25):
        async with emulated() as router:
            sampler = router.router.insight.misses.sampler
            sampler.threshold, sampler.tick = int(rate * 2**64), lambda *_: None
            await play(router, bodies)
            reports.append(await misses(router))
    whole, sampled = reports
    assert 0.1 < sampled["sampled"] < 0.5
    assert sampled["prompt_tokens"] == whole["prompt_tokens"]
    assert first(sampled)["tokens"] == pytest.approx(first(whole)["tokens"], rel=0.1)
