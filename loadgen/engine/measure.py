"""Times prefill and decode on an idle, live replica."""

import asyncio
import time
from collections.abc import Iterator
from random import Random
from statistics import median
from typing import Any, NamedTuple

import aiohttp
import msgspec

from loadgen.engine.profile import Profile
from loadgen.engine.regression import Decode, Prefill
from replica.command.errors import UsageError

# Ordinary tokens in any vocabulary.
_TOKENS = range(1000, 9000)
_DECODE_STEPS = 48


class _Trace(NamedTuple):
    sent: float
    arrivals: list[tuple[float, int]]
    """When each chunk came, and the output tokens by then."""
    cached_tokens: int | None


def prefill_sizes(shape: Profile, longest: int) -> list[tuple[int, int]]:
    """(cached, new) tokens."""
    longest = min(longest, shape.longest // 2 - 2)
    news = sorted({max(longest // part, 8) for part in (512, 64, 16, 4, 1)})
    return [(cached, new) for cached in (0, longest // 4, longest) for new in news]


def decode_sizes(shape: Profile, longest: int, batch: int) -> Iterator[tuple[int, int]]:
    """(batch, context tokens), as far as they fit in the cache with room to spare."""
    longest = min(longest, shape.longest // 2)
    short, batches = max(longest // 64, 8), sorted({1, max(batch // 8, 1), max(batch // 2, 1), batch})
    for size, context in (
        *((b, short) for b in batches),
        (1, longest),
        *((b, longest // 4) for b in batches[1:-1]),
    ):
        blocks = -(-(context + _outputs(shape, size, context)) // shape.block_size) + 2 * shape.state_blocks
        if size == 1 or size * blocks < 0.8 * shape.blocks:
            yield size, max(context, 8)


def _outputs(shape: Profile, batch: int, context: int) -> int:
    """Enough that the first sequence is still decoding long after the last has begun."""
    return min(_DECODE_STEPS + 3 * (batch * context // shape.token_budget), shape.longest - context)


class Stopwatch:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str, shape: Profile) -> None:
        self._session = session
        self._url = url
        self._model = model
        self._shape = shape
        # Unseeded, so that a second run does not hit the first one's prompts.
        self._random = Random()
        self._prefix: list[int] = []

    async def prefill(self, cached: int, new: int, repeats: int) -> Prefill:
        """The quickest of several, since noise only ever adds time."""
        if cached and len(self._prefix) != cached + 1:
            self._prefix = self._tokens(cached + 1)
        tries = []
        for _ in range(repeats):
            if cached:
                await self._stream(self._prefix, 1)
            trace = await self._stream(self._prefix[:cached] + self._tokens(new), 1)
            expected = cached - cached % self._shape.block_size
            hit = expected if trace.cached_tokens is None else trace.cached_tokens
            tries.append(Prefill(cached + new, hit, trace.arrivals[0][0] - trace.sent))
        return min(tries, key=lambda prefill: prefill.ttft_s)

    async def decode(self, batch: int, context: int) -> Decode | None:
        """None if the sequences never all ran together."""
        outputs = _outputs(self._shape, batch, context)
        traces = await asyncio.gather(*(self._stream(self._tokens(context), outputs) for _ in range(batch)))
        start, end = max(t.arrivals[0][0] for t in traces), min(t.arrivals[-1][0] for t in traces)
        windows = [[arrival for arrival in t.arrivals if start <= arrival[0] <= end] for t in traces]
        steps = [(w[-1][0] - w[0][0]) / (w[-1][1] - w[0][1]) for w in windows if w and w[-1][1] > w[0][1]]
        return Decode(batch, context + outputs // 2, median(steps)) if steps and median(steps) else None

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(_TOKENS, k=count)

    async def _stream(self, prompt: list[int], outputs: int) -> _Trace:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": outputs,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        data, cached = msgspec.json.encode(body), None
        arrivals: list[tuple[float, int]] = []
        sent = time.perf_counter()
        async with self._session.post(
            f"{self._url}/v1/completions", data=data, allow_redirects=False
        ) as response:
            if response.status != 200:
                problem = (await response.text(errors="replace"))[:300]
                raise UsageError(f"{self._url} rejected a request: HTTP {response.status} {problem!r}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event: dict[str, Any] = msgspec.json.decode(line[6:])
                if "error" in event:
                    raise UsageError(f"{self._url} failed a request: {str(event['error'])[:300]}")
                usage = event.get("usage") or {}
                cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", cached)
                if event.get("choices"):
                    arrivals.append((time.perf_counter(), usage.get("completion_tokens", len(arrivals) + 1)))
        if not arrivals:
            raise UsageError(f"{self._url} ended a stream with no output")
        return _Trace(sent, arrivals, cached)
