"""A consistent hash ring over targets' names, the same on every router that sees the same targets."""

from bisect import bisect_left
from collections.abc import Iterator

from xxhash import xxh3_64_intdigest

from policies.jobs import Job
from policies.target import Target

POINTS_PER_TARGET = 64
PREFIX_TOKENS = 1024
"""How much of a prompt names its place: past a short system prompt, within most first turns."""


class Ring:
    def __init__(self, targets: list[Target]) -> None:
        points = sorted(
            (xxh3_64_intdigest(target.name.encode(), seed), index)
            for index, target in enumerate(targets)
            for seed in range(POINTS_PER_TARGET)
        )
        self._points = [point for point, _ in points]
        self._owners = [targets[index] for _, index in points]

    def walk(self, key: int) -> Iterator[Target]:
        """Targets in ring order from the key, each many times."""
        owners = self._owners
        start = bisect_left(self._points, key)
        for index in range(start - len(owners), start):
            yield owners[index]

    def first(self, key: int, among: list[Target]) -> Target:
        """The first of `among` from the key on."""
        for target in self.walk(key):
            if target in among:
                return target
        return among[0]


def ring_key(job: Job, block_size: int, tokens: int = PREFIX_TOKENS) -> int:
    """Where on the ring a job belongs: by its session, or else by its prompt to just past `tokens`."""
    if job.session is not None:
        return xxh3_64_intdigest(job.session.encode(errors="replace"))
    keys = job.prompt.keys(block_size)
    if not keys:
        return xxh3_64_intdigest(job.prompt.length.to_bytes(8))
    return keys[min(len(keys) - 1, tokens // block_size)]
