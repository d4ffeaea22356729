"""What a ledger has met."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    batches: int = 0
    broken_batches: int = 0
    broken_events: int = 0
    ignored_events: int = 0
    """Of a type or medium that we do not know, or for part of a block."""
    stored: int = 0
    removed: int = 0
    clears: int = 0
    orphans: int = 0
    """Blocks whose parent was never announced to us."""
    overflow: int = 0
    """Blocks forgotten to stay within bounds."""
