"""The figures of one run, live or simulated."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from loadgen.results import REFUSED, Result, Results
from replica.command.options import Options

if TYPE_CHECKING:
    from loadgen.engine.profile import Profile

type Kind = Literal["simulated", "emulated", "real"]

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

    def targets(self, profile: Profile | None = None) -> Targets:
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
    def of(cls, values: Sequence[float]) -> Spread:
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


def counted(results: Results | Sequence[Result], warmup: float) -> Iterator[Result]:
    """In order of sending, without the first `warmup` share."""
    order = np.fromiter((result.scheduled for result in results), float).argsort(kind="stable")
    return (results[int(index)] for index in order[int(len(results) * warmup) :])


def summarize(results: Results | Sequence[Result], targets: Targets, warmup: float = 0.0) -> Summary:
    times, ttfts, tpots, latencies, holds = (array("d") for _ in range(5))
    errors, replicas = Counter[str](), Counter[str]()
    good = prompt = decode = ideal = 0
    cached: int | None = None
    end = 0.0
    for r in counted(results, warmup):
        times.append(r.scheduled)
        holds.append(r.held)
        end = max(end, r.ended or r.scheduled)
        if r.replica is not None:
            replicas[r.replica] += 1
        if r.error is not None or r.ended is None:
            errors[r.error or "unfinished"] += 1
            continue
        good += is_good(r, targets)
        prompt += r.prompt_tokens
        decode += r.output_tokens
        ideal += r.ideal_cached_tokens
        latencies.append(r.ended - r.scheduled)
        if r.cached_tokens is not None:
            cached = (cached or 0) + r.cached_tokens
        if r.first_token is not None:
            ttfts.append(r.first_token - r.scheduled)
            if r.output_tokens > 1:
                tpots.append((r.ended - r.first_token) / (r.output_tokens - 1))
    duration, e2e = end - times[0] if times else 0.0, Spread.of(latencies)
    # Waiting for the last replies would dilute the rate, but a burst cannot be quicker than a reply.
    sending = max(times[-1] - times[0] if times else 0.0, e2e.p50 or 0.0) or duration
    return Summary(
        requests=len(times),
        completed=len(latencies),
        good=good,
        errors=errors.total(),
        refused=errors[REFUSED],
        error_kinds=dict(errors.most_common()),
        duration_s=duration,
        offered_rate=_ratio(len(times), sending),
        good_share=_ratio(good, len(times)),
        goodput=_ratio(good, sending),
        throughput=_ratio(len(latencies), duration),
        prompt_tokens_per_s=_ratio(prompt, duration),
        output_tokens_per_s=_ratio(decode, duration),
        ttft_s=Spread.of(ttfts),
        tpot_s=Spread.of(tpots),
        e2e_s=e2e,
        held_s=Spread.of(holds),
        tokens=Tokens(prompt + decode, prompt, cached, None if cached is None else prompt - cached, decode),
        hit_rate=None if cached is None else _ratio(cached, prompt),
        ideal_hit_rate=ideal / prompt if prompt else None,
        replica_requests=dict(sorted(replicas.items())),
    )


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
