"""`kvroute serve`: the process around the router, with its sockets and signals."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import ssl
from contextlib import suppress
from typing import TYPE_CHECKING

from replica.command.logs import start_logging
from replica.command.options import parse
from replica.launch.ports import listen
from router.compat import translate
from router.settings import Settings
from router.tls import for_clients

if TYPE_CHECKING:
    from router.app import Router

log = logging.getLogger(__name__)


def main(argv: list[str], prog: str) -> None:
    argv, remarks = translate(argv)
    settings = parse(Settings, argv, prog)
    start_logging(settings)
    for remark in remarks:
        log.warning(remark)
    tls = for_clients(settings)
    sockets = (
        _listener(settings.host, settings.port, settings.listen_fd, "--port"),
        _listener(settings.admin_host, settings.admin_port, settings.admin_fd, "--admin-port"),
    )
    with suppress(ValueError):  # each stream takes two descriptors, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    import uvloop

    uvloop.run(_run(settings, *sockets, tls))


def _listener(host: str, port: int, inherited: int | None, flag: str) -> socket.socket:
    return listen(host, port, flag) if inherited is None else socket.socket(fileno=inherited)


async def _run(
    settings: Settings, main: socket.socket, admin: socket.socket, tls: ssl.SSLContext | None
) -> None:
    router, loop = _new_router(settings), asyncio.get_running_loop()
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


def _new_router(settings: Settings) -> "Router":
    """Imports are most of the start, so the process that will read the tokenizer makes its own meanwhile."""
    gc.disable()
    from router.prompts.helper.parent import Helper

    loader = Helper()
    if settings.tokenizer != ["none"]:
        loader.prepare()
    from router.app import Router

    _calm_collector()
    return Router(settings, loader)


def _calm_collector() -> None:
    """Requests leave no cycles behind, and each collection stalls every stream."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 100)
    gc.enable()


def _url(sock: socket.socket, secure: bool) -> str:
    host, port = sock.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
