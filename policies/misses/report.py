"""The ledgers of a recent window, as the answer to "why is my hit rate low?"."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from policies.misses import advice
from policies.misses.changes import Change
from policies.misses.ledger import AVOIDABLE, PERIOD_SECS, TIERS, UNAVOIDABLE, Finding, Ledger, Period, Topic

MOST_CHANGES = 10
ALARM_OF_PROMPTS, ALARM_OF_COMPUTE = 0.04, 0.2
ALARM_TOKENS = 32
"""For each request: every prompt loses part of a block."""
ALARM_REQUESTS = 3


def report(
    ledgers: Mapping[str, Ledger], replicas: int, window_secs: float, now: float, *, show_text: bool
) -> dict[str, Any]:
    """`ledgers` are by model, and settled."""
    periods = [
        (model, period)
        for model, ledger in ledgers.items()
        for period in ledger.periods
        if period.start + PERIOD_SECS > now - window_secs
    ]
    tokens, struck = Counter[str](), Counter[str]()
    seconds = defaultdict[str, float](float)
    for _, period in periods:
        tokens.update(period.tokens)
        struck.update(period.struck)
        for cause, secs in period.seconds.items():
            seconds[cause] += secs
    requests, looked = sum(p.requests for _, p in periods), sum(p.looked for _, p in periods)
    total, cached = tokens.total(), sum(tokens[tier] for tier in TIERS)
    alarming = max(ALARM_OF_PROMPTS * total, ALARM_OF_COMPUTE * (total - cached), ALARM_TOKENS * requests)

    def entry(cause: str) -> dict[str, Any]:
        share = round(tokens[cause] / (total or 1), 4)
        return {
            "cause": cause,
            "tokens": tokens[cause],
            "gpu_seconds": round(seconds[cause], 4),
            "share": share,
        }

    causes = []
    for cause in sorted(filter(tokens.get, AVOIDABLE), key=lambda cause: -tokens[cause]):
        # Each replica has to compute a shared prefix once.
        often = struck[cause] >= max(ALARM_REQUESTS, replicas if cause == "routed_away" else 0)
        scale = 1 if cause == "index_wrong" else requests / (looked or 1)
        found = entry(cause) | {
            "requests": round(struck[cause] * scale),
            "alarm": often and tokens[cause] >= alarming,
            "advice": advice.CAUSES[cause],
        }
        if cause == "prompt_changed":
            found["changes"] = changes = _changes(periods, tokens[cause], scale, show_text)
            found |= {
                key: change[key] for change in changes[:1] for key in ("kind", "where", "offset", "advice")
            }
        causes.append(found)
    return {
        "window_secs": round(now - min((period.start for _, period in periods), default=now), 1),
        "requests": requests,
        "sampled": round(looked / requests, 4) if requests else None,
        "prompt_tokens": total,
        "hit_rate": round(cached / total, 4) if total else None,
        "possible_hit_rate": round(1 - tokens[UNAVOIDABLE] / total, 4) if total else None,
        "cached": {tier: tokens[tier] for tier in TIERS},
        "unavoidable": entry(UNAVOIDABLE),
        "causes": causes,
        "alarms": [found["cause"] for found in causes if found["alarm"]],
    }


def describe(change: Change, token_offset: int, *, show_text: bool) -> dict[str, Any]:
    place = {
        "kind": change.kind,
        "where": change.where,
        "offset": change.offset,
        "token_offset": token_offset,
    }
    text = {"before": change.before, "after": change.after} if show_text and change.offset is not None else {}
    return place | {"advice": advice.CHANGES[change.kind]} | text


def _changes(periods: list[tuple[str, Period]], tokens: int, scale: float, show_text: bool) -> list[Any]:
    merged: dict[tuple[str, Topic], Finding] = {}
    for model, period in reversed(periods):
        for topic, finding in period.findings.items():
            whole = merged.setdefault((model, topic), Finding(finding.latest, finding.token_offset))
            whole.tokens += finding.tokens
            whole.requests += finding.requests
    found = sum(finding.tokens for finding in merged.values())
    return [
        describe(finding.latest, finding.token_offset, show_text=show_text)
        | {"model": model, "tenant": topic.tenant}
        | {"tokens": finding.tokens * tokens // found, "requests": round(finding.requests * scale)}
        for (model, topic), finding in sorted(merged.items(), key=lambda item: -item[1].tokens)[:MOST_CHANGES]
    ]
