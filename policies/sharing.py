"""Routers tell each other of their bookings, and each mirrors the others' as if they were its own.

A report says what began, showed output and ended since the last one. Reports get lost and routers start
late, so about once a second one also lists all that is in flight. A router that falls silent loses its
lease, and its bookings are dropped. Prompts travel as block keys only. Each router has its own queue, so a
report also says which jobs it holds for each target, and the others let the more urgent ones go first.
"""

from array import array
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from policies.fleet import Fleet
from policies.jobs import Booking, Job, Outcome
from policies.keys import Keys
from policies.rules.base import Policy
from policies.target import Target, Want

VERSION = 1
LEASE_SECS = 2.0
ROLL_CALL_SECS = 1.0
MAX_NEWS = 128
MAX_WANTS = 8
"""For each target."""
MAX_KEY_BYTES = 512 << 10
"""In one report. What does not fit still counts as load from the next roll call."""
MAX_ROUTERS = 1024
MAX_MIRRORS = 100_000
"""For each router."""

_Count = Annotated[int, Meta(ge=0, le=1 << 32)]


class _Began(Struct, array_like=True):
    id: int
    target: str
    length: _Count
    exact_length: _Count = 0
    block_size: int = 0
    keys: bytes = b""
    tail: int | None = None
    sequences: Annotated[int, Meta(ge=1, le=1 << 32)] = 1
    extra_tokens: _Count = 0
    tenant: str = ""
    held: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    late: bool = False


class _Ended(Struct, array_like=True):
    id: int
    outcome: Outcome
    output_tokens: _Count


class _Report(Struct, array_like=True):
    version: int
    began: list[_Began]
    prefilled: list[int]
    ended: list[_Ended]
    in_flight: dict[str, dict[int, _Count]] | None
    """The roll call: each booking's prompt length, by target and id."""
    wants: dict[str, Annotated[list[Want], Meta(max_length=MAX_WANTS)]] = {}
    """Their ranks count from the time of the report, since clocks differ."""


_decode = msgspec.msgpack.Decoder(_Report).decode


@dataclass(slots=True)
class KeysPrompt:
    """A prompt that another router has seen."""

    length: int
    exact_length: int
    block_size: int
    known: Keys

    def keys(self, block_size: int) -> Keys:
        return self.known if block_size == self.block_size else array("Q")


@dataclass(slots=True)
class _Peer:
    heard_at: float
    mirrors: dict[int, Booking] = field(default_factory=dict)
    wants: dict[str, list[Want]] = field(default_factory=dict)


class Sharing:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self._fleet, self._policy = fleet, policy
        self._peers: dict[str, _Peer] = {}
        self._began: list[Booking] = []
        self._prefilled: list[int] = []
        self._ended: list[_Ended] = []
        self._called_at = -inf
        self.is_on = False
        """Nothing is noted until a first report is asked for."""

    def note_booking(self, booking: Booking) -> None:
        if len(self._began) < MAX_NEWS:
            self._began.append(booking)

    def note_output(self, booking: Booking) -> None:
        if len(self._prefilled) < 4 * MAX_NEWS:
            self._prefilled.append(booking.id)

    def note_end(self, booking: Booking, outcome: Outcome) -> None:
        if len(self._ended) < 4 * MAX_NEWS:
            self._ended.append(_Ended(booking.id, outcome, booking.output_tokens))

    def report(self, now: float) -> bytes:
        self.is_on, self._fleet.on_booking = True, self.note_booking
        self.expire(now)
        began, room = [], MAX_KEY_BYTES
        for booking in self._began:
            keys = booking.placement.keys[: room // 8].tobytes()
            room -= len(keys)
            began.append(_describe(booking, keys))
        in_flight = None
        if now >= self._called_at + ROLL_CALL_SECS:
            self._called_at = now
            in_flight = {t.name: {b.id: b.job.prompt.length for b in t.bookings} for t in self._fleet.targets}
        wants = {t.name: _shifted(some[:MAX_WANTS], -now) for t, some in self._policy.wants().items()}
        report = _Report(VERSION, began, self._prefilled, self._ended, in_flight, wants)
        self._began, self._prefilled, self._ended = [], [], []
        return msgspec.msgpack.encode(report)

    def hear(self, router: str, data: bytes, now: float) -> None:
        try:
            report = _decode(data)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            return
        if report.version != VERSION or (router not in self._peers and len(self._peers) >= MAX_ROUTERS):
            return
        peer = self._peers.setdefault(router, _Peer(now))
        peer.heard_at = now
        targets = (
            {target.name: target for target in self._fleet.targets}
            if report.began or report.in_flight
            else {}
        )
        for began in report.began:
            if booking := self._mirror(peer, began, targets, now):
                self._policy.mirrored(booking, now)
        for number in report.prefilled:
            self._show_output(peer.mirrors.get(number), now)
        for ended in report.ended:
            if booking := peer.mirrors.pop(ended.id, None):
                booking.output_tokens = ended.output_tokens
                self._end(booking, ended.outcome, now)
        if report.in_flight is not None:
            self._call_roll(peer, report.in_flight, targets, now)
        if report.wants or peer.wants:
            peer.wants = {name: _shifted(wants, now) for name, wants in report.wants.items()}
            self._gather_wants()

    def expire(self, now: float) -> None:
        for router in [name for name, peer in self._peers.items() if now - peer.heard_at > LEASE_SECS]:
            for booking in self._peers.pop(router).mirrors.values():
                self._end(booking, Outcome.ABANDONED, now)
            self._gather_wants()

    def _gather_wants(self) -> None:
        for target in self._fleet.targets:
            target.wants = [want for peer in self._peers.values() for want in peer.wants.get(target.name, ())]

    def _mirror(self, peer: _Peer, began: _Began, targets: dict[str, Target], now: float) -> Booking | None:
        target = targets.get(began.target)
        if (
            target is None
            or began.id in peer.mirrors
            or len(peer.mirrors) >= MAX_MIRRORS
            or len(began.keys) % 8
        ):
            return None
        keys = array("Q", began.keys)
        prompt = KeysPrompt(began.length, min(began.exact_length, began.length), began.block_size, keys)
        # Like a reply that is not streamed, it shows us none of its tokens.
        job = Job(prompt, now - began.held, streamed=False, tenant=began.tenant)
        job.sequences, job.extra_tokens = began.sequences, began.extra_tokens
        booking = self._fleet.start(job, target, target.cache.match(prompt), now, mirror=True)
        booking.tail, booking.late = began.tail, began.late
        peer.mirrors[began.id] = booking
        return booking

    def _show_output(self, booking: Booking | None, now: float) -> None:
        if booking and booking.first_output is None:
            booking.target.prefilled(booking, now)
            self._policy.prefilled(booking, now)

    def _end(self, booking: Booking, outcome: Outcome, now: float) -> None:
        booking.target.finish(booking, outcome, now)
        self._policy.released(booking, outcome, now)

    def _call_roll(
        self, peer: _Peer, in_flight: dict[str, dict[int, int]], targets: dict[str, Target], now: float
    ) -> None:
        for number in set(peer.mirrors).difference(*in_flight.values()):
            self._end(peer.mirrors.pop(number), Outcome.ABANDONED, now)
        for name, lengths in in_flight.items():
            for number in islice(lengths.keys() - peer.mirrors.keys(), MAX_NEWS * 4):
                self._show_output(
                    self._mirror(peer, _Began(number, name, lengths[number]), targets, now), now
                )


def _shifted(wants: list[Want], seconds: float) -> list[Want]:
    return [want._replace(rank=want.rank + seconds) for want in wants]


def _describe(booking: Booking, keys: bytes) -> _Began:
    job, target = booking.job, booking.target
    return _Began(
        booking.id,
        target.name,
        job.prompt.length,
        job.prompt.exact_length,
        target.cache.block_size,
        keys,
        booking.tail,
        job.sequences,
        job.extra_tokens,
        job.tenant,
        max(0.0, booking.sent - job.arrived),
        booking.late,
    )
