"""Replicas that do, byte for byte, what a test scripts, and a router in the test's own process."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp

from replica.command.options import parse
from router.app import Router
from router.settings import Settings
from tests.support.ports import free_port

CHAT = "/v1/chat/completions"
DONE = b"data: [DONE]\n\n"


def chunk(text="hi", finish=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return b"data: %b\n\n" % json.dumps({"id": "c", "choices": [choice]}, separators=(",", ":")).encode()


def completion(finish="stop", **usage):
    choice = {"index": 0, "message": {"role": "assistant", "content": "hi"}, "finish_reason": finish}
    return json.dumps({"choices": [choice], "usage": usage}, separators=(",", ":")).encode()


def chat(text="hello", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


@dataclass
class Seen:
    """A request as the replica got it, and the means to answer."""

    method: str
    path: str
    headers: dict
    body: bytes
    reader: asyncio.StreamReader = field(repr=False)
    writer: asyncio.StreamWriter = field(repr=False)
    reused: bool = False
    closed: bool = False

    def reply(self, body, status=200, lines=b""):
        head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\n%bcontent-length: %d\r\n\r\n"
        self.writer.write(head % (status, lines, len(body)) + body)

    def start(self):
        self.writer.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        )

    def write(self, *pieces):
        for piece in pieces:
            self.writer.write(b"%x\r\n%b\r\n" % (len(piece), piece))

    def end(self):
        self.write(b"")

    def drop(self):
        self.writer.close()

    async def stall(self):
        """Until the router closes the connection."""
        with suppress(OSError):
            await self.reader.read()
        self.closed = True


async def answer(seen):
    if b'"stream": true' in seen.body:
        seen.start()
        seen.write(chunk(), chunk("", "stop"), DONE, b"")
    else:
        seen.reply(completion())


async def stall(seen):
    await seen.stall()


def status(code, lines=b""):
    async def script(seen):
        seen.reply(b'{"error":{"message":"scripted","code":%d}}' % code, code, lines)

    return script


class ScriptedReplica:
    def __init__(self, models=({"id": "m"},)):
        self.script = answer
        self.test_script = answer
        """For the router's one-token test of a silent engine."""
        self.models = list(models)
        self.metrics = ""
        self.health = 200
        self.frozen = False
        self.requests = []
        self.port = free_port()
        self._handlers = set()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self, tls=None):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port, ssl=tls, backlog=1024)
        return self

    def kill(self):
        self._server.close()
        for task, writer in list(self._handlers):
            writer.transport.abort()
            task.cancel()

    async def _serve(self, reader, writer):
        self._handlers.add(handler := (asyncio.current_task(), writer))
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            reused = False
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await self._route(Seen(*first.split()[:2], headers, body, reader, writer, reused))
                reused = True
        writer.close()
        self._handlers.discard(handler)

    async def _route(self, seen):
        if self.frozen:
            await seen.stall()
        elif seen.path == "/health":
            seen.reply(b"", self.health)
        elif seen.path == "/v1/models":
            seen.reply(json.dumps({"object": "list", "data": self.models}).encode())
        elif seen.path == "/metrics":
            seen.reply(self.metrics.encode())
        elif seen.path in ("/kv_event_sources", "/server_info", "/version"):
            seen.reply(b"{}", 404)
        elif seen.headers.get("x-request-id") == "kvroute-health":
            await self.test_script(seen)
        else:
            self.requests.append(seen)
            await self.script(seen)


class Rig:
    def __init__(self, router, replicas, http, ports):
        self.router, self.replicas, self.http = router, replicas, http
        self.port = ports[0]
        self.url, self.admin_url = (f"http://127.0.0.1:{port}" for port in ports)

    async def post(self, body=None, path=CHAT, **options):
        """The response, with its whole body as `.data`."""
        data = body if isinstance(body, bytes) else json.dumps(body or chat()).encode()
        return await self.call("POST", self.url + path, data=data, **options)

    async def admin(self, path, method="GET", **options):
        return await self.call(method, self.admin_url + path, **options)

    async def call(self, method, url, **options):
        async with self.http.request(method, url, **options) as response:
            response.data = await response.read()
        return response

    async def connect(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(data)
        return reader, writer

    async def raw(self, data):
        """All that the router says to these bytes before it hangs up."""
        reader, writer = await self.connect(data)
        try:
            return await asyncio.wait_for(reader.read(), 30)
        finally:
            writer.close()

    def script(self, script):
        for replica in self.replicas:
            replica.script = script

    @property
    def seen(self):
        return [seen for replica in self.replicas for seen in replica.requests]

    @property
    def load(self):
        return sum(len(engine.bookings) for engine in self.router.fleet.engines)

    @property
    def idle(self):
        """Every counter is back at zero."""
        fleet = self.router.fleet
        return not (
            self.load
            or self.router.server.buffered
            or any(engine.prefill_tokens or engine.cache.pinned for engine in fleet.engines)
            or any(replica.attempts for replica in fleet.replicas.values())
            or any(dispatcher.pool.held for dispatcher in fleet.catalog.dispatchers.values())
        )


def request_bytes(body=None, lines=b"", version=b"1.1"):
    data = json.dumps(body or chat()).encode()
    return b"POST %b HTTP/%b\r\n%bcontent-length: %d\r\n\r\n%b" % (
        CHAT.encode(),
        version,
        lines,
        len(data),
        data,
    )


@asynccontextmanager
async def rig(replicas=1, *flags):
    """`replicas` is a count, or replicas that have been started."""
    async with AsyncExitStack() as stack:
        if isinstance(replicas, int):
            replicas = [await ScriptedReplica().start() for _ in range(replicas)]
        for replica in replicas:
            stack.callback(replica.kill)
        argv = [
            "--tokenizer",
            "none",
            "--worker-urls",
            *(replica.url for replica in replicas),
            *map(str, flags),
        ]
        router = Router(parse(Settings, argv, "kvroute serve"))
        stack.push_async_callback(router.close)
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        ports = [sock.getsockname()[1] for sock in sockets]
        await router.start()
        await router.listen(*sockets)
        await router.gateway.ready.wait()
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        yield Rig(router, replicas, http, ports)
