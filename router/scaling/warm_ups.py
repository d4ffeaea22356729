"""Sends warm-ups: token ids for one output token, under the salt and adapter that they came with."""

import asyncio
from collections import Counter
from time import monotonic
from typing import cast

from policies.index.recent import Recent
from policies.jobs import Booking, Outcome
from policies.keys import TOKEN_BYTES, Prompt, TokenPrompt, root_key
from policies.scaling.warming import Warming
from router.fleet.engine import Engine
from router.proxy import ahead
from router.proxy.headers import HeaderRules
from router.tasks import Tasks

MAX_SALTS = 4096
MAX_SALT_CHARS = 256
LEAST_TIMEOUT_SECS = 60.0


class WarmUps:
    def __init__(self, headers: HeaderRules) -> None:
        self.sent: Counter[tuple[str, str]] = Counter()
        """By model and outcome."""
        self.tokens: Counter[str] = Counter()
        self._headers = headers
        self._salts: Recent[int, str] = Recent(MAX_SALTS)
        """By the root of the keys that they lead to."""
        self._tasks = Tasks()

    def note_salt(self, prompt: Prompt, salt: str) -> None:
        if len(salt) <= MAX_SALT_CHARS and isinstance(prompt, TokenPrompt):
            self._salts.put(prompt.root, salt)

    def cut(self, prompt: Prompt, adapter: str | None, tokens: int) -> Prompt | None:
        """The root shows that we have the right salt, so a prefix never enters another tenant's cache."""
        if (
            not isinstance(prompt, TokenPrompt)
            or root_key(adapter, self._salts.get(prompt.root)) != prompt.root
        ):
            return None
        return TokenPrompt(prompt.tokens[: tokens * TOKEN_BYTES], prompt.root, tokens)

    def send(self, warming: Warming, bookings: list[Booking]) -> None:
        for booking in bookings:
            self._tasks.start(self._send(warming, booking, self._body(booking)))

    async def close(self) -> None:
        await self._tasks.close()

    def _body(self, booking: Booking) -> bytes:
        prompt, engine = cast(TokenPrompt, booking.job.prompt), cast(Engine, booking.target)
        return ahead.body_of(engine, prompt.tokens, booking.job.adapter, self._salts.get(prompt.root))

    async def _send(self, warming: Warming, booking: Booking, body: bytes) -> None:
        engine, outcome = cast(Engine, booking.target), Outcome.ABANDONED
        lines = self._headers.for_replica({}, b"kvroute-warm-up-%d" % booking.id, engine)
        timeout = max(LEAST_TIMEOUT_SECS, 10 * booking.work)
        try:
            outcome = await ahead.compute("a warm-up", booking, lines, body, timeout)
        finally:
            warming.ended(booking, outcome, monotonic())
            engine.dispatcher.poke()
        self.sent[engine.dispatcher.model, outcome.value] += 1
        if outcome is Outcome.SERVED:
            self.tokens[engine.dispatcher.model] += booking.new_tokens
        await asyncio.sleep(0)  # held requests have the first claim on the engine
        self.send(warming, warming.poll(monotonic()))
