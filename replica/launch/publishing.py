"""The publisher of an engine that we launched."""

import asyncio
import logging
import time

from pydantic import SecretStr

from replica.events.sources import from_flags
from replica.launch.engine import Engine
from replica.launch.lifetime import Backoff
from replica.publish import publish

log = logging.getLogger(__name__)


async def keep_publishing(
    engine: Engine, redis_url: str, password: SecretStr | None, advertise_url: str | None = None
) -> None:
    """Runs until cancelled. A fault here costs the routers some exactness, and must not stop the engine."""
    if engine.event_endpoint is None:
        return
    replays = [engine.replay_endpoint] if engine.replay_endpoint else []
    sources = {0: from_flags(engine.url, [engine.event_endpoint], replays)}
    secret, backoff = password.get_secret_value() if password else None, Backoff()
    while True:
        since = time.monotonic()
        task = asyncio.create_task(
            publish(
                engine.url, redis_url, advertise_url=advertise_url, redis_password=secret, sources=sources
            )
        )
        try:
            await asyncio.wait([task])
        finally:
            # The Redis client can swallow a cancellation that meets one of its timeouts.
            while task.cancel():
                await asyncio.wait([task], timeout=5)
        log.error("the publisher crashed; starting it again", exc_info=task.exception())
        await asyncio.sleep(backoff.after_run(time.monotonic() - since))
