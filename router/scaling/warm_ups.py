"""Sends warm-ups: token ids for one output token, under the salt and adapter that they came with."""

import asyncio
import logging
from collections import Counter
from time import monotonic
from typing import cast

import msgspec

from policies.index.recent import Recent
from policies.jobs import Booking, Outcome
from policies.keys import TOKEN_BYTES, Prompt, TokenPrompt, root_key
from policies.scaling.warming import Warming
from router.fleet.engine import Engine
from router.http.messages import JSON
from router.proxy.headers import HeaderRules
from router.tasks import Tasks

log = logging.getLogger(__name__)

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
        fields = {
            "model": booking.job.adapter or engine.dispatcher.model,
            "prompt": memoryview(prompt.tokens).cast("I").tolist(),
            "max_tokens": 1,
            "cache_salt": self._salts.get(prompt.root),
        }
        return msgspec.json.encode({name: value for name, value in fields.items() if value})

    async def _send(self, warming: Warming, booking: Booking, body: bytes) -> None:
        engine, outcome = cast(Engine, booking.target), Outcome.ABANDONED
        lines = JSON + self._headers.for_replica({}, b"kvroute-warm-up-%d" % booking.id, engine)
        timeout = max(LEAST_TIMEOUT_SECS, 10 * booking.work)
        try:
            status = (
                await engine.replica.upstream.fetch(b"POST", b"/v1/completions", lines, timeout, body)
            ).status
            outcome = (
                Outcome.SERVED if status == 200 else Outcome.REJECTED if status < 500 else Outcome.FAILED
            )
            problem = f"it answers {status}"
        except OSError as error:
            outcome, problem = Outcome.FAILED, str(error) or "timed out"
        finally:
            warming.ended(booking, outcome, monotonic())
            engine.dispatcher.poke()
        self.sent[engine.dispatcher.model, outcome.value] += 1
        if outcome is Outcome.SERVED:
            self.tokens[engine.dispatcher.model] += booking.new_tokens
            engine.ended_output += 1  # a sign of life, for the watchdog
        else:
            log.warning("a warm-up failed", extra={"replica": engine.name, "problem": problem})
        await asyncio.sleep(0)  # held requests have the first claim on the engine
        self.send(warming, warming.poll(monotonic()))
