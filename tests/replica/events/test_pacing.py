import asyncio
from contextlib import suppress

import pytest

from replica.events.pacing import heed_cancellation


async def test_a_cancellation_that_a_library_dropped_still_ends_the_task():
    async def work():
        heed_cancellation()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        heed_cancellation()

    task = asyncio.create_task(work())
    await asyncio.sleep(0)
    assert task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
