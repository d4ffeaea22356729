"""The page's figures against what the replicas did."""

import json

import pytest

from tests.support.planted import complete, emulated, new_ids, router_for
from tests.support.scripted import ScriptedReplica, chat, completion, rig, status
from tests.support.waiting import eventually_async


async def state(router, **params):
    router.router.dashboard.sample()
    return json.loads((await router.admin("/dashboard/state", params=params)).data)


def hits(prompt, cached):
    async def script(seen):
        details = {"cached_tokens": cached}
        seen.reply(completion(prompt_tokens=prompt, completion_tokens=5, prompt_tokens_details=details))

    return script


async def test_models_are_apart_and_add_up():
    first, second = [await ScriptedReplica([{"id": name}]).start() for name in "ab"]
    first.script, second.script = hits(100, 80), hits(300, 0)
    async with rig([first, second], "--disable-retries") as router:
        for model in "aab":
            await router.post(chat(model=model))
        second.script = status(500)
        await router.post(chat(model="b"))
        one, both, gone = await state(router, model="a"), await state(router), await state(router, model="c")

    names = "requests", "failed", "prompt_tokens", "cached_tokens", "output_tokens", "hit"
    assert [one["whole"][name] for name in names] == [2, 0, 200, 160, 10, 0.8]
    assert [both["whole"][name] for name in names] == [4, 1, 500, 160, 15, 0.32]
    assert [replica["name"] for replica in one["replicas"]] == [first.url]
    assert (gone["model"], len(gone["replicas"])) == (None, 2)


async def test_what_a_replica_served_outlasts_it():
    async with rig(1) as router:
        router.script(hits(100, 80))
        await router.post()
        await state(router)
        await router.post()
        await router.admin(f"/workers/{router.replicas[0].url}?wait=true", "DELETE")
        after = await state(router)
    assert (after["whole"]["prompt_tokens"], after["replicas"]) == (200, [])


@pytest.mark.integration
async def test_hits_stand_against_what_was_possible():
    async with emulated({}, {}) as replicas, router_for(replicas, "--policy", "round_robin") as router:
        for prompt in [new_ids(1601)] * 4:
            await complete(router, prompt, stream=True, stream_options={"include_usage": True})

        async def accounted():
            return (found := await state(router))["whole"]["judged_tokens"] == 4 * 1601 and found

        found = await eventually_async(accounted)
    assert (found["whole"]["hit"], found["whole"]["possible"]) == pytest.approx((0.5, 0.75), abs=0.01)
    assert 0 < found["whole"]["ttft_p50"] <= found["whole"]["ttft_p95"]
    assert [replica["tiers"]["gpu"] for replica in found["replicas"]] == [1600, 1600]
    assert found["misses"]["causes"][0]["cause"] == "routed_away"


async def test_only_the_pages_own_files_are_served_and_only_with_the_key():
    async with rig(1, "--admin-key", "k") as router:
        key = {"headers": {"authorization": "Bearer k"}}
        for path in ("/", "/dashboard/main.js", "/dashboard/state"):
            assert (await router.admin(path)).status == 401
            assert (
                "default-src 'none'" in (await router.admin(path, **key)).headers["content-security-policy"]
            )
        for path in ("/dashboard/..%2Fdashboard.py", "/dashboard/absent.js"):
            assert (await router.admin(path, **key)).status == 404
        assert (await router.admin("/dashboard/state?window=7", **key)).status == 400
