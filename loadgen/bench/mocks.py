"""Replicas that answer at once and cost next to nothing, so that only the router is measured."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache

import msgspec
import numpy as np

from loadgen.bench.corpus import MODEL
from router.http.downstream import Downstream, Request
from router.http.messages import JSON, Reply
from router.http.server import Limits, Server

STAMP = b'"created":'
"""Each event has after this when it was written, in 19 digits of nanoseconds."""

_HEAD = b'{"id":"chatcmpl-0123456789abcdef","model":"%b",' % MODEL.encode()
_REPLY = _HEAD + (
    b'"object":"chat.completion","created":1,"choices":[{"index":0,"message":{"role":"assistant",'
    b'"content":"A short answer."},"logprobs":null,"finish_reason":"stop"}],'
    b'"usage":{"prompt_tokens":250,"total_tokens":254,"completion_tokens":4}}'
)
_CHUNK = b'data: %b"object":"chat.completion.chunk",%b%%19d,"choices":[{"index":0,"delta":' % (_HEAD, STAMP)
_EVENT = _CHUNK + b'{"content":" word"},"finish_reason":null}]}\n\n'
_MOST_LATE_SECS = 0.001
_METRICS = b"""vllm:num_requests_running{engine="0"} 0
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="25000"} 1
"""
_FIXED = {
    b"/health": b"",
    b"/metrics": _METRICS,
    b"/v1/models": msgspec.json.encode(
        {"object": "list", "data": [{"id": MODEL, "object": "model", "root": MODEL}]}
    ),
    b"/v1/chat/completions": _REPLY,
    b"/v1/completions": _REPLY,
}


class _Rendered(msgspec.Struct):
    messages: msgspec.Raw


class Mocks:
    def __init__(self) -> None:
        self.urls: list[str] = []
        self.streams: set[Downstream] = set()
        self.renders = 0
        """Calls to the render endpoint, which a real replica would spend its own CPU on."""

    def admit(self, request: Request) -> Reply | None:
        return None

    def refuse(self, request: Request, status: int, message: str) -> Reply:
        return Reply(status, message.encode())

    async def serve(self, request: Request, client: Downstream) -> None:
        if request.url == b"/v1/chat/completions/render":
            self.renders += 1
            client.send(Reply(200, _render(b"".join(request.body)), JSON))
        elif request.size < 8192 and b'"stream":true' in b"".join(request.body):
            client.start_stream(200, b"content-type: text/event-stream\r\n")
            client.write(_EVENT % time.monotonic_ns())
            self.streams.add(client)
            try:
                await asyncio.Future()
            finally:
                self.streams.discard(client)
        elif request.url in _FIXED:
            client.send(Reply(200, _FIXED[request.url], JSON))
        else:
            client.send(Reply(404, b"{}", JSON))

    async def emit_singly(self, every: float) -> None:
        """Give each open stream an event that often, one by one with even gaps."""
        due = time.monotonic()
        while True:
            for stream in (streams := list(self.streams)):
                stream.write(_EVENT % time.monotonic_ns())
                due = max(due + every / len(streams), time.monotonic() - _MOST_LATE_SECS)
                await asyncio.sleep(0)
                time.sleep(max(0, due - time.monotonic()))
            await asyncio.sleep(0 if streams else every)

    async def emit(self, every: float) -> None:
        """Give each open stream an event that often, spread over the interval as separate engines would."""
        slices, due = max(1, min(20, int(every / 0.002))), time.monotonic()
        while True:
            streams = list(self.streams)
            for number in range(slices):
                event = _EVENT % time.monotonic_ns()
                for stream in streams[number::slices]:
                    stream.write(event)
                due = max(due + every / slices, time.monotonic() - every)
                await asyncio.sleep(max(0, due - time.monotonic()))


@lru_cache(32)
def _render(body: bytes) -> bytes:
    """An id for every four bytes, which is about as many as a tokenizer gives, and as stable."""
    text = bytes(msgspec.json.decode(body, type=_Rendered).messages)
    ids = np.frombuffer(text, np.uint32, len(text) // 4) % 49_139
    return msgspec.json.encode({"token_ids": ids.tolist()})


@asynccontextmanager
async def mock_replicas(count: int) -> AsyncIterator[Mocks]:
    mocks, servers = Mocks(), []
    for _ in range(count):
        sock = socket.create_server(("127.0.0.1", 0), backlog=4096)
        mocks.urls.append(f"http://127.0.0.1:{sock.getsockname()[1]}")
        servers.append(Server(mocks, Limits(1 << 30, 1 << 32, 1 << 20, 600)))
        await servers[-1].listen(sock)
    try:
        yield mocks
    finally:
        for server in servers:
            server.stop_listening()
            server.close()
