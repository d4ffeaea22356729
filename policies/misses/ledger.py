"""Gives each prompt token of one model to exactly one outcome: a tier that served it, or a cause.

A prompt is cut at marks that never go back: what was served, what we expected (`index_wrong`), what another
replica held (`routed_away`), what was held without a state (`block_rounding`), what had been sent before in
whole blocks (`evicted`) and to the token (`block_rounding`). Of the rest, what a nearly equal prompt had
too is `prompt_changed`. The first two marks are known for every request. The others take a `Look`, and
requests without one are divided as the looked-at ones lately were.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from policies.jobs import Booking
from policies.misses.changes import Change
from policies.misses.memory import Likeness

TIERS = ("gpu", "host", "disk")
UNAVOIDABLE = "new_content"
AVOIDABLE = ("prompt_changed", "evicted", "routed_away", "block_rounding", "index_wrong")

PERIOD_SECS = 10.0
LONGEST_WINDOW_SECS = 3600.0
MOST_FINDINGS = 32
"""In one period."""
SAMPLE_LOOKS = 200
"""About this many of the latest looks stand for the requests that had none."""
ESTIMATE_ERROR = 0.15
"""Of a prompt's length: how far a hit worked out from text may be off before the index is blamed."""


@dataclass(slots=True)
class Look:
    elsewhere: int
    """The longest hit on another target, computed or on its way."""
    computed_elsewhere: int
    shared: int
    """The longest prefix that any target holds, with or without a state to resume from."""
    likeness: Likeness | None = None
    change: Change | None = None


class Topic(NamedTuple):
    tenant: str
    kind: str
    where: str


@dataclass(slots=True)
class Finding:
    latest: Change
    token_offset: int
    tokens: int = 0
    requests: int = 0


@dataclass(slots=True)
class Period:
    start: float
    requests: int = 0
    looked: int = 0
    tokens: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    struck: Counter[str] = field(default_factory=Counter)
    """Requests in which each cause was seen."""
    findings: dict[Topic, Finding] = field(default_factory=dict)


class Ledger:
    def __init__(self, now: float) -> None:
        self.tokens: Counter[str] = Counter(dict.fromkeys((*TIERS, UNAVOIDABLE, *AVOIDABLE), 0))
        self.seconds = dict.fromkeys((UNAVOIDABLE, *AVOIDABLE), 0.0)
        """Since the start, as of the last `settle`."""
        self.periods = deque([Period(now)], int(LONGEST_WINDOW_SECS / PERIOD_SECS) + 1)
        self._sample = {UNAVOIDABLE: 1e-9}
        self._requests = self._gpu = self._unexplained = 0
        self._unexplained_secs = 0.0

    def count(self, booking: Booking, reported_length: int | None, look: Look | None) -> None:
        """A request has been served. The replica's own figures stand where it gave them."""
        job, match = booking.job, booking.match
        gpu, host, disk, _, _, expected = match
        length = job.prompt.length
        total = reported_length or length + job.extra_tokens
        served, scale = booking.cached_tokens, 1.0
        token_secs = booking.work / ((length - expected + job.extra_tokens) or 1)
        if job.pinned:  # the replica adds a stored conversation, so our prompt is not its start
            expected, look = 0, None
        elif total != length and length and not job.extra_tokens:
            scale = total / length
            expected = int(expected * scale)
        if served is None:
            served = expected
        elif served > total:
            served = total
        if expected > served and job.prompt.exact_length < length:
            slack = min(ESTIMATE_ERROR * total + booking.target.cache.block_size * scale, expected / 2)
            expected = served if expected - served <= max(slack, 32) else expected

        self._requests += 1
        self._gpu += served
        if host or disk:
            from_host = min(max(served - gpu, 0), host)
            from_disk = min(max(served - gpu - host, 0), disk)
            self._gpu -= from_host + from_disk
            self._add("host", from_host)
            self._add("disk", from_disk)
        if expected > served:
            self._add("index_wrong", expected - served, token_secs)
            self.periods[-1].struck["index_wrong"] += 1
            served = expected
        if look is None or look.likeness is None:
            self._unexplained += total - served
            self._unexplained_secs += (total - served) * token_secs
        else:
            self._explain(booking, look, _divide(look, match.cached, served, total, scale), token_secs)

    def settle(self, now: float) -> None:
        """Bring `tokens`, `seconds` and `periods` up to date."""
        self.periods[-1].requests += self._requests
        self._add("gpu", self._gpu)
        if left := self._unexplained:
            token_secs, weight = self._unexplained_secs / left, sum(self._sample.values())
            for cause, part in self._sample.items():
                if cause != UNAVOIDABLE:
                    self._add(cause, tokens := int(self._unexplained * part / weight), token_secs)
                    left -= tokens
            self._add(UNAVOIDABLE, left, token_secs)
        self._requests = self._gpu = self._unexplained = 0
        self._unexplained_secs = 0.0
        if now - self.periods[-1].start >= PERIOD_SECS:
            self.periods.append(Period(now))

    def _explain(self, booking: Booking, look: Look, parts: dict[str, int], token_secs: float) -> None:
        period, sample = self.periods[-1], self._sample
        period.looked += 1
        for cause, tokens in parts.items():
            sample[cause] = sample.get(cause, 0.0) * (1 - 1 / SAMPLE_LOOKS) + tokens
            if tokens:
                self._add(cause, tokens, token_secs)
                period.struck[cause] += 1
        sample[UNAVOIDABLE] += 1e-9
        if look.change and look.likeness and (lost := parts["prompt_changed"]):
            topic = Topic(booking.job.tenant, look.change.kind, look.change.where)
            if topic not in period.findings and len(period.findings) >= MOST_FINDINGS:
                del period.findings[min(period.findings, key=lambda each: period.findings[each].tokens)]
            finding = period.findings.setdefault(topic, Finding(look.change, look.likeness.parted))
            finding.tokens += lost
            finding.requests += 1

    def _add(self, outcome: str, tokens: int, token_secs: float | None = None) -> None:
        period = self.periods[-1]
        period.tokens[outcome] += tokens
        self.tokens[outcome] += tokens
        if token_secs is not None:
            period.seconds[outcome] = period.seconds.get(outcome, 0.0) + tokens * token_secs
            self.seconds[outcome] += tokens * token_secs


def _divide(look: Look, expected: int, start: int, total: int, scale: float) -> dict[str, int]:
    """The tokens from `start` on. `expected` and the look are in our tokens, which `scale` converts."""
    likeness = look.likeness
    assert likeness
    # A prompt on its way elsewhere may have been booked after this one.
    elsewhere = max(look.computed_elsewhere, min(look.elsewhere, likeness.blocks))
    parts = dict.fromkeys((*AVOIDABLE[:-1], UNAVOIDABLE), 0)
    at = start
    for cause, mark in (
        ("routed_away", elsewhere),
        ("block_rounding", min(look.shared, likeness.blocks)),
        ("evicted", likeness.blocks),
        ("block_rounding", likeness.exactly),
    ):
        if mark > expected and (end := min(int(mark * scale), total)) > at:
            parts[cause] += end - at
            at = end
    if changed := min(int(likeness.changed * scale), total - at):
        # Unchanged, it would have hit the earlier prompt's end, where a hybrid model keeps a state.
        parts["prompt_changed"], parts["block_rounding"] = changed + parts["block_rounding"], 0
    parts[UNAVOIDABLE] = total - at - changed
    return parts
