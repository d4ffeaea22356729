"""How connections get in under load, and out at shutdown. These run on uvloop, as the router does."""

import asyncio
import socket
import ssl
from contextlib import ExitStack, asynccontextmanager
from math import inf
from types import SimpleNamespace

import pytest
import uvloop

from router.http import downstream
from router.http.messages import Reply
from router.http.server import Limits, Server
from tests.support.certificates import certificate
from tests.support.waiting import eventually_async

GET = b"GET / HTTP/1.1\r\n\r\n"
LONG = bytes(32 << 20)


@asynccontextmanager
async def queued(count, data=GET):
    """A server, and clients that have connected while its loop stood still."""
    server = Server(SimpleNamespace(admit=lambda request: Reply(200)), Limits(1000, 1000, 1000, 600))
    with ExitStack() as stack:
        sock = socket.create_server(("127.0.0.1", 0))
        await server.listen(sock)
        stack.callback(server.close)
        stack.callback(server.stop_listening)
        clients = [stack.enter_context(socket.create_connection(sock.getsockname())) for _ in range(count)]
        for client in clients:
            client.sendall(data)
            client.setblocking(False)
        yield server, clients


async def heard(clients):
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(30):
        return [await loop.sock_recv(client, 1000) for client in clients]


def test_a_crowd_gets_in_within_a_few_turns_but_not_in_one():
    async def main():
        async with queued(100) as (server, clients):
            counts = []
            while len(server.connections) < len(clients):
                counts.append(len(server.connections))
                await asyncio.sleep(0)
            assert len(counts) < 20
            assert len(set(counts)) > 2
            assert all(reply.startswith(b"HTTP/1.1 200") for reply in await heard(clients))
            for connection in server.connections:
                own = connection._transport.get_extra_info("socket")
                assert own.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    uvloop.run(main())


def test_those_that_wait_when_it_stops_listening_are_answered():
    async def main():
        async with queued(100) as (server, clients):
            server.stop_listening()
            await server.emptied()
            server.close()
            for reply in await heard(clients):
                assert reply.startswith(b"HTTP/1.1 200")
                assert b"connection: close" in reply

    uvloop.run(main())


def test_one_of_them_that_says_nothing_does_not_hold_up_the_shutdown():
    async def main():
        async with queued(1, b"") as (server, _):
            server.stop_listening()
            await eventually_async(lambda: server.connections)
            (connection,) = server.connections
            assert connection.read_by < server.now + server.limits.stall_secs / 2

    uvloop.run(main())


@asynccontextmanager
async def far_behind(folder, secure, lines=b""):
    """A server that has stopped, with a long reply that its client has only begun to read."""
    ours = theirs = None
    if secure:
        cert, key = certificate(folder)
        ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context(cafile=cert)
        ours.load_cert_chain(cert, key)
    server = Server(SimpleNamespace(admit=lambda request: Reply(200, LONG)), Limits(1, 1, 9, 600))
    sock = socket.create_server(("127.0.0.1", 0))
    await server.listen(sock, ours)
    reader, writer = await asyncio.open_connection(*sock.getsockname(), ssl=theirs)
    try:
        writer.write(b"GET / HTTP/1.1\r\n%b\r\n" % lines)
        await reader.readuntil(b"\r\n\r\n")
        server.stop_listening()
        yield server, reader
    finally:
        writer.transport.abort()
        server.close()


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("lines", [b"", b"connection: close\r\n"])
def test_a_reply_that_is_still_going_out_is_not_cut_by_a_shutdown(secure, lines, tmp_path, monkeypatch):
    async def main():
        async with far_behind(tmp_path, secure, lines) as (server, reader):
            server._sweep()
            assert (await reader.readexactly(len(LONG))).count(0) == len(LONG)
            await eventually_async(lambda: server._sweep() or not server.connections)

    monkeypatch.setattr(downstream, "RETIRE_SECS", -1)
    monkeypatch.setattr("router.http.server.SWEEP_SECS", 600)
    uvloop.run(main())


@pytest.mark.parametrize("secure", [False, True])
def test_a_client_that_reads_no_more_holds_up_a_shutdown_only_for_its_timeout(secure, tmp_path):
    async def main():
        async with far_behind(tmp_path, secure) as (server, _):
            server.limits = Limits(1, 1, 9, 0)
            (connection,) = server.connections
            connection.write_by = inf  # as with too little unsent to pause the writer
            await eventually_async(lambda: not server.connections)

    uvloop.run(main())
