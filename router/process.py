"""The process around the router, with its sockets and signals."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import ssl
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import uvloop

from replica.launch.ports import listen
from router.fleet.models import NO_TOKENIZER, read_models
from router.http.messages import bearer_line
from router.http.upstream import Upstream
from router.prompts.reader import PromptReader
from router.settings import Settings
from router.tls import for_clients, for_replicas

if TYPE_CHECKING:
    from router.app import Router

log = logging.getLogger(__name__)

FIRST_ASK_SECS = 0.1


def run(settings: Settings) -> None:
    tls = for_clients(settings)
    sockets = (
        _listener(settings.host, settings.port, settings.listen_fd, "--port"),
        _listener(settings.admin_host, settings.admin_port, settings.admin_fd, "--admin-port"),
    )
    with suppress(ValueError):  # each stream takes two descriptors, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with closing(PromptReader.of(settings)) as reader:  # or a start that fails would wait for its process
        uvloop.run(_run(settings, reader, *sockets, tls))


def _listener(host: str, port: int, inherited: int | None, flag: str) -> socket.socket:
    return listen(host, port, flag) if inherited is None else socket.socket(fileno=inherited)


async def _run(
    settings: Settings,
    reader: PromptReader,
    main: socket.socket,
    admin: socket.socket,
    tls: ssl.SSLContext | None,
) -> None:
    router, loop = await _new_router(settings, reader), asyncio.get_running_loop()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    loop.add_signal_handler(signal.SIGHUP, router.tenants.reload)
    try:
        await router.start()
        if settings.listen_fd is not None:  # our predecessor serves until we can do as well
            await router.gateway.ready.wait()
        await router.listen(main, admin, tls)
        addresses = {"url": _url(main, tls is not None), "admin_url": _url(admin, False)}
        log.info(
            "listening", extra=addresses | {"policy": settings.policy, "replicas": len(settings.worker_urls)}
        )
        if settings.ready_fd is not None:
            with open(settings.ready_fd, "wb") as ready:
                ready.write(b"1")
        await signals.get()
        log.info("draining; a second signal stops at once", extra={"requests": router.server.busy})
        ways = [asyncio.create_task(router.drain()), asyncio.create_task(signals.get())]
        await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        for way in ways:
            way.cancel()
    finally:
        await router.close()


async def _new_router(settings: Settings, reader: PromptReader) -> Router:
    """Our imports take as long as the check of a tokenizer, which another process can make meanwhile."""
    if settings.worker_urls and (source := await _tokenizer_of(settings.worker_urls[0], settings)):
        reader.foresee(source)
    from router.app import Router

    _calm_collector()
    return Router(settings, reader)


async def _tokenizer_of(url: str, settings: Settings) -> str | None:
    """If the replica is there to say at once."""
    upstream = Upstream(url, 0, for_replicas(settings) if url.startswith("https") else None)
    try:
        reply = await upstream.fetch(b"GET", b"/v1/models", bearer_line(settings.replica_key), FIRST_ASK_SECS)
    except OSError:
        return None
    upstream.expire(everything=True)
    served = read_models(reply.body)
    source = served.tokenizer(settings.tokenizer)
    return source if served.names and source != NO_TOKENIZER else None


def _calm_collector() -> None:
    """Requests leave no cycles behind, and each collection stalls every stream."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 100)
    gc.enable()


def _url(sock: socket.socket, secure: bool) -> str:
    host, port = sock.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
