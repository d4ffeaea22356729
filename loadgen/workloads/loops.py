"""When requests are sent: at recorded times, at random times, or by users who wait for each reply."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice, takewhile
from random import Random

from loadgen.workloads.base import Request

type Sessions = Callable[[int], list[Request] | None]
"""The session with this number, or None past the last. A request's `time` is the pause before it."""
_MOST_SESSIONS = 20_000


@dataclass(frozen=True)
class Replay:
    """Recorded times, from `start` and multiplied by `stretch`."""

    recorded: Callable[[], Iterator[Request]]
    start: float
    stretch: float
    until: float

    def requests(self) -> Iterator[Request]:
        timed = (replace(r, time=(r.time - self.start) * self.stretch) for r in self.recorded())
        return takewhile(lambda request: request.time <= self.until, timed)


@dataclass(frozen=True)
class Poisson:
    """Each arrival is the next request of a session. A higher rate means more sessions, not quicker ones."""

    sessions: Sessions
    rate: float
    turn_gap: float
    """The mean time between two requests of a session."""
    limit: int | None
    until: float
    seed: int

    def requests(self) -> Iterator[Request]:
        random, now = Random(f"arrivals {self.seed}"), 0.0
        for request in islice(self._mixed(random), self.limit):
            if now > self.until:
                return
            yield replace(request, time=now)
            now += random.expovariate(self.rate)

    def _mixed(self, random: Random) -> Iterator[Request]:
        fresh = _played(self.sessions, count())
        at_once = max(1, round(min(self.rate * self.turn_gap, self.limit or _MOST_SESSIONS, _MOST_SESSIONS)))
        waiting = [deque(session) for session in islice(fresh, at_once)]
        while waiting:
            # Drawing from the half that has waited longest leaves time for a reply before the next turn.
            turns = waiting.pop(random.randrange((len(waiting) + 1) // 2))
            yield turns.popleft()
            if turns := turns or deque(next(fresh, ())):
                waiting.append(turns)


@dataclass(frozen=True)
class Users:
    """Of n users, user u plays sessions u, u + n, ...: the same ones however fast the server is."""

    sessions: Sessions
    population: int
    limit: int | None
    duration: float
    ramp: float
    seed: int

    def users(self) -> list[Iterator[Request]]:
        tickets = islice(count(), self.limit)
        return [self._user(user, tickets) for user in range(self.population)]

    def _user(self, user: int, tickets: Iterator[int]) -> Iterator[Request]:
        requests = (r for session in _played(self.sessions, count(user, self.population)) for r in session)
        for turn, (request, _) in enumerate(zip(requests, tickets, strict=False)):
            yield (
                request if turn else replace(request, time=Random(f"{self.seed} {user}").random() * self.ramp)
            )


@dataclass(frozen=True)
class Workers:
    """Users who take the next request of a timed trace as soon as they are free."""

    recorded: Callable[[], Iterator[Request]]
    population: int
    duration: float

    def users(self) -> list[Iterator[Request]]:
        shared: Iterator[Request] = (replace(request, time=0.0) for request in self.recorded())
        return [shared] * self.population


def _played(sessions: Sessions, numbers: Iterable[int]) -> Iterator[list[Request]]:
    for number in numbers:
        if (session := sessions(number)) is None:
            return
        yield session
