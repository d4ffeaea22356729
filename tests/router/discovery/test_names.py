import asyncio
import socket

import pytest

from router.discovery import names
from router.discovery.roster import Roster

DENIED = socket.gaierror(socket.EAI_NONAME, "no such name")
SILENT = socket.gaierror(socket.EAI_AGAIN, "try again")


class Recorder(Roster):
    def __init__(self):
        self.seen = {}

    def update(self, source, seen):
        self.seen = seen


async def after(monkeypatch, *answers):
    """What the source sees, and whether it is up, once the name server has given these answers."""
    script, done, roster = iter(answers), asyncio.Event(), Recorder()

    async def resolve(host, port, **_):
        if (answer := next(script, None)) is None:
            done.set()
            await asyncio.Future()
        if isinstance(answer, Exception):
            raise answer
        return [(0, 0, 0, "", (address, port)) for address in answer]

    monkeypatch.setattr(names, "POLL_SECS", 0)
    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
    source = names.Name("http://vllm:8000/base", roster)
    running = asyncio.create_task(source.run())
    await asyncio.wait_for(done.wait(), 30)
    running.cancel()
    return [url.removeprefix("http://").removesuffix(":8000/base") for url in roster.seen], source.up


@pytest.mark.parametrize(
    ("answers", "hosts", "up"),
    [
        ([["127.0.0.2"], ["127.0.0.4", "127.0.0.3"]], ["127.0.0.3", "127.0.0.4"], True),
        ([["::1", "127.0.0.2"]], ["127.0.0.2"], True),
        ([["::1"]], ["[::1]"], True),
        ([["127.0.0.2"], *[SILENT] * 10], ["127.0.0.2"], False),
        ([["127.0.0.2"], DENIED, DENIED, ["127.0.0.2"], DENIED, DENIED], ["127.0.0.2"], False),
        ([["127.0.0.2"], DENIED, DENIED, DENIED], [], True),
        ([DENIED] * 5 + [["127.0.0.2"]], ["127.0.0.2"], True),
    ],
)
async def test_follows_the_name_and_keeps_its_addresses_through_an_outage(monkeypatch, answers, hosts, up):
    assert await after(monkeypatch, *answers) == (hosts, up)


async def test_it_stops_when_cancelled_just_as_an_answer_comes(monkeypatch):
    async def resolve(*arguments, **options):
        loop.call_soon(running.cancel)
        return [(0, 0, 0, "", ("127.0.0.2", 8000))]

    loop = asyncio.get_running_loop()
    monkeypatch.setattr(names, "POLL_SECS", 60)
    monkeypatch.setattr(loop, "getaddrinfo", resolve)
    running = asyncio.create_task(names.Name("http://vllm:8000", Recorder()).run())
    await asyncio.wait([running], timeout=30)
    assert running.cancelled()
