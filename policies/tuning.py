"""The operator's settings for a pool."""

from dataclasses import dataclass


@dataclass(slots=True)
class Tuning:
    """The pool reads these as it goes, so they can change live."""

    max_hold_secs: float = 45.0
    ttft_target_secs: float | None = None
    tpot_target_secs: float | None = None
    slice_prompts: bool = True
    queue_size: int = 10_000
    queue_bytes: int = 1 << 30
