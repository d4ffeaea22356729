"""One server: the connections to it, and what we learn by asking it."""

import asyncio
import logging
import re
import ssl
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from router.fleet.engine import Engine
from router.fleet.health import Health, Standing
from router.fleet.models import Served, read_models
from router.fleet.scrape import Scrape, read_metrics
from router.http.messages import JSON, bearer_line
from router.http.upstream import CONNECT_SECS, Fetched, Upstream
from router.settings import Settings

if TYPE_CHECKING:
    from router.proxy.relay import Attempt

log = logging.getLogger(__name__)

TEST_SECS = 10.0
UNKNOWN_RELEASE = 0, 0
"""Older than any, until it answers."""
_RELEASE = re.compile(rb'"version": ?"(\d{1,4})\.(\d{1,4})')


class Replica:
    def __init__(self, url: str, settings: Settings, tls: ssl.SSLContext | None) -> None:
        self.url = url
        self.upstream = Upstream(url, settings.pool_idle_timeout_secs, tls)
        self.health = Health()
        self.served: Served | None = None
        self.release: tuple[int, int] | None = None
        """vLLM's major and minor number; None for another kind of server."""
        self.scrape = Scrape()
        self.engines: list[Engine] = []
        self.attempts: set[Attempt] = set()
        self.draining = False
        self.wake = asyncio.Event()
        """Set to have it probed now."""
        self._probed = asyncio.Event()
        self._settings = settings
        key = settings.replica_key
        self._auth = bearer_line(key)

    async def probe(self) -> bool:
        """Ask whether it is well, and note the answer."""
        probed, self._probed = self._probed, asyncio.Event()
        path = self._settings.health_check_endpoint
        if path == "/health" and self.served and self.served.is_sglang:
            path = "/ready"  # its /health runs the model, and takes a second at the least
        try:
            status = (await self._get(path)).status
            if status == 404 and (await self._get("/v1/models")).status == 404:
                self.health.failed(
                    f"it has neither {path} nor /v1/models; check its URL, or set --health-check-endpoint",
                    monotonic(),
                )
            elif status < 500:  # one that lacks the path, or wants a key for it, is still up
                self.health.passed()
            else:
                self.health.failed(f"its health check answers {status}", monotonic())
        except TimeoutError:
            now = monotonic()
            if any(now - engine.watchdog.heard < 1 for engine in self.engines):
                self.health.passed()  # a busy server answers late, but its output still comes
            else:
                self.health.timed_out(now)
        except OSError as error:
            self.unreachable(error)
        probed.set()
        return self.health.standing is Standing.GOOD

    def excuse(self, secs: float) -> None:
        self.health.silent_since += secs
        for engine in self.engines:
            engine.watchdog.silent_since += secs

    def unreachable(self, error: OSError) -> None:
        self.health.failed(f"cannot connect: {error.strerror or error or 'timed out'}", monotonic())

    async def died_since(self, since: float) -> bool:
        """As a fresh probe shows."""
        if self.health.died < since and not self.draining:
            self.wake.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_SECS):
                    await self._probed.wait()
        return self.health.died >= since

    async def ask_models(self) -> Served | None:
        """None if it could not answer just now."""
        try:
            reply = await self._get("/v1/models")
        except OSError:
            return None
        if reply.status == 429 or reply.status >= 502:
            return None
        listed = read_models(reply.body)
        if not listed.names and self.served is None:
            fix = "; give the router its key as --api-key" if reply.status in (401, 403) else ""
            log.warning(
                f"a replica lists no model, so its tokenizer and which requests it takes are unknown{fix}",
                extra={"replica": self.url, "status": reply.status},
            )
        return listed if listed.names or self.served is None else self.served

    async def ask_release(self) -> tuple[int, int] | None:
        try:
            found = _RELEASE.search((await self._get("/version")).body)
        except OSError:
            return UNKNOWN_RELEASE
        return (int(found[1]), int(found[2])) if found else None

    async def ask_metrics(self) -> Scrape | None:
        try:
            reply = await self._get("/metrics")
        except OSError:
            return None
        return read_metrics(reply.body)

    async def test(self, engine: Engine) -> None:
        """Have a silent engine make one token. That tells a hang from a long reply that is not streamed."""
        model = {"model": self.served.model} if self.served and self.served.model else {}
        body = msgspec.json.encode({**model, "prompt": "?", "max_tokens": 1})
        lines = self._auth + JSON + engine.rank_line + b"x-request-id: kvroute-health\r\n"
        try:
            works = (
                await self.upstream.fetch(b"POST", b"/v1/completions", lines, TEST_SECS, body)
            ).status == 200
        except TimeoutError:
            return
        except OSError:
            works = False
        if works:
            engine.watchdog.alive(monotonic())
        else:
            engine.watchdog.cannot_ask(
                engine.metrics.progress is not None, bool(engine.bookings), monotonic()
            )
            await asyncio.sleep(1)

    async def flush(self) -> str | None:
        """Empty its prefix cache, or say why not."""
        path = b"/flush_cache" if self.served and self.served.is_sglang else b"/reset_prefix_cache"
        try:
            status, _, body = await self.upstream.fetch(b"POST", path, self._auth, TEST_SECS)
        except OSError:
            return "it does not answer"
        if status == 404:
            return "vLLM allows this only with VLLM_SERVER_DEV_MODE=1"
        if status != 200 or b"false" in body:
            return "it refused; requests may be using the cache"
        for engine in self.engines:
            engine.cache.forget()
        return None

    async def _get(self, path: str) -> Fetched:
        return await self.upstream.fetch(
            b"GET", path.encode(), self._auth, self._settings.health_check_timeout_secs
        )
