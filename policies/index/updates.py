"""What a publisher tells an index: which keys came and went, per cache group and tier."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from policies.keys import Keys


class Tier(IntEnum):
    GPU = 0
    HOST = 1
    DISK = 2


class Kind(IntEnum):
    """What a hit needs from a cache group."""

    FULL = 0  # every block of the prefix
    WINDOW = 1  # the blocks of the last `window` tokens
    STATE = 2  # a recurrent state at exactly that boundary


class Group(NamedTuple):
    kind: Kind
    window: int = 0


class Layout(NamedTuple):
    """The shape of an engine's cache. Keys are cut every `block_size` tokens."""

    block_size: int
    groups: dict[int, Group]
    lookahead: int = 0
    """Tokens after a block that its key also covers, under speculative decoding."""


class Change(NamedTuple):
    group: int
    tier: Tier
    present: bool
    keys: Keys


@dataclass(slots=True)
class Update:
    """Applied in this order: `reset`, `layout`, `changes`, `complete`. A snapshot may come in several."""

    changes: list[Change] = field(default_factory=list)
    reset: bool = False
    """Drop all that earlier updates said. With `complete` as well, the engine emptied its cache."""
    layout: Layout | None = None
    """Set when it is first known, when it grows, and in every snapshot."""
    complete: bool | None = None
    """Whether the updates so far tell the whole cache: not after a late attach or a gap. None: unchanged."""

    @property
    def is_empty(self) -> bool:
        return not (self.changes or self.reset or self.layout or self.complete is not None)
