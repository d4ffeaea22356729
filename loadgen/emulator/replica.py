"""One emulated vLLM server, through its boots, deaths and restarts."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from aiohttp import web

from loadgen.emulator.endpoints import application
from loadgen.emulator.errors import ApiError, engine_failure
from loadgen.emulator.faults import FaultOptions, Faults
from loadgen.emulator.language import Language
from loadgen.emulator.metrics import Metrics, RankMetrics
from loadgen.emulator.options import EmulatorOptions
from loadgen.emulator.publisher import Publisher
from loadgen.emulator.rank import Rank
from loadgen.engine.profile import Profile

_KEEP_ALIVE_SECS = 5.0
# Long enough for the control request that asked for a kill to get its answer.
_ANSWER_SECS = 0.05


class Received(NamedTuple):
    path: str
    headers: Mapping[str, str]
    body: bytes


class Replica:
    """It keeps its ports, faults and counts over a restart."""

    metrics: Metrics

    def __init__(
        self, options: EmulatorOptions, model: str, profile: Profile, language: Language, number: int
    ) -> None:
        self.options = options
        self.profile = profile
        self.language = language
        self.model = model
        self.adapters = list(options.lora_modules)
        self.faults = Faults.model_validate(options.model_dump(include=set(FaultOptions.model_fields)))
        self.port = options.port and options.port + number
        self.ranks: list[Rank] = []
        self.publishers: list[Publisher] = []
        self.responses: dict[str, tuple[bytes, dict[str, Any]]] = {}
        self.engine_alive = False
        self.booted = 0
        self.thawed = asyncio.Event()

        self.requests = self.in_flight = self.disconnects = 0
        """Inference requests: all that arrived, those being served, and those whose client left."""
        self.received: deque[Received] = deque(maxlen=options.keep_requests)
        self.reused: dict[web.RequestHandler, bool] = {}
        """Whether each connection has carried more than one request."""

        size, first = options.data_parallel_size, options.event_port
        ports = range(first + 2 * size * number, first + 2 * size * (number + 1), 2)
        self._event_ports = [(port, port + 1) if first else (0, 0) for port in ports]
        self._runner: web.AppRunner | None = None
        self._pending: asyncio.Task[None] | None = None
        self.faults.watch(self._follow_faults)

    @property
    def url(self) -> str:
        host = self.options.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    @property
    def subscriptions(self) -> int:
        """Event subscriptions in this boot, on the rank that has had the fewest."""
        return min((publisher.subscriptions for publisher in self.publishers), default=0)

    async def start(self) -> None:
        """With empty caches, and events numbered from 0."""
        options = self.options
        ranks = options.data_parallel_size
        self.metrics = Metrics(self.model, self.profile, ranks, prefix_caching=options.prefix_caching)
        self.ranks, self.responses, self.booted = [], {}, int(time.time())
        for number, ports in enumerate(self._event_ports):
            publisher = Publisher(options, self.faults, number, ports) if options.events else None
            if publisher:
                self.publishers.append(publisher)
                self._event_ports[number] = publisher.ports
            self.ranks.append(
                Rank(self.profile, options, self.faults, RankMetrics(self.metrics, number), publisher)
            )
        self.engine_alive = True
        self._runner = web.AppRunner(
            application(self),
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=_KEEP_ALIVE_SECS,
            shutdown_timeout=1,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, options.host, self.port, backlog=2048).start()
        self.port = self._runner.addresses[0][1]

    def crash(self) -> None:
        """The engine dies under a live server: requests end with a 500, and /health says 503."""
        self.engine_alive = False
        for rank in self.ranks:
            rank.stop()

    async def kill(self) -> None:
        """As SIGKILL: connections are cut, and the ports close."""
        runner, self._runner = self._runner, None
        if runner and runner.server:
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
        self.crash()
        publishers, self.publishers = self.publishers, []
        for publisher in publishers:
            await publisher.close()
        if runner:
            await runner.cleanup()

    async def restart(self, down_for: float = 0.0) -> None:
        await self.kill()
        await asyncio.sleep(down_for)
        await self.start()

    async def close(self) -> None:
        if self._pending:
            self._pending.cancel()
            await asyncio.wait([self._pending])
        await self.kill()

    def reset_cache(self, *, announce: bool = True) -> bool:
        """False if an engine has blocks in use."""
        done = [rank.reset(announce=announce) for rank in self.ranks]
        return all(done)

    def soon(self, action: Callable[[], Awaitable[None]]) -> None:
        async def later() -> None:
            await asyncio.sleep(_ANSWER_SECS)
            await action()

        if self._pending is None or self._pending.done():
            self._pending = asyncio.create_task(later())

    def note(self, request: web.Request, body: bytes) -> None:
        self.requests += 1
        self.received.append(Received(request.path_qs, request.headers, body))

    def note_connection(self, request: web.Request) -> None:
        reused = self.reused[request.protocol] = request.protocol in self.reused
        if not reused and len(self.reused) % 256 == 0:
            self.reused = {protocol: was for protocol, was in self.reused.items() if protocol.transport}

    def adapter_for(self, model: str | None) -> str | None:
        if model and model != self.model and model not in self.adapters:
            raise ApiError(404, f"The model `{model}` does not exist.", "model")
        return model if model in self.adapters else None

    def rank_for(self, header: str | None) -> Rank:
        if not self.engine_alive:
            raise engine_failure()
        if header is None:
            return min(self.ranks, key=lambda rank: len(rank.active))
        if header not in map(str, range(len(self.ranks))):
            raise ApiError(400, f"data_parallel_rank {header!a} is out of range [0, {len(self.ranks)}).")
        return self.ranks[int(header)]

    def stored_response(self, response_id: str) -> tuple[bytes, dict[str, Any]]:
        """Its tokens, and the response itself."""
        if response_id not in self.responses:
            raise ApiError(404, f"Response with id {response_id!a} not found.", "response_id")
        return self.responses[response_id]

    def _follow_faults(self) -> None:
        (self.thawed.clear if self.faults.freeze else self.thawed.set)()
        for rank in self.ranks:
            rank.follow_faults()
