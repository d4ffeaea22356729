"""Chooses blocks for a dense profile that keep a long simulation quick."""

from itertools import chain, islice

from loadgen.engine.profile import Profile
from loadgen.workloads.base import ClosedLoop, Workload

_SAMPLE = 1000
_QUICK_TOKENS = 5_000_000
_LARGEST = 256


def coarse_block_size(workload: Workload, profile: Profile) -> int:
    """Up to 1% of a mean prompt, so a hit loses 0.5% of one. A small workload keeps the real size."""
    if profile.hybrid:
        return profile.block_size
    requests = chain(*workload.users()) if isinstance(workload, ClosedLoop) else workload.requests()
    lengths = [request.prompt_tokens for request in islice(requests, _SAMPLE)]
    size = profile.block_size
    if sum(lengths) > _QUICK_TOKENS:
        most = min(sum(lengths) / len(lengths) / 100, profile.capacity / 1000, _LARGEST)
        while size * 2 <= most:
            size *= 2
    return size
