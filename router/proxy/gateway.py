"""The main port: which paths exist, who may call them, and what all requests share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from math import ceil
from time import monotonic
from typing import Any

import msgspec

from policies.jobs import Booking
from router.apis.base import Api
from router.apis.routes import DEFAULT, ROUTES
from router.fleet.membership import Fleet
from router.http.convoy import Convoy
from router.http.downstream import Downstream, Request
from router.http.messages import JSON, Reply
from router.http.moderator import Moderator
from router.metrics.stats import Stats
from router.prompts.reader import PromptReader
from router.proxy import stored
from router.proxy.errors import RefusedError
from router.proxy.exchange import Exchange
from router.proxy.faults import Quarantine, RetryBudget
from router.proxy.headers import HeaderRules
from router.settings import Settings
from router.sync.routers import Routers
from router.tenants.directory import Directory
from router.tenants.tenant import Tenant

log = logging.getLogger(__name__)

# Paths are compared as they were sent, so no other spelling of a control path can slip through.
INFERENCE = {path.encode(): api for path, api in ROUTES.items()}
READINESS = {b"/health", b"/readiness", b"/ping", b"/health_generate"}
ASKED_OF_A_REPLICA = {b"/v1/models", b"/version"}
ADMIN_PATHS: tuple[bytes, ...] = (
    b"/metrics",
    b"/explain",
    b"/workers",
    b"/list_workers",
    b"/add_worker",
    b"/remove_worker",
)
ADMIN_PATHS += (b"/get_loads", b"/get_model_info", b"/get_server_info", b"/flush_cache")
ADMIN_PATHS += (b"/misses", b"/prefixes", b"/recording", b"/settings", b"/scaling", b"/doctor", b"/dashboard")
ASK_SECS = 5.0


class Gateway:
    def __init__(
        self, settings: Settings, fleet: Fleet, reader: PromptReader, tenants: Directory, routers: Routers
    ) -> None:
        self.fleet = fleet
        self.reader = reader
        self.tenants = tenants
        self.routers = routers
        self.headers = HeaderRules(settings)
        self.stats = Stats()
        self.moderator = Moderator()
        self.replies = Convoy()
        """It takes one turn of the loop, so nobody can see a reply before its books are done."""
        self.retry_budget = RetryBudget()
        self.quarantine = Quarantine()
        self.max_retries = 0 if settings.disable_retries else settings.retry_max_retries
        self.resumes = settings.resume_streams
        self.timeout = settings.request_timeout_secs
        self.ready = asyncio.Event()
        """Indexes and tokenizers are loaded, or have had their time."""
        self.warm = asyncio.Event()
        """Requests that came before that have waited long enough."""
        self.stopping = False
        self.new_exchange: Callable[[Gateway, Request, Api, Tenant, bytes], Exchange] = Exchange
        self.observers: list[Callable[[Exchange], None]] = [self.stats.count]
        """Each sees every finished exchange."""
        self.booked: Callable[[Exchange, Booking], None] = lambda exchange, booking: None
        """Sees each first booking, while the body is still there."""
        self._access_log = settings.access_log or settings.log_level == "debug"

    @property
    def unready(self) -> str | None:
        """Why this router should get no traffic."""
        if self.stopping:
            return "shutting down"
        if not self.ready.is_set() or self.fleet.catalog.awaits_first_tokenizer:
            return "starting"
        return None if any(engine.available for engine in self.fleet.engines) else "no replica is available"

    def admit(self, request: Request) -> Reply | None:
        path, method = request.url.partition(b"?")[0], request.method
        api = INFERENCE.get(path) if method == b"POST" else None
        if api is None:
            if method in (b"GET", b"HEAD") and (path in READINESS or path == b"/liveness"):
                return self.probe(path)
            if method == b"OPTIONS" and (
                path in INFERENCE or path in ASKED_OF_A_REPLICA or stored.is_path(path)
            ):
                if (
                    request.headers.get(b"content-length", b"0") != b"0"
                    or b"transfer-encoding" in request.headers
                ):
                    return self.refuse(
                        request, 400, "A preflight request has no body."
                    )  # it has no key, either
                return self.headers.preflight(request.headers)
            if stored.is_route(method, path):
                api = stored.API
            elif method != b"GET" or path not in ASKED_OF_A_REPLICA:
                return _no_route(path)
        tenant = self.tenants.identify(request.headers)
        if tenant is None:
            return self.refuse(request, 401, "The API key is missing or not valid.")
        if api is not None:
            request.context = api, tenant
        return None

    def serve(self, request: Request, client: Downstream) -> Coroutine[Any, Any, None]:
        if request.context is None:
            return self._ask(request, client)
        api, tenant = request.context
        return self.new_exchange(self, request, api, tenant, self.headers.request_id(request.headers)).run(
            client
        )

    def refuse(self, request: Request, status: int, message: str) -> Reply:
        self.stats.turned_away[status] += 1
        api = INFERENCE.get(request.url.partition(b"?")[0], DEFAULT)
        error = RefusedError(status, message, retry_after=1 if status == 503 else None)
        return self.error(request, api, error, self.headers.request_id(request.headers))

    def error(self, request: Request, api: Api, error: RefusedError, request_id: bytes) -> Reply:
        lines = b"%bx-request-id: %b\r\n%b" % (JSON, request_id, self.headers.cors(request.headers))
        if error.retry_after is not None:
            lines += b"retry-after: %d\r\n" % max(1, ceil(error.retry_after))
        if error.status == 401:
            lines += b"www-authenticate: Bearer\r\n"
        return Reply(error.status, api.error_body(error.status, error.message), lines)

    def probe(self, path: bytes) -> Reply:
        trouble = None if path == b"/liveness" else self.unready
        return Reply(503 if trouble else 200, msgspec.json.encode({"status": trouble or "ok"}), JSON)

    def finish(self, exchange: Exchange) -> None:
        """The last phase, on every way out."""
        for observe in self.observers:
            try:
                observe(exchange)
            except Exception:  # the client has its reply, and must not lose it to a bystander
                log.exception("cannot account for a request")
        failed = exchange.status >= 500 or exchange.fault is not None
        if failed or self._access_log:
            booking, job = exchange.booking, exchange.job
            fields = {
                "request_id": exchange.request_id.decode(),
                "api": exchange.api.name,
                "status": exchange.status,
                "tenant": exchange.tenant.name,
                "replica": booking and booking.target.name,
                "prompt_tokens": job and job.prompt.length,
                "expected_cached_tokens": booking and booking.match.cached,
                "cached_tokens": booking and booking.cached_tokens,
                "held_ms": round(exchange.held * 1000),
                "total_ms": round((monotonic() - exchange.request.began) * 1000),
                "faults": [f"{each.engine.name} {each.fault.value}" for each in exchange.failures],
            }
            log.log(
                logging.WARNING if failed else logging.INFO,
                "request failed" if failed else "request",
                extra=fields,
            )

    async def _ask(self, request: Request, client: Downstream) -> None:
        """A question that any replica can answer, and that takes no engine time."""
        await self.warm.wait()
        catalog = self.fleet.catalog
        if request.method == b"GET" and request.url.startswith(b"/v1/models") and not catalog.uniform:
            listing = msgspec.json.encode({"object": "list", "data": catalog.cards})
            return client.send(Reply(200, listing, JSON + self.headers.cors(request.headers)))
        lines = self.headers.for_replica(request.headers, self.headers.request_id(request.headers))
        for replica in list(dict.fromkeys(e.replica for e in self.fleet.engines if e.available))[:3]:
            try:
                status, headers, body = await replica.upstream.fetch(
                    request.method, request.url, lines, ASK_SECS
                )
            except OSError:
                self.fleet.suspect(replica)
            else:
                return client.send(Reply(status, body, self.headers.for_client(headers, request.headers)))
        return client.send(self.refuse(request, 503, "No replica is available."))


def _no_route(path: bytes) -> Reply:
    """As vLLM words it."""
    if path in INFERENCE or path in ASKED_OF_A_REPLICA:
        return Reply(405, b'{"detail":"Method Not Allowed"}', JSON)
    hint = b": this path is on the admin port" if path == b"/" or path.startswith(ADMIN_PATHS) else b""
    return Reply(404, b'{"detail":"Not Found%b"}' % hint, JSON)
