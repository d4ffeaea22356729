"""Sends the slices in which the policy has a long prompt computed ahead of its request."""

from copy import copy
from typing import TYPE_CHECKING, cast

from policies.jobs import Booking, Job, Outcome, Slicing
from policies.keys import TOKEN_BYTES, TokenPrompt
from router.apis.base import Usage
from router.apis.recount import as_computed
from router.fleet.engine import Engine
from router.prompts.call import Call
from router.proxy import ahead

if TYPE_CHECKING:
    from router.proxy.exchange import Exchange

LEAST_TIMEOUT_SECS = 10.0


async def send(exchange: Exchange, booking: Booking, job: Job) -> None:
    """And release it. After a failure the request goes whole, so that the client gets the engine's word."""
    engine, call, outcome = cast(Engine, booking.target), cast(Call, exchange.call), Outcome.ABANDONED
    try:
        tokens = cast(TokenPrompt, job.prompt).tokens[: booking.job.prompt.length * TOKEN_BYTES]
        body = ahead.body_of(engine, tokens, job.adapter, call.salt)
        lines = exchange.own_lines(engine, b"%b-slice-%d" % (exchange.request_id, booking.id))
        timeout = LEAST_TIMEOUT_SECS + 3 * (booking.due - booking.sent)
        outcome = await ahead.compute("a slice", booking, lines, body, timeout)
    finally:
        exchange.dispatcher.release(booking, outcome)
    if outcome is Outcome.SERVED:
        engine.tally.sliced_tokens += booking.new_tokens
        return
    cast(Slicing, job.slicing).limit = 0
    if outcome is Outcome.FAILED:
        exchange.proxy.fleet.suspect(engine.replica)


def as_asked(booking: Booking) -> Booking:
    """The booking as it would have been with no slices."""
    asked = copy(booking)
    asked.count_slices_as_misses()
    return asked


def recount(reply: bytes, usage: Usage, booking: Booking) -> bytes:
    """The engine took the slices for a hit, and whoever bills by the usage must not."""
    sliced = booking.sliced_tokens
    surplus = (usage.cached_tokens or 0) - (booking.match.cached - sliced)
    return as_computed(reply, surplus) if sliced and surplus > 0 else reply
