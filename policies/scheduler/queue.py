"""The held jobs, in the order in which they get to choose.

Jobs stand in lines, one for each priority and one more for each flooding tenant. Within a line they are
ranked by arrival plus a multiple of their prefill time: short ones go first, and long ones cannot starve.
Each has one alarm, for the next time that something must be done about it.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from heapq import merge
from math import inf

from policies.jobs import Job
from policies.scheduler.tickets import Ticket

type _Place = tuple[float, int, Ticket]
type _Line = tuple[list[_Place], list[_Place]]
"""Those that can still be in time, and those that are late."""

MOST_FRESH, MOST_LATE = 24, 24
"""How many of each kind in a line are looked at in one round."""


class Queue:
    def __init__(self) -> None:
        self.tickets: dict[Job, Ticket] = {}
        self.bytes = 0
        self.seconds = 0.0
        """The engine time that they need."""
        self._lines: dict[tuple[int, str | None], _Line] = {}
        self._alarms: list[_Place] = []
        self._serial = 0

    def add(self, ticket: Ticket) -> None:
        """Its `line`, `rank`, `late`, `asleep` and `alarm` must not change until it is removed."""
        self._serial += 1
        ticket.serial = self._serial
        self.tickets[ticket.job] = ticket
        self.bytes += ticket.job.body_bytes
        self.seconds += ticket.seconds
        insort(self._alarms, (ticket.alarm, ticket.serial, ticket))
        if not ticket.asleep:
            line = self._lines.setdefault(ticket.line, ([], []))
            insort(line[ticket.late], (ticket.rank, ticket.serial, ticket))

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket.job]
        self.bytes -= ticket.job.body_bytes
        self.seconds = self.seconds - ticket.seconds if self.tickets else 0.0
        del self._alarms[bisect_left(self._alarms, (ticket.alarm, ticket.serial))]
        if not ticket.asleep:
            line = self._lines[ticket.line]
            del line[ticket.late][bisect_left(line[ticket.late], (ticket.rank, ticket.serial))]
            if not any(line):
                del self._lines[ticket.line]

    @property
    def next_alarm(self) -> float:
        return self._alarms[0][0] if self._alarms else inf

    def ringing(self, now: float) -> list[Ticket]:
        return [ticket for _, _, ticket in self._alarms[: bisect_left(self._alarms, (now, inf))]]

    def heads(self, served: Callable[[str], float], *, fresh_first: bool) -> Iterator[Ticket]:
        """The front of each line. Tickets may be removed along the way."""
        for key in self._ordered(served):
            fresh, late = self._lines.get(key, ([], []))
            fresh, late = fresh[:MOST_FRESH], late[:MOST_LATE]
            for _, _, ticket in merge(fresh, late) if fresh and late and not fresh_first else fresh + late:
                yield ticket

    def last(self, served: Callable[[str], float]) -> Ticket | None:
        """The one with the least claim to stay."""
        if not self._lines:
            return None
        fresh, late = self._lines[self._ordered(served)[-1]]
        return (late or fresh)[-1][2]

    def late_ahead(self, ticket: Ticket) -> float:
        """The engine time of the late jobs that would go before it, judged from the first few."""
        late = self._lines.get(ticket.line, ([], []))[1]
        count = bisect_left(late, (ticket.rank, inf))
        sample = late[: min(count, MOST_LATE)]
        return sum(place[2].seconds for place in sample) * count / len(sample) if sample else 0.0

    def _ordered(self, served: Callable[[str], float]) -> list[tuple[int, str | None]]:
        if len(self._lines) == 1:
            return list(self._lines)
        return sorted(self._lines, key=lambda key: (key[0], -1.0 if key[1] is None else served(key[1])))
