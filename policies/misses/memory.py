"""What earlier prompts had in common with this one, whether or not any cache still holds them.

Block keys are remembered for long, to tell what was evicted. Whole prompts are kept for a short while,
one for each conversation, to tell what was changed.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from policies.index.history import History, Receipt
from policies.index.recent import Recent
from policies.keys import TOKEN_BYTES, Keys, TokenPrompt
from policies.misses.overlap import CLOSING, LEAST_LOSS, common, compare, landmarks

KEEP_SECS = 900.0
MOST_KEPT = 8192
MOST_BODY_BYTES = 1 << 20
MOST_TOKEN_BYTES = 1 << 20
MOST_BLOCKS = 4 << 20
MOST_RUNS = 50_000
_LANDMARKS = 32_768


@dataclass(slots=True, eq=False)
class Kept:
    """A conversation's latest prompt; emptied when it is forgotten."""

    scope: int
    tokens: bytes = b""
    body: bytes = b""
    time: float = 0.0
    reply: int = 0
    """Tokens generated after it."""


class Mark(Receipt, kw_only=True):
    """Signs the blocks of the prompt that last used them."""

    kept: Kept
    failed: bool = False
    """The prompt was never computed after all."""


class Likeness(NamedTuple):
    """In tokens."""

    mark: Mark
    blocks: int
    """Its start that earlier prompts had too, in whole blocks."""
    exactly: int
    """The same, to the token."""
    changed: int
    """What a nearly equal prompt had too, beyond that start."""
    parted: int
    earlier_body: bytes
    """Where it left the nearest prompt, and that one's request, if we still have it."""
    lost_reply: int = 0
    """That one's reply, if this is its next turn but differs in the last few tokens before the reply."""


class Memory:
    def __init__(self, max_bytes: int) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._history = History(MOST_BLOCKS)
        self._kept: OrderedDict[Kept, None] = OrderedDict()
        self._landmarks: Recent[int, Kept] = Recent(_LANDMARKS)

    def meet(self, prompt: TokenPrompt, block_size: int, tenant: str, body: bytes, now: float) -> Likeness:
        """Compare a prompt with those before it, and remember it. Only a tenant's own count as changed."""
        scope, keys = abs(hash((tenant, prompt.root))), prompt.keys(block_size)
        tokens = prompt.tokens[:MOST_TOKEN_BYTES]
        blocks, nearest = self._deepest(keys)
        if nearest is None or nearest.scope != scope or not nearest.tokens:
            nearest = self._landmarks.get(scope)
        parted = common(tokens, nearest.tokens) if nearest else 0
        seen, earlier, changed = max(blocks * block_size * TOKEN_BYTES, parted), nearest, 0

        marks = landmarks(tokens, seen, TOKEN_BYTES if prompt.exact_length else 1, scope)
        if len(tokens) - seen >= LEAST_LOSS:
            for other in self._suspects(tokens, marks, nearest, parted):
                overlap = compare(tokens, other.tokens)
                seen = max(seen, overlap.parted)
                if overlap.nearly_same and (lost := overlap.beyond(seen)) > changed:
                    earlier, changed, parted = other, lost, overlap.parted
        earlier_body = earlier.body if earlier else b""

        continues = earlier and not changed and parted > max(len(earlier.tokens) - CLOSING, 0)
        kept = earlier if earlier and continues else Kept(scope)
        lost_reply = kept.reply if prompt.exact_length and parted < len(kept.tokens) else 0
        self._keep(kept, tokens, body, now)
        self._landmarks.update(dict.fromkeys((scope, *marks), kept))
        last = max(prompt.length - 1, 0)  # the engine always computes this one
        return Likeness(
            self._sign(keys, kept, now),
            min(blocks, last // block_size) * block_size,
            min(seen // TOKEN_BYTES, (blocks + 1) * block_size - 1, last),
            changed // TOKEN_BYTES if changed >= LEAST_LOSS else 0,
            parted // TOKEN_BYTES,
            earlier_body,
            lost_reply,
        )

    def expire(self, now: float) -> None:
        while self._kept:
            oldest = next(iter(self._kept))
            if (
                self.size <= self._max_bytes
                and len(self._kept) <= MOST_KEPT
                and now - oldest.time < KEEP_SECS
            ):
                return
            del self._kept[oldest]
            self.size -= len(oldest.tokens) + len(oldest.body)
            oldest.tokens = oldest.body = b""

    def _deepest(self, keys: Keys) -> tuple[int, Kept | None]:
        for run, end in reversed(self._history.walk(keys, len(keys))):
            if isinstance(run.receipt, Mark) and not run.receipt.failed:
                return end, run.receipt.kept
        return 0, None

    def _suspects(self, tokens: bytes, marks: list[int], nearest: Kept | None, parted: int) -> list[Kept]:
        """The prompts with our last known landmark and with most of them."""
        owners = [kept for mark in marks if (kept := self._landmarks.get(mark)) and kept.tokens]
        if owners:
            return list(dict.fromkeys((owners[-1], Counter(owners).most_common(1)[0][0])))
        # Text that repeats itself may have no landmarks, so the nearest prompt gets a glance.
        probe = tokens[parted + LEAST_LOSS : parted + 2 * LEAST_LOSS]
        return (
            [nearest] if nearest and nearest.tokens.find(probe, parted, parted + 8192) >= 0 and probe else []
        )

    def _keep(self, kept: Kept, tokens: bytes, body: bytes, now: float) -> None:
        self.size += len(tokens) + len(body) - len(kept.tokens) - len(kept.body)
        kept.tokens, kept.body, kept.time, kept.reply = tokens, body, now, 0
        self._kept[kept] = None
        self._kept.move_to_end(kept)
        self.expire(now)

    def _sign(self, keys: Keys, kept: Kept, now: float) -> Mark:
        history, mark = self._history, Mark(kept=kept)
        history.pin(keys, now)
        runs = history.pinned_runs(keys)
        for run in runs:
            run.waiting, run.receipt = 0, mark
        history.unpin(runs, [], now)
        while len(history.runs) > MOST_RUNS:
            history.trim(next(history.oldest()).blocks)
        return mark
