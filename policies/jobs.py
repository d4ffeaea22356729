"""A request on its way through a pool: a job, then a booking or a refusal."""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from policies.index.view import Match, Placement
from policies.keys import Prompt

if TYPE_CHECKING:
    from policies.target import Target

WARM_UP = "(warm-up)"
"""The tenant of our own requests, which are no sign of demand."""


@dataclass(slots=True)
class Slicing:
    """A driver gives a job this if it can have the prompt's beginning computed ahead of the request."""

    limit: int
    """How many leading tokens it can send. 0 once a slice has failed, or the job is due."""
    first: Booking | None = None
    """The first slice, whose match is the job's real hit."""
    end: int = 0
    """Of the latest slice."""


class Job(Struct, eq=False):
    """All that a router knows about a request before it runs."""

    prompt: Prompt
    arrived: float
    streamed: bool = True
    max_tokens: int | None = None
    sequences: int = 1
    """How many it decodes at once: `n`, times the prompts of a batch."""
    extra_tokens: int = 0
    """Prompt tokens beyond `prompt`: the rest of a batch."""
    body_bytes: int = 0
    tenant: str = ""
    priority: int = 0
    """Lower goes first, as in vLLM."""
    max_hold: float | None = None
    """The client's own limit on waiting, in seconds."""
    session: str | None = None
    adapter: str | None = None
    avoid: frozenset[Target] = frozenset()
    """Targets that have failed this request."""
    pinned: Target | None = None
    """The only target that can serve it."""
    slicing: Slicing | None = None
    whole: Job | None = None
    """Set on a slice of that job. The driver sends the slice, releases it, and submits the whole again."""
    waiter: Any = None
    """The driver's own handle on the request; policies never read it."""


class Booking(Struct, eq=False):
    job: Job
    target: Target
    match: Match
    placement: Placement
    sent: float
    new_tokens: int = 0
    """Prompt tokens that the engine should have to compute."""
    first_output: float | None = None
    output_tokens: int = 0
    """Streamed so far, kept up by the driver. A non-streamed reply shows none until it ends."""
    cached_tokens: int | None = None
    """As the replica reported it, if it did. The driver sets it before release."""
    id: int = 0
    """Its number among its router's bookings."""
    work: float = 0.0
    """The compute that its prefill should take, in seconds."""
    due: float = 0.0
    """When that should be done."""
    ahead: float | None = None
    """The prefill queued before it, in tokens; None if it was alone."""
    worked: float = 0.0
    """`Target.worked` once it was booked."""
    squeezed: bool = False
    """There was no room for it in the cache, so it may have waited for more than prefills."""
    tail: int | None = None
    """The key by which its conversation's next turn will be known."""
    late: bool = False
    """It was sent too late to meet the TTFT target."""

    @property
    def sliced_tokens(self) -> int:
        """Those of its hit that were computed for it, in slices."""
        first = self.job.slicing and self.job.slicing.first
        return max(0, self.match.cached - first.match.cached) if first and first.target is self.target else 0

    def count_slices_as_misses(self) -> None:
        """For the books, once the pool has no more use for it."""
        if (sliced := self.sliced_tokens) and self.job.slicing and self.job.slicing.first:
            self.match = self.job.slicing.first.match
            self.work *= 1 + sliced / self.new_tokens
            self.new_tokens += sliced
            if self.cached_tokens:
                self.cached_tokens = min(self.cached_tokens, self.match.cached)


class Reason(Enum):
    NO_TARGET = "no_target"
    OVERLOADED = "overloaded"
    QUEUE_FULL = "queue_full"


@dataclass(slots=True)
class Refusal:
    job: Job
    reason: Reason
    retry_after: float = 1.0


type Decision = Booking | Refusal


class Outcome(Enum):
    SERVED = "served"
    ABANDONED = "abandoned"  # the client left
    REJECTED = "rejected"  # a 4xx: nothing ran, and nobody is to blame
    BUSY = "busy"  # 429 or 503
    FAILED = "failed"


SERVED = Outcome.SERVED
"""For the hot path: reading a member off an enum costs as much as two calls."""
