"""Faults before a reply has begun cost nothing; after it, they show."""

import asyncio
import json
import time

import pytest

from router.fleet import health, monitor
from router.proxy.faults import RetryBudget
from tests.support.scripted import DONE, answer, chat, chunk, completion, rig, stall, status
from tests.support.waiting import eventually_async

ROUND_ROBIN = ("--policy", "round_robin")
WHOLE_STREAM = chunk() + chunk("", "stop") + DONE


def streaming(*pieces, drop=False):
    async def script(seen):
        seen.start()
        seen.write(*pieces)
        seen.drop() if drop else seen.end()

    return script


def error_event(code):
    return b'data: {"error":{"message":"scripted","type":"E","param":null,"code":%d}}\n\n' % code


async def drop(seen):
    seen.drop()


async def aborted_reply(seen):
    seen.reply(completion("abort"))


async def half_a_reply(seen):
    seen.writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{")
    seen.drop()


async def half_an_unframed_reply(seen):
    seen.writer.write(b'HTTP/1.0 200 OK\r\n\r\n{"choices": [')
    seen.drop()


async def garbage(seen):
    seen.writer.write(b"SSH-2.0\r\n\r\n")


@pytest.fixture
def hasty(monkeypatch):
    """The judges' patience, cut to a twentieth."""
    for name in ("FROZEN_SECS", "DOUBT_SECS", "HUNG_SECS"):
        monkeypatch.setattr(health, name, getattr(health, name) / 20)
    monkeypatch.setattr(monitor, "STOOD_STILL_SECS", monitor.STOOD_STILL_SECS / 20)
    monkeypatch.setattr(monitor, "ASK_SECS", 0.05)
    monkeypatch.setattr(monitor, "TICK_SECS", 0.02)


@pytest.mark.parametrize(
    ("script", "streamed"),
    [
        (drop, False),
        (garbage, False),
        (half_a_reply, False),
        (half_an_unframed_reply, False),
        (aborted_reply, False),
        (status(500), False),
        (status(503), True),
        (status(429), True),
        (streaming(drop=True), True),
        (streaming(), True),
        (streaming(b": ping\n\n", chunk()[:20], drop=True), True),
        (streaming(error_event(500), DONE), True),
        (streaming(chunk("", "abort"), DONE), True),
    ],
)
async def test_a_fault_before_the_first_output_moves_the_request(script, streamed):
    async with rig(2, *ROUND_ROBIN) as r:
        r.replicas[0].script = script
        for _ in range(2):
            response = await r.post(chat(stream=streamed))
            assert (response.status, response.data) == (200, WHOLE_STREAM if streamed else completion())
        assert r.replicas[0].requests
        await eventually_async(lambda: r.idle)


@pytest.mark.parametrize(
    "script",
    [
        streaming(chunk(), drop=True),
        streaming(chunk(), chunk()[:20], drop=True),
        streaming(chunk(), chunk()[:20]),
        streaming(chunk()),
        streaming(chunk(), chunk("", "abort"), DONE),
        streaming(chunk(), error_event(500), DONE),
    ],
)
async def test_a_cut_stream_ends_in_an_error_event(script):
    async with rig(2) as r:
        r.script(script)
        first, second = (await r.post(chat(stream=True))).data.split(b"\n\n")[:2]
        assert first + b"\n\n" == chunk()
        assert "incomplete" in json.loads(second.removeprefix(b"data: "))["error"]["message"]
        assert len(r.seen) == 1


async def test_a_killed_replica_costs_no_request_that_had_not_begun():
    async with rig(2, *ROUND_ROBIN) as r:
        r.replicas[0].script = stall
        requests = [asyncio.create_task(r.post(chat(str(n), stream=n % 3 == 0))) for n in range(500)]
        await eventually_async(lambda: len(r.seen) == 500)
        r.replicas[0].kill()
        assert {response.status for response in await asyncio.gather(*requests)} == {200}
        assert {(await r.post()).status for _ in range(12)} == {200}


async def test_client_errors_pass_through_once_and_blame_nobody():
    async with rig(2) as r:
        r.script(status(400))
        for _ in range(50):
            response = await r.post()
            assert (response.status, response.data) == (400, b'{"error":{"message":"scripted","code":400}}')
        r.script(streaming(error_event(400), DONE))
        assert (await r.post(chat(stream=True))).data == error_event(400) + DONE
        assert len(r.seen) == 51
        assert all(engine.available and not engine.tally.faults for engine in r.router.fleet.engines)


@pytest.mark.parametrize("code", [429, 500, 503])
async def test_an_error_that_every_replica_gives_passes_through_with_no_cool_down(code):
    async with rig(2) as r:
        r.script(status(code, b"retry-after: 7\r\n"))
        for n in range(4):
            response = await r.post(chat(str(n)))
            assert (response.status, response.headers["retry-after"]) == (code, "7")
        assert len(r.seen) == 8
        assert not any(engine.breaker.strikes for engine in r.router.fleet.engines)
        r.script(answer)
        assert (await r.post()).status == 200


async def test_a_replica_that_fails_what_others_serve_is_rested():
    async with rig(2, *ROUND_ROBIN) as r:
        r.replicas[0].script = status(500)
        for _ in range(30):
            assert (await r.post()).status == 200
        assert len(r.replicas[0].requests) == health.BREAKER_STRIKES


async def test_a_connection_closed_as_it_is_reused_is_no_fault():
    async def expire(seen):
        await (drop if seen.reused else answer)(seen)

    # The first probe leaves a connection, and no second one may borrow it.
    async with rig(1, "--disable-retries", "--health-check-interval-secs", 600) as r:
        r.script(expire)
        assert (await r.post()).status == 200
        assert [seen.reused for seen in r.seen] == [True, False]
        assert not r.router.fleet.engines[0].tally.faults
        assert r.router.settings.pool_idle_timeout_secs < 5


def test_the_retry_budget_runs_out_and_comes_back_with_traffic():
    budget = RetryBudget()
    assert sum(budget.spend() for _ in range(1000)) == RetryBudget.BURST
    for _ in range(101):
        budget.earn()
    assert sum(budget.spend() for _ in range(1000)) == 20


async def test_a_request_that_kills_engines_is_not_fed_to_the_whole_fleet():
    async with rig(4) as r:
        for replica in r.replicas:

            async def die_of_poison(seen, replica=replica):
                replica.kill() if b"poison" in seen.body else await answer(seen)

            replica.script = die_of_poison
        assert [(await r.post(chat("poison"))).status for _ in range(3)] == [422] * 3
        assert len(r.seen) == 2
        assert (await r.post()).status == 200


async def test_with_no_replica_left_the_answer_is_503_until_one_returns():
    async with rig(1, "--health-check-interval-secs", 0.05) as r:
        r.replicas[0].kill()
        response = await r.post()
        assert (response.status, response.headers["retry-after"]) in ((503, "1"), (502, "1"))
        assert (await r.call("GET", r.url + "/readiness")).status == 503
        assert (await r.call("GET", r.url + "/liveness")).status == 200
        await r.replicas[0].start()
        await eventually_async(lambda: r.router.gateway.unready is None)
        assert (await r.post()).status == 200


@pytest.mark.parametrize("frozen", [True, False])
async def test_requests_leave_a_frozen_or_hung_replica_which_is_taken_back_when_well(hasty, frozen):
    probes = ("--health-check-interval-secs", 0.05, "--health-check-timeout-secs", 0.3)
    async with rig(2, *ROUND_ROBIN, *probes) as r:
        sick, engine = r.replicas[0], r.router.fleet.replicas[r.replicas[0].url].engines[0]
        sick.frozen, sick.script, sick.test_script = frozen, stall, stall
        responses = await asyncio.gather(*(r.post(chat(stream=n < 2, max_tokens=2)) for n in range(4)))
        assert {response.headers["x-kvroute-replica"] for response in responses} == {r.replicas[1].url}
        assert not engine.available
        sick.kill()
        sick.frozen, sick.script, sick.test_script = False, answer, answer
        await sick.start()
        await eventually_async(lambda: all(e.available for e in r.router.fleet.engines))


async def test_a_long_reply_that_is_not_streamed_is_no_hang(hasty):
    async def slowly(seen):
        await asyncio.sleep(2 * health.HUNG_SECS)
        await answer(seen)

    async with rig(2) as r:
        r.script(slowly)
        assert (await r.post()).status == 200
        assert len(r.seen) == 1


async def test_a_long_prefill_is_no_hang(hasty):
    async def slowly(seen):
        seen.start()
        await asyncio.sleep(2 * health.HUNG_SECS)
        seen.write(WHOLE_STREAM, b"")

    async with rig(2) as r:
        for replica in r.replicas:
            replica.script, replica.test_script = slowly, stall
        assert (await r.post(chat("long " * 20_000, stream=True))).data == WHOLE_STREAM
        assert len(r.seen) == 1


async def test_a_reply_that_never_comes_times_out(hasty):
    async with rig(2, "--request-timeout-secs", 0.1) as r:
        r.script(stall)
        assert (await r.post()).status == 504
        await eventually_async(lambda: r.idle and [seen.closed for seen in r.seen] == [True])


async def test_a_dead_engines_500s_do_not_need_the_retry_budget():
    async def die(seen):
        r.replicas[0].health = 503
        await status(500)(seen)

    async with rig(2, *ROUND_ROBIN) as r:
        r.replicas[0].script = die
        while r.router.gateway.retry_budget.spend():
            pass
        assert [(await r.post()).status for _ in range(2)] == [200, 200]
        assert r.replicas[0].requests


async def test_replicas_that_shut_down_together_convict_no_request():
    async with rig(4) as r:
        for replica in r.replicas:

            async def first_two_stop(seen, replica=replica):
                if len(r.seen) > 2:
                    return await answer(seen)
                replica.health = 503
                return await aborted_reply(seen)

            replica.script = first_two_stop
        assert (await r.post()).status == 200
        assert len(r.seen) == 3


async def test_a_server_with_one_slot_and_no_counters_is_not_taken_to_hang(hasty):
    async def slowly(seen):
        await asyncio.sleep(1.5 * health.HUNG_SECS)
        await answer(seen)

    async with rig(2) as r:
        for replica in r.replicas:
            replica.script, replica.test_script = slowly, stall
        assert (await r.post(chat(max_tokens=500))).status == 200
        assert len(r.seen) == 1


async def test_the_routers_own_pause_condemns_nobody(hasty):
    async def after_a_pause(seen):
        await asyncio.sleep(0.04)
        time.sleep(1.2)
        await asyncio.sleep(0.04)
        await answer(seen)

    async with rig() as r:
        r.replicas[0].script, r.replicas[0].test_script = after_a_pause, stall
        assert (await r.post(chat(max_tokens=1))).status == 200


async def test_absurd_usage_is_passed_on_and_frees_its_booking():
    async def absurd(seen):
        seen.reply(completion(completion_tokens=10**400, prompt_tokens=-1))

    async with rig() as r:
        r.script(absurd)
        assert (await r.post()).status == 200
        assert r.idle
