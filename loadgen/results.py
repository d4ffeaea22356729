"""What became of one request, in a live or a simulated run."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from operator import attrgetter

from msgspec import msgpack

REFUSED = "refused"


@dataclass(slots=True)
class Result:
    """Times are seconds from the start of the run; latencies count from `scheduled`."""

    scheduled: float
    prompt_tokens: int
    ideal_cached_tokens: int = 0
    """What one unlimited cache would have held."""
    first_token: float | None = None
    ended: float | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    held: float = 0.0
    replica: str | None = None
    user: int | None = None
    tenant: str = ""
    error: str | None = None
    """`refused` for a 429."""


_values = attrgetter(*(field.name for field in fields(Result)))


class Results:
    """A run's results in the order added. Each is packed, at a quarter of its size, once it has `ended`."""

    def __init__(self, results: Iterable[Result] = ()) -> None:
        self._packed, self._edges = bytearray(), array("Q", [0])
        self._open: deque[Result] = deque()
        for result in results:
            self.append(result)

    def append(self, result: Result) -> None:
        self._open.append(result)
        while self._open and self._open[0].ended is not None:
            self._packed += msgpack.encode(_values(self._open.popleft()))
            self._edges.append(len(self._packed))

    def __len__(self) -> int:
        return len(self._edges) - 1 + len(self._open)

    def __getitem__(self, index: int) -> Result:
        index, edges = range(len(self))[index], self._edges
        if index + 1 >= len(edges):
            return self._open[index + 1 - len(edges)]
        return Result(*msgpack.decode(self._packed[edges[index] : edges[index + 1]]))

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Results) and list(self) == list(other)
