"""Tokenizes text that comes in pieces, and remembers what each piece added.

After any piece, the text up to its last cut has become tokens and the rest is pending. What the next piece
adds depends only on that pending text and on the piece, so the pair is the cache's key. A template yields the
same string objects on every turn, and Python keeps their hashes, so a known piece costs one lookup.
"""

import asyncio
from collections.abc import Awaitable, Iterable
from concurrent.futures import Executor
from time import monotonic

from router.prompts import media
from router.prompts.cache import Cache, Entry
from router.prompts.pace import Pace
from router.prompts.tokens.cuts import Cuts, Cutter
from router.prompts.tokens.encoders import Encoder

type Piece = str | tuple[str, ...]
type _Pending = tuple[_Pending, str] | None

_SLICE_CHARS = 4096
_MOST_PIECES_AT_ONCE = 12
_MOST_BYTES_ON_LOOP = 1 << 23
_END = None


class Step(Entry, gc=False):
    tokens: bytes
    state: int
    """A hash of the pending text."""
    pending: _Pending = None
    has_media: bool = False


class Incremental:
    def __init__(self, encoder: Encoder, cuts: Cuts, cache: Cache[Step], threads: Executor | None) -> None:
        self._encoder = encoder
        self._most_chars_at_once = encoder.most_chars_on_loop // 8
        self._late_cut = Cutter(cuts).late_cut
        self._cache = cache
        self._threads = threads

    def at_once(self, pieces: list[Piece]) -> bytes:
        """Nothing, unless the text is so short that tokenizing it whole costs less than remembering it."""
        if len(pieces) > _MOST_PIECES_AT_ONCE:
            return b""
        texts: list[str] = []
        for piece in pieces:
            texts += (piece,) if isinstance(piece, str) else piece
        if sum(map(len, texts)) > self._most_chars_at_once or media.MARK in (text := "".join(texts)):
            return b""
        return self._encoder.encode(text, False) if text else b""

    def encode(self, pieces: list[Piece], seed: int, pace: Pace) -> Awaitable[Step]:
        """Requests share what is remembered only if they share a `seed`, which must differ by tokenizer."""
        return self._walk([*pieces, _END], Step(b"", seed), seed, pace)

    async def _walk(self, pieces: Iterable[Piece | None], step: Step, seed: int, pace: Pace) -> Step:
        get = self._cache.get
        parts = []
        has_media = False
        for piece in pieces:
            known = get((step.state, piece))
            if known is None:
                step = await self._learn(step, piece, seed, pace)
            else:
                step = known
                step.used = True
            parts.append(step.tokens)
            if step.has_media:
                has_media = True
        if len(parts) > 32:
            pace.limit(sum(map(len, parts)), _MOST_BYTES_ON_LOOP)
        return Step(b"".join(parts), step.state, step.pending, has_media)

    async def _learn(self, before: Step, piece: Piece | None, seed: int, pace: Pace) -> Step:
        if monotonic() > pace.until:
            await pace.pause()
        text = "".join(piece) if isinstance(piece, tuple) else piece or ""
        parts = media.MARKER.split(text) if media.MARK in text else ()
        if piece is _END:
            step = Step(await self._encode(before.pending, "", pace), seed)
        elif len(parts) > 1 and parts[1] == text:
            step = Step(await self._encode(before.pending, "", pace) + media.escape(text), seed, None, True)
        elif len(parts) > 1:
            step = await self._walk(parts, before, seed, pace)
        elif len(text) > 2 * _SLICE_CHARS:
            # At fixed offsets, so that a long text that grows, or ends differently, is mostly known.
            slices = (text[start : start + _SLICE_CHARS] for start in range(0, len(text), _SLICE_CHARS))
            step = await self._walk(slices, before, seed, pace)
        elif (cut := self._late_cut(text)) < 0:
            step = Step(b"", hash((before.state, len(text), text)), (before.pending, text))
        else:
            rest = text[cut:]
            tokens = await self._encode(before.pending, text[:cut], pace)
            step = Step(tokens, hash((seed, len(rest), rest)), (None, rest))
        self._cache.put((before.state, piece), step, text.__sizeof__() + len(step.tokens))
        return step

    async def _encode(self, pending: _Pending, text: str, pace: Pace) -> bytes:
        texts = [text]
        while pending is not None:
            pending, text = pending
            texts.append(text)
        texts.reverse()
        text = "".join(texts)
        if len(text) <= self._encoder.most_chars_on_loop or not pace.on_loop:
            return self._encoder.encode(text, False) if text else b""
        pace.limit(len(text), 32 * self._encoder.most_chars_on_loop)  # a thread cannot be stopped
        work = asyncio.get_running_loop().run_in_executor(self._threads, self._encoder.encode, text, False)
        async with asyncio.timeout(pace.deadline - monotonic()):
            return await work
