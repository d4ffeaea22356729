"""`POST /explain`: where a request would go, and why. It sends nothing and changes nothing."""

from time import monotonic

import msgspec
from aiohttp import web

from replica.command.errors import suggest
from router.admin.server import AdminError, json_reply
from router.apis.base import Api
from router.apis.routes import ROUTES
from router.http.downstream import Request
from router.proxy.errors import RefusedError
from router.proxy.gateway import Gateway
from router.proxy.identify import identify, read
from router.tenants.tenant import Tenant

# The first of these fields that a body has tells its API.
_TELLING_FIELDS = {"prompt": "/v1/completions", "input": "/v1/responses", "system": "/v1/messages"}


class Explain:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/explain", self.explain)]

    async def explain(self, asked: web.Request) -> web.Response:
        request = Request()
        request.body = [await asked.read()]
        request.headers = {name.lower(): value for name, value in asked.raw_headers}
        api, tenant = _api(asked.query.get("path"), request.body[0]), self._tenant(asked.query.get("tenant"))
        try:
            call = await read(self._gateway, request, api, tenant)
            dispatcher, job = identify(self._gateway, request, call, tenant)
        except RefusedError as error:
            raise AdminError(error.status, error.message) from None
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
                "choice": choice and choice.url,
                "choice_rank": choice and choice.rank,
                "replicas": replicas,
            }
        )

    def _tenant(self, name: str | None) -> Tenant:
        tenants = self._gateway.tenants.by_name
        if name is not None and name not in tenants:
            raise AdminError(404, f"{name!r} is not a tenant{suggest(name, tenants)}")
        return tenants.get(name or "", Tenant())


def _api(path: str | None, body: bytes) -> Api:
    if path is None:
        try:
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise AdminError(400, f"The body is not a JSON object: {error}") from None
        path = next(
            (path for field, path in _TELLING_FIELDS.items() if field in fields), "/v1/chat/completions"
        )
    if path not in ROUTES:
        raise AdminError(400, f"{path!r} is not an inference path{suggest(path, ROUTES)}")
    return ROUTES[path]
