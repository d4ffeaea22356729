"""After a try has failed: whom to blame, whether to try again, and what to answer if not."""

import asyncio
import logging
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from policies.jobs import Booking, Job
from router.fleet.engine import Engine
from router.http.messages import Reply
from router.proxy.errors import RefusedError
from router.proxy.faults import ANSWERED, DELIVERED, Fault, most_deaths

if TYPE_CHECKING:
    from router.proxy.exchange import Exchange

log = logging.getLogger(__name__)

_STATUS = {Fault.TIMEOUT: 504, Fault.HUNG: 504, Fault.UNREACHABLE: 503}


class Failure(NamedTuple):
    engine: Engine
    booking: Booking
    fault: Fault
    reply: Reply | None


async def may_retry(exchange: Exchange, job: Job) -> bool:
    """If so, the job is ready to be submitted again."""
    proxy, failures = exchange.proxy, exchange.failures
    engine, booking, fault, _ = failures[-1]
    if fault is Fault.TIMEOUT or len(failures) > proxy.max_retries:
        return False
    targets = exchange.dispatcher.pool.targets
    if await _kills_engines(failures, most_deaths(len(targets))):
        proxy.quarantine.add(exchange.request.body, monotonic())
        log.error(
            "a request is refused, as engines died under it",
            extra={"request_id": exchange.request_id.decode()},
        )
        raise RefusedError.poison()
    job.avoid |= {engine}
    # With nowhere else to go, one more try at a replica that only dropped or aborted it does no harm.
    alone = not any(target.available and target not in job.avoid for target in targets)
    if alone and fault in (Fault.BROKEN, Fault.FAILED, Fault.ABORTED) and len(failures) == 1:
        await asyncio.sleep(0.2)
        job.avoid -= {engine}
    if fault not in ANSWERED or proxy.retry_budget.spend():
        return True
    return fault is Fault.ERROR and await engine.replica.died_since(
        booking.sent
    )  # its 500s were its last words


async def _kills_engines(failures: tuple[Failure, ...], limit: int) -> bool:
    suspects = [failure for failure in failures if failure.fault in DELIVERED]
    if len(suspects) < limit:
        return False
    dead = {
        engine.replica
        for engine, booking, fault, _ in suspects
        if fault is Fault.HUNG or await engine.replica.died_since(booking.sent)
    }
    return len(dead) >= limit


def blame(exchange: Exchange, server: Engine) -> None:
    """`server` has served the request, so those that failed it were at fault."""
    for engine, _, fault, _ in exchange.failures:
        if fault is not Fault.BUSY and engine is not server:
            engine.breaker.blame(monotonic())
    exchange.proxy.fleet.review(exchange.dispatcher)


def last_word(failures: tuple[Failure, ...]) -> Reply:
    """A replica's own error is better than ours, which is raised if there is none."""
    if reply := next((failure.reply for failure in reversed(failures) if failure.reply), None):
        return reply
    fault = failures[-1].fault
    raise RefusedError(
        _STATUS.get(fault, 502), f"The replica {fault.value}, and no other could take the request.", 1
    )
