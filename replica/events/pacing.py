"""Lets long-running tasks share the event loop."""

import asyncio
import time

GATHER_SECS = 0.1
"""The longest that batches wait to be taken together. Meanwhile a router goes by its own placements."""
_SLICE_SECS = 0.002
_slice_ends = 0.0


async def breathe() -> None:
    """Call between small steps. Lets the loop run once a slice is used up.

    All callers share one slice for each turn of the loop, or 64 replays at once would take 64.
    """
    global _slice_ends
    ended = _slice_ends
    if time.monotonic() >= ended:
        await asyncio.sleep(0)
        if _slice_ends == ended:
            _slice_ends = time.monotonic() + _SLICE_SECS


def has_breath() -> bool:
    """Whether `breathe` would return at once."""
    return time.monotonic() < _slice_ends
