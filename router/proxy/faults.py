"""What can go wrong with one try, and whether another is wise."""

from collections import OrderedDict
from enum import Enum

from xxhash import xxh3_64


class Fault(Enum):
    """The value is how a client is told, if no further try succeeds."""

    UNREACHABLE = "could not be reached"
    STALE = "closed an idle connection"
    BROKEN = "dropped the connection"
    FAILED = "failed while it ran the request"
    ABORTED = "aborted the request"
    HUNG = "stopped making progress"
    ERROR = "answered with an error"
    BUSY = "is busy"
    TIMEOUT = "was silent for longer than --request-timeout-secs"


# The replica lives and answered. Trying these again adds load, so they draw on the budget.
ANSWERED = (Fault.ERROR, Fault.BUSY)
# The request may have been the cause. An abort is not among these: it is what a shutdown does.
DELIVERED = (Fault.BROKEN, Fault.FAILED, Fault.HUNG, Fault.ERROR)


class RetryBudget:
    """Beyond a burst, retries may add a fifth to the load. A struggling fleet gets no storm on top."""

    BURST = 200.0
    PER_REQUEST = 0.2

    def __init__(self) -> None:
        self._left = self.BURST

    def earn(self) -> None:
        if self._left < self.BURST:
            self._left += self.PER_REQUEST

    def spend(self) -> bool:
        if self._left < 1:
            return False
        self._left -= 1
        return True


def most_deaths(replicas: int) -> int:
    """How many engines may die under one request before it is blamed. One death is no evidence."""
    return 2 if replicas < 6 else 3


class Quarantine:
    """Bodies that killed engines. Clients retry, and each round would take more of the fleet."""

    SECS = 600.0
    SIZE = 1024

    def __init__(self) -> None:
        self._until: OrderedDict[int, float] = OrderedDict()

    def add(self, body: list[bytes], now: float) -> None:
        self._until[_digest(body)] = now + self.SECS
        if len(self._until) > self.SIZE:
            self._until.popitem(last=False)

    def holds(self, body: list[bytes], now: float) -> bool:
        while self._until and next(iter(self._until.values())) < now:
            self._until.popitem(last=False)
        return bool(self._until) and _digest(body) in self._until


def _digest(body: list[bytes]) -> int:
    digest = xxh3_64()
    for piece in body:
        digest.update(piece)
    return digest.intdigest()
