import asyncio
import json

import pytest

from replica.command.errors import UsageError
from router.insight import explain, layout
from tests.support import misses as planted
from tests.support.misses import Writer, asking, emulated, play
from tests.support.ports import free_port
from tests.support.scripted import rig


@pytest.fixture(autouse=True)
def no_default_router(monkeypatch):
    monkeypatch.setattr(explain, "DEFAULT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("KVROUTE_ADMIN_KEY", raising=False)


@pytest.fixture
def run(tmp_path, capsys):
    def run(bodies, *flags):
        files = [tmp_path / f"{number}.json" for number in range(len(bodies))]
        for file, body in zip(files, bodies, strict=True):
            file.write_bytes(body if isinstance(body, bytes) else json.dumps(body).encode())
        assert explain.main([*map(str, files), *map(str, flags)], "kvroute explain") == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


async def test_one_body_shows_the_choice_and_each_term(run):
    body = asking(Writer().text(300), "Why?")
    async with rig(2, "--admin-key", "key") as router:
        warm = (await router.post(body)).headers["x-kvroute-replica"]
        with pytest.raises(UsageError, match="wants its admin key"):
            await asyncio.to_thread(run, [body], "--admin-url", router.admin_url)
        with pytest.raises(UsageError, match="on the admin port|not a router's admin port"):  # noqa: RUF043
            await asyncio.to_thread(run, [body], "--admin-url", router.url)
        printed = await asyncio.to_thread(run, [body], "--admin-url", router.admin_url, "--admin-key", "key")
        assert len(router.seen) == 1
    assert f"It would go to {warm}." in printed
    assert f"* {warm}" in printed
    assert all(term in printed for term in ("cached", "cost", "prefill", "eviction"))


@pytest.mark.integration
async def test_two_bodies_tell_what_the_engine_then_reuses_with_a_router_or_without(run, tmp_path):
    tokenizer = planted.tokenizer_folder(tmp_path)
    bodies = list(planted.agent(Writer(size=0.4)))[2:4]
    async with emulated(tokenizer=tokenizer, replicas=1) as router:
        asked = await asyncio.to_thread(run, bodies, "--admin-url", router.admin_url, "--json")
        usages = await play(router, bodies)
    pair = asked["pair"]
    assert pair == (await asyncio.to_thread(run, bodies, "--tokenizer", tokenizer, "--json"))["pair"]
    assert pair["prompt_tokens"] == [usage["prompt_tokens"] for usage in usages]
    assert pair["reusable_tokens"] == usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert pair["change"]["kind"] == "dropped_reasoning"
    assert pair["lost_tokens"] > pair["prompt_tokens"][1] / 3


def test_with_no_router_two_bodies_are_compared_as_text(run):
    bodies = planted.timestamps(Writer(), 2)
    assert "in messages[0], character 21: timestamp" in run(bodies)
    pair = run(bodies, "--json")["pair"]
    assert not pair["exact_tokens"]
    assert pair["lost_tokens"] > 0.9 * pair["prompt_tokens"][1]
    with pytest.raises(UsageError, match="no router answers"):
        run(bodies[:1])


def test_what_is_not_a_change_loses_nothing(run):
    writer = Writer()
    system = writer.text(300)
    one, other = asking(system, writer.text(50)), asking(system, writer.text(50))
    assert run([one, other], "--json")["pair"]["change"]["kind"] == "new_content"
    assert "Reuse lost" not in run([one, other])
    assert "They are the same." in run([one, one])
    assert "in cache_salt" in run([one, one | {"cache_salt": "x"}])


def test_a_term_of_nothing_has_no_sign():
    replica = {"url": "r", "rank": None, "cached_tokens": 0, "cost": 1.0, "affinity": -0.0}
    answer = {"prompt_tokens": 1, "exact_tokens": True, "model": "m", "policy": "p", "replicas": [replica]}
    assert layout.route(answer | {"choice": "r", "choice_rank": None}).split()[-2:] == ["1.000", "0.000"]


def test_a_prompt_cannot_drive_the_terminal(run):
    assert "\x1b" not in run([asking(f"\x1b[2J{n} " + Writer().text(200), "Why?") for n in (1, 2)])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(run, encoding):
    body = asking("Caf\u00e9. " * 50, "Why?")
    pretty = json.dumps(body, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    for same in (pretty, body["messages"], {"custom_id": "1", "url": "/v1/chat/completions", "body": body}):
        assert "They are the same." in run([body, same])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "it is empty"),
        (b'{"messages": [}', "line 1, column 15"),
        (b'{"prompt": "a"}\n{"prompt": "b"}', "one request only"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"choices": []}', "not a request body"),
        (b'{"messages": 3}', "first body has no prompt"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named(run, content, problem):
    with pytest.raises(UsageError, match=problem):
        run([content, {"prompt": "a"}])


def test_it_finds_the_admin_port_where_the_router_does(run, monkeypatch):
    monkeypatch.setenv("KVROUTE_ADMIN_PORT", str(port := free_port()))
    with pytest.raises(UsageError, match=f"no router answers at http://127.0.0.1:{port}"):
        run([{"prompt": "x"}])
    assert "They part" in run([{"prompt": "a b c"}, {"prompt": "x b c"}], "--tokenizer", "none")
