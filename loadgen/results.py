"""What became of one request, in a live or a simulated run."""

from dataclasses import dataclass

REFUSED = "refused"


@dataclass(slots=True)
class Result:
    """Times are seconds from the start of the run; latencies count from `scheduled`."""

    scheduled: float
    prompt_tokens: int
    ideal_cached_tokens: int = 0
    """What one unlimited cache would have held."""
    first_token: float | None = None
    ended: float | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    held: float = 0.0
    replica: str | None = None
    user: int | None = None
    tenant: str = ""
    error: str | None = None
    """`refused` for a 429."""
