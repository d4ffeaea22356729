"""Emulated replicas and their events, for tests."""

import json
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import zmq
import zmq.asyncio

from loadgen.emulator.fleet import Emulator
from loadgen.emulator.options import EmulatorOptions
from tests.support.ports import free_port
from tests.support.waiting import eventually_async


def restartable(**options):
    """An emulator whose ports nobody else can take while a replica is down."""
    replicas, ranks = options["replicas"], options.get("data_parallel_size", 1)
    ports = {"port": free_port(replicas), "event_port": free_port(2 * replicas * ranks)}
    return Emulator(EmulatorOptions(**ports | options))


@asynccontextmanager
async def one_replica(**options):
    """A replica and a client for it: dense and instant, unless the options say otherwise."""
    options = {"replicas": 1, "profile": "dense-8b", "instant": True} | options
    async with restartable(**options) as emulator:
        replica = emulator.replicas[0]
        async with aiohttp.ClientSession(replica.url, timeout=aiohttp.ClientTimeout(60)) as client:
            yield replica, client


async def complete(client, prompt, headers=None, **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    async with client.post("/v1/completions", json=body, headers=headers) as response:
        return await response.json()


async def cached_tokens(client, prompt, **fields):
    return (await complete(client, prompt, **fields))["usage"]["prompt_tokens_details"]["cached_tokens"]


def data_of(stream):
    lines = [line.removeprefix("data: ") for line in stream.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


@asynccontextmanager
async def subscribed(replica):
    """Yields a coroutine function that gives the next batch's number and payload."""
    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        before = replica.subscriptions
        socket.subscribe(b"")
        socket.connect(replica.publishers[0].endpoint)
        await eventually_async(lambda: replica.subscriptions > before, interval=0.005)

        async def next_batch():
            _, number, payload = await socket.recv_multipart()
            return int.from_bytes(number, "big"), payload

        yield next_batch


async def replayed(replica, start=0):
    """The payloads that the replay socket has from batch `start` on, by number."""
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(replica.publishers[0].replay_endpoint)
        await socket.send_multipart([b"", start.to_bytes(8, "big")])
        batches = {}
        while (frames := await socket.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            batches[int.from_bytes(frames[2], "big")] = frames[3]
        return batches


def events_of(payload):
    return msgspec.msgpack.decode(payload)[1]
