"""Shares the event loop between long work and the streams that it serves."""

import asyncio
import time

_SLICE_SECS = 0.002


class Pacer:
    def __init__(self) -> None:
        self._until = time.monotonic() + _SLICE_SECS

    async def breathe(self) -> None:
        """Call between small steps. Lets the loop run once a slice is used up."""
        if time.monotonic() >= self._until:
            await asyncio.sleep(0)
            self._until = time.monotonic() + _SLICE_SECS
