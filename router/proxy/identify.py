"""The first two phases: a body becomes a call, and the call a job for one model's pool."""

from math import isfinite
from time import monotonic
from typing import TYPE_CHECKING

from policies.jobs import Job, Slicing
from policies.keys import TokenPrompt, root_key
from router.apis.base import Api
from router.http.convoy import Convoy
from router.http.downstream import Request
from router.http.messages import Headers
from router.prompts.call import Call, UnsafeBodyError
from router.prompts.pace import next_turn
from router.proxy import stored
from router.proxy.dispatcher import Dispatcher
from router.proxy.errors import RefusedError
from router.tenants.tenant import Tenant

if TYPE_CHECKING:
    from router.proxy.gateway import Gateway

LONG_PROMPT_TOKENS = 200_000
FEWEST_SLICED, MOST_SLICED = 1024, 262_144
"""Tokens. Each slice is written out with all before it, which past the second would stall other streams."""
MAX_HOLD = b"x-kvroute-max-hold-secs"
SESSION_HEADERS = (b"x-smg-routing-key", b"x-user-id", b"x-tenant-id")
_ANY_SESSION = frozenset(SESSION_HEADERS)
_PLAIN_ROOTS = {text: root_key(text=text) for text in (False, True)}


async def read(
    proxy: Gateway, request: Request, api: Api, tenant: Tenant, convoy: Convoy | None = None
) -> Call:
    if not proxy.warm.is_set():
        await proxy.warm.wait()
    if api is stored.API:
        return Call(request.body, previous_response=stored.id_in_path(request))
    salting = tenant.salting
    if salting and any(api.salted_since):
        salting = salting._replace(engine=proxy.fleet.oldest_release)
    try:
        return await proxy.reader.read(api, request.body, request.headers, salting, convoy)
    except UnsafeBodyError as error:
        raise RefusedError(error.status, error.message) from None


def identify(proxy: Gateway, request: Request, call: Call, tenant: Tenant) -> tuple[Dispatcher, Job]:
    headers, catalog = request.headers, proxy.fleet.catalog
    adapter = call.model if call.model in catalog.adapters else None
    root = root_key(adapter, call.salt, text=call.text) if adapter or call.salt else _PLAIN_ROOTS[call.text]
    job = Job(
        TokenPrompt(call.tokens, root, call.exact_length),
        monotonic(),
        streamed=call.streamed,
        max_tokens=call.max_tokens,
        sequences=call.sequences,
        extra_tokens=call.extra_tokens,
        body_bytes=request.size,
        tenant=tenant.name,
        priority=tenant.priority_of(call.priority),
        max_hold=_max_hold(headers[MAX_HOLD]) if MAX_HOLD in headers else None,
        session=call.session or (None if _ANY_SESSION.isdisjoint(headers) else _session(headers)),
        adapter=adapter,
    )
    if call.exact_length > FEWEST_SLICED and call.may_slice and not call.previous_response:
        job.slicing = Slicing(min(call.exact_length, MOST_SLICED))
    if call.previous_response and (
        holder := stored.holder(call.previous_response, tenant, proxy.fleet.engines)
    ):
        job.pinned = holder
        return holder.dispatcher, job
    dispatcher = catalog.find(call.model)
    if dispatcher is None:
        if not catalog.dispatchers or any(
            replica.served is None for replica in proxy.fleet.replicas.values()
        ):
            raise RefusedError(503, "No replica is available for this request.", retry_after=1)
        raise RefusedError(404, f"The model `{call.model!s:.200}` does not exist.")
    if (rank := headers.get(b"x-data-parallel-rank")) is not None:
        others = frozenset(t for t in dispatcher.pool.targets if b"%d" % (t.rank or 0) != rank)
        if len(others) < len(dispatcher.pool.targets):  # else the engine has the last word on a wrong rank
            job.avoid = others
    return dispatcher, job


async def prepare_keys(dispatcher: Dispatcher, job: Job) -> None:
    """The policy would do this in one go, and every stream would wait for it."""
    assert isinstance(job.prompt, TokenPrompt)
    for block_size in {target.cache.block_size for target in dispatcher.pool.targets}:
        for _ in job.prompt.prepare(block_size):
            await next_turn()


def _max_hold(text: bytes) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1
    if not (isfinite(seconds) and seconds >= 0):
        raise RefusedError(400, "The header x-kvroute-max-hold-secs must be a number of seconds, 0 or more.")
    return seconds


def _session(headers: Headers) -> str | None:
    for name in SESSION_HEADERS:
        if name in headers:
            return headers[name].decode("latin-1")
    return None
