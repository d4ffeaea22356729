"""A workload says what is sent and when, without any text, so that it can be simulated or made live."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True, frozen=True, eq=False)
class Request:
    """A prompt is a row of pieces. Two prompts share tokens for as long as their piece ids agree.

    A piece id names content, not a position; a shorter piece is a prefix of a longer one with the same id.
    """

    piece_ids: NDArray[np.uint64]
    piece_tokens: NDArray[np.int64]
    output_tokens: int
    time: float = 0.0
    """Open loop: when it is sent, in seconds from the start. Closed loop: the pause before it."""
    tenant: str = ""
    session: str | None = None
    streamed: bool = True
    body: dict[str, Any] | None = None
    """A recorded request with real text, which a live run sends as it is."""

    @property
    def prompt_tokens(self) -> int:
        return int(self.piece_tokens.sum())


@runtime_checkable
class OpenLoop(Protocol):
    def requests(self) -> Iterator[Request]:
        """In time order, and the same on every call."""


@runtime_checkable
class ClosedLoop(Protocol):
    @property
    def duration(self) -> float:
        """No request starts later than this, in seconds. Infinite if the users stop by themselves."""

    def users(self) -> list[Iterator[Request]]:
        """Each sends its next request `time` seconds after its last one ended. The same on every call."""


type Workload = OpenLoop | ClosedLoop


class Traffic(NamedTuple):
    """A workload with its load left open, so that it can be played at many loads but parsed once."""

    name: str
    closed: bool
    load: float
    """The one asked for, or else its own: users if `closed`, or requests per second."""
    build: Callable[[float], Workload]
    size: int | None = None
    """How many requests it has at most, where that is known before it is played."""
    duration: float = math.inf
    scalable: bool = True
    """False for a trace that is one burst, which is the same at any rate."""
    model: str | None = None
    """The one that it was recorded on."""

    @property
    def unit(self) -> str:
        return "users" if self.closed else "requests/s"

    def at(self, load: float | None = None) -> Workload:
        return self.build(self.load if load is None else load)
