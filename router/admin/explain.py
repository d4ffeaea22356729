"""`POST /explain`: where a request would go, and why. It sends nothing and changes nothing."""

import asyncio
from time import monotonic

import msgspec
from aiohttp import web

from policies.jobs import Job
from replica.command.errors import suggest
from router.admin.server import AdminError, json_reply
from router.http.downstream import Request
from router.insight.pairs import api_of, compare_calls
from router.prompts.call import Call
from router.proxy.dispatcher import Dispatcher
from router.proxy.errors import RefusedError
from router.proxy.gateway import Gateway
from router.proxy.identify import identify, read
from router.tenants.tenant import Tenant


class _Pair(msgspec.Struct, forbid_unknown_fields=True):
    first: msgspec.Raw
    second: msgspec.Raw


class Explain:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/explain", self.explain), web.post("/explain/pair", self.explain_pair)]

    async def explain(self, asked: web.Request) -> web.Response:
        call, dispatcher, job = await self._identify(asked, await asked.read())
        choice, terms = dispatcher.pool.explain(job, monotonic())
        replicas = [
            {"url": target.url, "rank": target.rank, **costs, "cached_tokens": int(costs["cached_tokens"])}
            for target, costs in terms.items()
        ]
        return json_reply(
            {
                "model": dispatcher.model,
                "policy": self._gateway.fleet.catalog.policy,
                "prompt_tokens": job.prompt.length + job.extra_tokens,
                "exact_tokens": 0 < job.prompt.length == job.prompt.exact_length,
                "inexact_because": call.fallback,
                "choice": choice and choice.url,
                "choice_rank": choice and choice.rank,
                "replicas": replicas,
            }
        )

    async def explain_pair(self, asked: web.Request) -> web.Response:
        try:
            pair = msgspec.json.decode(await asked.read(), type=_Pair)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise AdminError(400, f'Send two bodies as {{"first": ..., "second": ...}}: {error}') from None
        first, first_dispatcher, first_job = await self._identify(asked, bytes(pair.first))
        second, dispatcher, job = await self._identify(asked, bytes(pair.second))
        block_size = max((target.cache.block_size for target in dispatcher.pool.targets), default=1)
        same = first_dispatcher is dispatcher and first_job.adapter == job.adapter
        try:
            return json_reply(
                await asyncio.to_thread(compare_calls, first, second, block_size, same_cache=same)
            )
        except ValueError as error:
            raise AdminError(400, str(error)) from None

    async def _identify(self, asked: web.Request, body: bytes) -> tuple[Call, Dispatcher, Job]:
        request = Request()
        request.body = [body]
        request.headers = {name.lower(): value for name, value in asked.raw_headers}
        try:
            api = api_of(body, asked.query.get("path"))
        except ValueError as error:
            raise AdminError(400, str(error)) from None
        tenant = self._tenant(asked.query.get("tenant"))
        try:
            call = await read(self._gateway, request, api, tenant)
            return call, *identify(self._gateway, request, call, tenant)
        except RefusedError as error:
            raise AdminError(error.status, error.message) from None

    def _tenant(self, name: str | None) -> Tenant:
        tenants = self._gateway.tenants.by_name
        if name is not None and name not in tenants:
            raise AdminError(404, f"{name!r} is not a tenant{suggest(name, tenants)}")
        return tenants.get(name or "", Tenant())
