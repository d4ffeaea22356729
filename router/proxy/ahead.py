"""Has an engine compute token ids for its cache alone: a warm-up, or a slice of a client's prompt."""

import logging
from typing import cast

import msgspec

from policies.jobs import Booking, Outcome
from router.fleet.engine import Engine
from router.http.messages import JSON

log = logging.getLogger(__name__)


def body_of(engine: Engine, tokens: bytes, adapter: str | None, salt: str | None) -> bytes:
    fields = {
        "model": adapter or engine.dispatcher.model,
        "prompt": memoryview(tokens).cast("I").tolist(),
        "max_tokens": 1,
        "cache_salt": salt,
    }
    return msgspec.json.encode({name: value for name, value in fields.items() if value})


async def compute(what: str, booking: Booking, lines: bytes, body: bytes, timeout: float) -> Outcome:
    """The booking is the caller's to release."""
    engine = cast(Engine, booking.target)
    try:
        reply = await engine.replica.upstream.fetch(b"POST", b"/v1/completions", JSON + lines, timeout, body)
    except OSError as error:
        outcome, problem = Outcome.FAILED, str(error) or "timed out"
    else:
        if reply.status == 200:
            engine.ended_output += 1  # a sign of life, for the watchdog
            return Outcome.SERVED
        outcome = Outcome.REJECTED if reply.status < 500 else Outcome.FAILED
        problem = f"it answers {reply.status}"
    log.warning("%s failed", what, extra={"replica": engine.name, "problem": problem})
    return outcome
