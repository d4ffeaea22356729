"""The main job, on real vLLM and a real Redis, through the official OpenAI client."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support.box import Up, survivors
from tests.support.chats import Chat, client_for
from tests.support.processes import Process
from tests.support.routers import run_router
from tests.support.vllm import BLOCK_SIZE, MODEL, START_SECS

pytestmark = pytest.mark.vllm


@pytest.fixture
def from_engines(vllm_pair):
    """A router's flags for reading the replicas' events itself."""
    return [flag for each in vllm_pair for flag in ("--worker-urls", each.url, *each.event_flags)]


@pytest.fixture
def through_redis(vllm_pair, redis_url):
    """A router's flags for reading them from Redis, with a publisher beside each replica."""
    with ExitStack() as stack:
        for each in vllm_pair:
            flags = ["--worker-url", each.url, "--redis-url", redis_url]
            stack.enter_context(Process([sys.executable, "-m", "replica", "publish", *flags]))
        yield ["--redis-url", redis_url, "--worker-urls", *(each.url for each in vllm_pair)]


def workers(router):
    listing = httpx.get(f"{router.admin_url}/workers", timeout=30, trust_env=False).json()["workers"]
    return [worker for worker in listing if worker["is_healthy"]]


def feeds(router):
    return [target["events"]["kind"] for worker in workers(router) for target in worker["targets"]]


def make_it_publish(url):
    """A router trusts a replica's events only once it has seen one."""
    with client_for(url) as client:
        client.chat.completions.create(model=MODEL, messages=Chat().messages, max_tokens=1)


def wait_for_its_blocks(router, turn):
    """A block that the reply completed is known only from an event, which may come after the reply."""

    def known():
        body = {"model": MODEL, "prompt": turn.token_ids}
        route = httpx.post(f"{router.admin_url}/explain", json=body, timeout=30, trust_env=False).json()
        return max(replica["cached_tokens"] for replica in route["replicas"])

    router.wait_until(lambda: known() == (len(turn.token_ids) - 1) // BLOCK_SIZE * BLOCK_SIZE)


def converse(router, turns=3, *, with_events=False):
    """Three chats take turns, so a router that alternates between two replicas moves each every time."""
    chats = [Chat(), Chat(stream=True), Chat(stream=True)]
    with client_for(router.url) as client:
        for _ in range(turns):
            for chat in chats:
                turn = chat.say(client)
                if with_events:
                    wait_for_its_blocks(router, turn)
    return chats


def assert_each_later_turn_hit(chats):
    for chat in chats:
        assert chat.hits == [True] * (len(chat.turns) - 1), chat.turns
        assert len({turn.replica for turn in chat.turns}) == 1


@pytest.mark.parametrize(("flags", "kind"), [("from_engines", "direct"), ("through_redis", "redis")])
def test_later_turns_hit_as_expected_and_a_new_router_knows_where(request, vllm_pair, flags, kind):
    flags = request.getfixturevalue(flags)
    for each in vllm_pair:
        make_it_publish(each.url)
    with run_router(*flags) as router:
        router.wait_until(lambda: feeds(router) == [kind] * 2)
        chats = converse(router, with_events=True)
        # A replica that is busy with one chat makes the next begin on the other.
        on_each = {chat.turns[0].replica: chat for chat in chats}
        with client_for(router.url) as client, ThreadPoolExecutor() as pool:
            for _ in range(10):
                if len(on_each) < 2:
                    pair = [Chat(), Chat()]
                    on_each |= zip(
                        (turn.replica for turn in pool.map(lambda c: c.say(client), pair)), pair, strict=True
                    )
        assert len(on_each) == 2
        for chat in on_each.values():
            wait_for_its_blocks(router, chat.turns[-1])

    # Each is a new router's very first request, and no fixed choice is right for both.
    for chat in on_each.values():
        with run_router(*flags) as router, client_for(router.url) as client:
            chat.say(client)

    chats += on_each.values()
    assert_each_later_turn_hit(chats)
    turns = [turn for chat in chats for turn in chat.turns]
    assert [turn.expected_cached_tokens for turn in turns] == [turn.cached_tokens for turn in turns]


def test_later_turns_hit_with_no_tokenizer_and_no_events(vllm_pair, tmp_path):
    # These replicas would name their own sockets, so the router is sent to ones that never speak.
    silent = [f"{each.url}=ipc://{tmp_path}/{number}" for number, each in enumerate(vllm_pair)]
    urls = [each.url for each in vllm_pair]
    with run_router("--worker-urls", *urls, "--tokenizer=none", "--kv-event-source", *silent) as router:
        router.wait_until(lambda: len(workers(router)) == 2)
        assert_each_later_turn_hit(converse(router))
        assert not any(target["exact_index"] for worker in workers(router) for target in worker["targets"])


def test_round_robin_computes_far_more_of_the_same_chats(from_engines):
    def computed_in_later_turns(policy):
        with run_router(*from_engines, "--policy", policy) as router:
            router.wait_until(lambda: len(workers(router)) == 2)
            chats = converse(router)
        later = [turn for chat in chats for turn in chat.turns[1:]]
        return sum(turn.prompt_tokens - turn.cached_tokens for turn in later)

    assert computed_in_later_turns("round_robin") > 1.6 * computed_in_later_turns("cache_aware")


@pytest.mark.timeout(3 * START_SECS)
def test_up_serves_through_a_new_router_and_a_killed_replica_and_leaves_nothing(tmp_path):
    with (
        Up("--cpu", "--log-dir", tmp_path, env={"PYTHONDONTWRITEBYTECODE": ""}) as up,
        client_for(up.url) as client,
    ):
        up.wait_for_log("ready: ", timeout=START_SECS)
        chat = Chat(stream=True)
        home = chat.say(client).replica
        engines = {child.pid for child in up.children("--kv-events-config")}

        story = client.chat.completions.create(
            model=MODEL,
            messages=Chat().messages,
            max_tokens=100,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        up.popen.send_signal(signal.SIGHUP)
        up.wait_for_log("the new router has taken over")
        chat.say(client)
        assert list(story)[-1].choices[0].finish_reason == "length"
        assert_each_later_turn_hit([chat])
        assert {child.pid for child in up.children("--kv-events-config")} == engines

        port = home.rpartition(":")[2]
        (victim,) = (child for child in up.children("--kv-events-config") if port in child.cmdline())
        victim.kill()
        assert chat.say(client).replica != home
        up.wait_for_log(": up after", times=3, timeout=START_SECS)
        make_it_publish(home)
        up.wait_until(lambda: feeds(up) == ["direct"] * 2)
        wait_for_its_blocks(up, chat.turns[-1])
        turn = chat.say(client)
        assert turn.expected_cached_tokens == turn.cached_tokens > 0

        assert up.stop() == 0
        assert survivors(up.pid) == []
        assert "Traceback" not in up.log
