"""The figures of one run, live or simulated."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field

from loadgen.results import REFUSED, Result
from replica.command.options import Options

if TYPE_CHECKING:
    from loadgen.engine.profile import Profile

Kind: TypeAlias = Literal["simulated", "emulated", "real"]

SHORTEST_REPLY = 20
"""Shorter replies count as this long, so that one slow step does not decide their time per token."""


class Targets(NamedTuple):
    ttft_s: float = 5.0
    tpot_s: float = 0.1


class TargetOptions(Options, title="what counts as good"):
    ttft_target: float | None = Field(
        None, gt=0, title="SECS", description="longest time to first token (default: the profile's, or 5)"
    )
    tpot_target: float | None = Field(
        None, gt=0, title="SECS", description="longest time per output token (default: the profile's, or 0.1)"
    )
    warmup: float = Field(0, ge=0, lt=1, title="SHARE", description="share of requests not counted, at first")

    def targets(self, profile: "Profile | None" = None) -> Targets:
        usual = Targets(profile.ttft_target_secs, profile.tpot_target_secs) if profile else Targets()
        return Targets(self.ttft_target or usual.ttft_s, self.tpot_target or usual.tpot_s)


@dataclass(frozen=True, slots=True)
class Spread:
    """All None if no request completed."""

    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    mean: float | None = None
    max: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        if not values:
            return cls()
        p50, p90, p99 = np.percentile(values, (50, 90, 99)).tolist()
        return cls(p50, p90, p99, sum(values) / len(values), max(values))


@dataclass(frozen=True, slots=True)
class Tokens:
    """Of completed requests. `cached` and `new` are None if the server does not report its hits."""

    total: int
    prompt: int
    cached: int | None
    new: int | None
    decode: int


@dataclass(frozen=True, slots=True)
class Summary:
    requests: int
    completed: int
    good: int
    errors: int
    """Refusals included."""
    refused: int
    error_kinds: dict[str, int]
    duration_s: float
    """From the first counted request until the last reply ended."""
    offered_rate: float
    good_share: float
    goodput: float
    """Good requests per second of sending."""
    throughput: float
    """Completed requests per second of `duration_s`, as are the two below."""
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    ttft_s: Spread
    tpot_s: Spread
    e2e_s: Spread
    held_s: Spread
    tokens: Tokens
    hit_rate: float | None
    ideal_hit_rate: float | None
    replica_requests: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def is_good(result: Result, targets: Targets) -> bool:
    if result.error is not None or result.ended is None:
        return False
    decode_allowance = targets.tpot_s * max(result.output_tokens, SHORTEST_REPLY)
    if result.first_token is None:
        # A reply that was not streamed shows only its end.
        return result.ended - result.scheduled <= targets.ttft_s + decode_allowance
    return (
        result.first_token - result.scheduled <= targets.ttft_s
        and result.ended - result.first_token <= decode_allowance
    )


def counted(results: Sequence[Result], warmup: float) -> list[Result]:
    """In order of sending, without the first `warmup` share."""
    return sorted(results, key=lambda result: result.scheduled)[int(len(results) * warmup) :]


def summarize(results: Sequence[Result], targets: Targets, warmup: float = 0.0) -> Summary:
    sent = counted(results, warmup)
    done = [(r, r.ended) for r in sent if r.error is None and r.ended is not None]
    streamed = [(r, r.first_token, ended) for r, ended in done if r.first_token is not None]
    errors = Counter(r.error or "unfinished" for r in sent if r.error is not None or r.ended is None)
    good = sum(is_good(result, targets) for result in sent)
    duration = max(r.ended or r.scheduled for r in sent) - sent[0].scheduled if sent else 0.0
    sending = _sending_time(sent, [ended - r.scheduled for r, ended in done]) or duration

    prompt, decode = sum(r.prompt_tokens for r, _ in done), sum(r.output_tokens for r, _ in done)
    hits = [r.cached_tokens for r, _ in done if r.cached_tokens is not None]
    cached = sum(hits) if hits else None
    return Summary(
        requests=len(sent),
        completed=len(done),
        good=good,
        errors=errors.total(),
        refused=errors[REFUSED],
        error_kinds=dict(errors.most_common()),
        duration_s=duration,
        offered_rate=_ratio(len(sent), sending),
        good_share=_ratio(good, len(sent)),
        goodput=_ratio(good, sending),
        throughput=_ratio(len(done), duration),
        prompt_tokens_per_s=_ratio(prompt, duration),
        output_tokens_per_s=_ratio(decode, duration),
        ttft_s=Spread.of([first - r.scheduled for r, first, _ in streamed]),
        tpot_s=Spread.of(
            [(end - first) / (r.output_tokens - 1) for r, first, end in streamed if r.output_tokens > 1]
        ),
        e2e_s=Spread.of([ended - r.scheduled for r, ended in done]),
        held_s=Spread.of([r.held for r in sent]),
        tokens=Tokens(prompt + decode, prompt, cached, None if cached is None else prompt - cached, decode),
        hit_rate=None if cached is None else _ratio(cached, prompt),
        ideal_hit_rate=sum(r.ideal_cached_tokens for r, _ in done) / prompt if prompt else None,
        replica_requests=dict(sorted(Counter(r.replica for r in sent if r.replica is not None).items())),
    )


def _sending_time(sent: Sequence[Result], latencies: Sequence[float]) -> float:
    """Waiting for the last replies would dilute the rate, but a burst cannot be quicker than a reply."""
    if not sent:
        return 0.0
    return max(sent[-1].scheduled - sent[0].scheduled, float(np.median(latencies)) if latencies else 0.0)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
