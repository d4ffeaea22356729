"""A job as the scheduler sees it, and what each target offers it."""

from math import inf

from msgspec import Struct, field

from policies.index.view import Match
from policies.jobs import Job
from policies.target import Target


class Offer(Struct, eq=False, gc=False):
    """All in seconds. The terms from `crowding` on change with the target's load.

    A long queue on a large fleet has so many that the garbage collector must not walk them.
    """

    target: Target
    match: Match
    work: float
    """The compute that the prefill takes."""
    delay: float
    """From its start to its first token."""
    affinity: float = 0.0
    """For leaving what is held elsewhere; negative for a reason to come here."""
    harm: float = 0.0
    """Getting back what it would push out of the cache."""
    crowding: float = 0.0
    """What its prefill and decoding and the other requests there add to each other."""
    memory: float = 0.0
    """The wait for room in the cache."""
    risk: float = 0.0
    """Streams that it would make too slow."""
    cost: float = 0.0
    """All of these, with `harm` weighted. The wait behind other prefills comes on top."""
    slice_end: int = 0
    """Set if the offer is to compute only so many of the prompt's tokens for now."""
    stall: float = 0.0
    """The `work` of what would be sent."""
    in_flight: int | None = None
    """Tokens that it shares with a running request, once that has mattered."""


class Ticket(Struct, eq=False):
    job: Job
    earlier: int | None
    """The tail of the turn that it continues."""
    tail: int | None
    """The key by which its own next turn will be known."""
    offers: list[Offer] = field(default_factory=list)
    least_delay: float = 0.0
    quoted_at: float = 0.0
    quoted_after: int = 0
    """`Fleet.booked` when the offers were made."""
    review_at: float = -inf
    stuck_on: Offer | None = None
    """The offer that it last found no room in."""
    waits_for: Offer | None = None
    """The offer for which other routers' jobs should let it go first."""
    late: bool = False
    """It can no longer get its first token in time."""
    begun: bool = False
    """A slice of it has been computed, so it waits for that target and is not refused."""

    # Its place in the queue.
    serial: int = 0
    line: tuple[int, str | None] = (0, None)
    rank: float = 0.0
    seconds: float = 0.0
    """How long it will have an engine to itself, all told."""
    due: float = inf
    """When it must be sent or refused."""
    alarm: float = inf
    asleep: bool = False

    @property
    def continues(self) -> bool:
        return self.earlier is not None

    def seconds_of(self, offer: Offer) -> float:
        """The part of `seconds` that taking the offer uses up."""
        return offer.stall if offer.slice_end else self.seconds
