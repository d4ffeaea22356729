"""What a policy chooses from: the targets, which of them can take a job, and the act of booking one."""

from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from policies.index.view import Match
from policies.jobs import Booking, Job
from policies.learning.speeds import Speeds
from policies.ring import Ring, ring_key
from policies.target import Target
from policies.tuning import Tuning


class Fleet:
    def __init__(self, tuning: Tuning, seed: int) -> None:
        self.tuning = tuning
        self.targets: list[Target] = []
        self.speeds = Speeds()
        self.booked = 0
        """How many bookings have been made."""
        self.on_booking: Callable[[Booking], None] | None = None
        self._seed = seed & 0xFFFF_FFFF_FFFF_FFFF
        self._ring: Ring | None = None

    def add(self, target: Target) -> None:
        self.targets.append(target)
        self._ring = None

    def remove(self, target: Target) -> None:
        self.targets.remove(target)
        self._ring = None

    @property
    def ring(self) -> Ring:
        if self._ring is None:
            self._ring = Ring(self.targets)
        return self._ring

    def candidates(self, job: Job) -> list[Target]:
        """The targets that may take the job."""
        able = [target for target in self.targets if target.available]
        if job.pinned is not None:
            able = [target for target in able if target is job.pinned]
        if job.avoid:
            able = [target for target in able if target not in job.avoid]
        # Where no target has the adapter or the room, any will do: the engine words the error.
        if job.adapter is not None:
            able = [target for target in able if job.adapter in target.adapters] or able
        length = job.prompt.length
        for target in able:
            if target.max_length is not None and length >= target.max_length:
                return [t for t in able if t.max_length is None or length < t.max_length] or able
        return able

    def break_tie(self, job: Job, tied: list[Target], shared: int) -> Target:
        """The one that every router would pick, going by what follows the tokens that they all hold."""
        return self.ring.first(ring_key(job, tied[0].cache.block_size, shared), tied)

    def draw(self, choices: int, stream: int = 0) -> int:
        """A random index that holds until the next booking, so that asking changes nothing."""
        return xxh3_64_intdigest((self.booked << 8 | stream).to_bytes(16), self._seed) % choices

    def book(self, job: Job, target: Target, match: Match, now: float, tail: int | None = None) -> Booking:
        booking = self.start(job, target, match, now)
        booking.id, booking.tail = self.booked, tail
        self.booked += 1
        if self.on_booking is not None:
            self.on_booking(booking)
        return booking

    def start(self, job: Job, target: Target, match: Match, now: float, *, mirror: bool = False) -> Booking:
        """Count a request as in flight: ours, or as a `mirror` of another router's."""
        speeds, cache, new = self.speeds, target.cache, job.prompt.length - match.cached + job.extra_tokens
        booking = Booking(job, target, match, cache.place(job.prompt, now, match), now, new)
        booking.work = speeds.work(target, new, match.cached)
        if target.prefilling:
            backlog = target.busy_until - now
            booking.ahead = backlog / speeds.work(target, 1, 0) if backlog > 0 else 0.0
        booking.squeezed = target.sequences > 0 and 0 < cache.capacity < cache.pinned + target.overhead
        target.start(booking, now, mirror=mirror)
        return booking
