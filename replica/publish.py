"""`kvroute-replica publish`: copies what an engine has cached to Redis, for any number of routers."""

import asyncio
import logging
import signal
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from replica.command.logs import LogOptions, start_logging
from replica.command.options import parse, split_commas
from replica.command.urls import ServerUrl
from replica.events.pacing import GATHER_SECS
from replica.events.sources import Endpoint, EventSource, boot_time, discover, from_flags
from replica.store.connection import RedisUrl, connect

if TYPE_CHECKING:
    import httpx
    from redis.asyncio import Redis

log = logging.getLogger(__name__)

_POLL_SECS = 0.25
_REDISCOVER_SECS = 5.0


_Endpoints = Annotated[list[Endpoint], BeforeValidator(split_commas)]


class PublishOptions(LogOptions, title="publishing"):
    """Follows one vLLM or SGLang server's cache events, and keeps its block keys in Redis."""

    configurable = True

    worker_url: ServerUrl = Field(
        "http://127.0.0.1:8000", description="where this process reaches the server"
    )
    advertise_url: ServerUrl | None = Field(None, description="what routers call it (default: --worker-url)")
    redis_url: RedisUrl = Field(description="redis://host:6379/0, or rediss:// for TLS", repr=False)
    redis_password: SecretStr | None = Field(None, description="better given as KVROUTE_REDIS_PASSWORD")
    kv_event_source: _Endpoints = Field(
        [], title="ENDPOINT", description="the event socket of each rank (default: ask the server)"
    )
    kv_event_replay_source: _Endpoints = Field([], title="ENDPOINT", description="their replay sockets")
    kv_event_topic: str = Field("", description="take only this topic from --kv-event-source")
    data_parallel_size: int = Field(
        1, ge=1, le=1024, title="N", description="ranks on the ports that follow one --kv-event-source"
    )

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.kv_event_replay_source and not self.kv_event_source:
            raise ValueError("--kv-event-replay-source needs --kv-event-source")
        self.sources()
        return self

    def sources(self) -> dict[int, EventSource]:
        events, replays = self.kv_event_source, self.kv_event_replay_source
        ranks = range(max(len(events), self.data_parallel_size) if events else 0)
        return {
            rank: from_flags(self.worker_url, events, replays, rank, self.kv_event_topic) for rank in ranks
        }


async def publish(
    worker_url: str,
    redis_url: str,
    *,
    advertise_url: str | None = None,
    redis_password: str | None = None,
    sources: Mapping[int, EventSource] | None = None,
) -> None:
    """Runs until cancelled, through restarts of the engine and Redis. URLs are as `server_url` gives them.

    With no `sources`, it asks the server, and keeps asking, since a restart may change them.
    """
    import httpx

    # The server is ours and near: a proxy from the environment would be the wrong way to it.
    async with httpx.AsyncClient(trust_env=False) as client:
        redis = connect(redis_url, redis_password)
        try:
            ranks = _Ranks(client, redis, worker_url, advertise_url or worker_url)
            await (ranks.follow_named(sources) if sources else ranks.follow_discovered())
        finally:
            await redis.aclose()


class _Ranks:
    def __init__(self, client: httpx.AsyncClient, redis: Redis, url: str, advertised: str) -> None:
        self._client, self._redis, self._url, self._advertised = client, redis, url, advertised

    async def follow_named(self, sources: Mapping[int, EventSource]) -> None:
        async with asyncio.TaskGroup() as group:
            for rank, source in sources.items():
                group.create_task(self._follow(rank, source))

    async def follow_discovered(self) -> None:
        log.info("waiting for the server to name its event sockets", extra={"replica": self._url})
        running: dict[tuple[int, EventSource], asyncio.Task[None]] = {}
        warned = False
        async with asyncio.TaskGroup() as group:
            while True:
                sources = await self._discover()
                if sources:
                    for gone in running.keys() - sources.items():
                        task = running.pop(gone)
                        task.cancel()
                        await asyncio.wait([task])
                    for new in sources.items() - running.keys():
                        running[new] = group.create_task(self._follow(*new))
                elif sources is not None and not running and not warned:
                    warned = True
                    advice = "start it with --kv-events-config, or pass --kv-event-source"
                    log.warning("the server names no event socket in reach; %s", advice)
                await asyncio.sleep(_REDISCOVER_SECS if running else _POLL_SECS * (8 if warned else 1))

    async def _discover(self) -> dict[int, EventSource] | None:
        import httpx

        try:
            return await discover(self._client, self._url)
        except httpx.HTTPError:
            return None

    async def _is_up(self) -> bool:
        return await self._discover() is not None

    async def _follow(self, rank: int, source: EventSource) -> None:
        from replica.events.sequence import Counts
        from replica.events.subscriber import Subscriber
        from replica.store.writer import Writer

        log.info("publishing", extra={"replica": self._advertised, "rank": rank, "endpoint": source.endpoint})
        counts = Counts()
        writer = Writer(self._redis, self._advertised, rank, counts)
        subscriber = Subscriber(
            source,
            writer,
            counts,
            ask_boot=partial(boot_time, self._client, self._url),
            is_up=self._is_up,
            gather_secs=lambda: GATHER_SECS,
            progress=await writer.restore(can_replay=source.replay_endpoint is not None),
        )
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(subscriber.run())
                group.create_task(writer.run(lambda: subscriber.progress))
        except asyncio.CancelledError:
            await writer.close(lambda: subscriber.progress)
            raise


async def _until_signalled(options: PublishOptions) -> None:
    password = options.redis_password.get_secret_value() if options.redis_password else None
    task = asyncio.create_task(
        publish(
            options.worker_url,
            options.redis_url,
            advertise_url=options.advertise_url,
            redis_password=password,
            sources=options.sources(),
        )
    )
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


def main(argv: list[str], prog: str) -> None:
    options = parse(PublishOptions, argv, prog)
    start_logging(options)
    import uvloop

    uvloop.run(_until_signalled(options))
