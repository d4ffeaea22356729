"""What every trace reader takes and gives."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import Encode

MOST_TOKENS = 1 << 24

Tokens = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
PositiveTokens = Annotated[int, Meta(gt=0, le=MOST_TOKENS)]
Time = Annotated[float, Meta(ge=-1e19, le=1e19)]
"""The bounds keep out NaN and infinity."""


class Settings(NamedTuple):
    block_size: int
    common_prefix: int
    longest: float
    """A reader may pass over requests of more tokens than this, to save work."""
    encode: Encode | None
    model: str | None = None
    """Of a trace that names several, the one to play."""


class Recording(NamedTuple):
    """One session, or one request of a timed trace."""

    requests: list[Request]
    common: int = 0
    """How many leading pieces stay the same when the session is played again as a new one."""


class Trace(NamedTuple):
    recordings: Iterator[Recording]
    timed: bool
    """Whether `time` is on one clock for the whole trace, rather than a pause."""
    ramp: float = 0.0
    """Users start within this many seconds."""
    model: str | None = None
