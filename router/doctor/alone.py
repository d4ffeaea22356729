"""An examination with no router running: only the parts that watch the fleet are started.

It listens on no port and says nothing in Redis, so running routers do not count it as one of them.
"""

import asyncio
from contextlib import AsyncExitStack, suppress

from router.app import new_fleet
from router.discovery.discovery import Discovery
from router.doctor.doctor import Doctor
from router.doctor.findings import Report
from router.settings import Settings
from router.tasks import Tasks


async def examine(settings: Settings, timeout: float) -> Report:
    async with AsyncExitStack() as stack:
        (fleet, reader), tasks = new_fleet(settings), Tasks()
        stack.callback(reader.close)
        for part in (fleet.feeds, fleet.catalog, fleet, tasks):
            stack.push_async_callback(part.close)
        discovery = Discovery(settings, fleet)
        await fleet.feeds.start()
        for url in settings.worker_urls:
            fleet.add(url)
        tasks.start(discovery.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await discovery.listed()
        return await Doctor(fleet, reader).examine(timeout)
