"""An emulated replica's HTTP routes."""

from array import array
from collections.abc import Awaitable, Callable
from functools import partial
from hmac import compare_digest
from secrets import token_hex
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web
from prometheus_client import generate_latest
from pydantic import ValidationError

from loadgen.emulator.body import read_body
from loadgen.emulator.errors import ApiError
from loadgen.emulator.faults import FaultOptions
from loadgen.emulator.inference import infer, json_response
from loadgen.emulator.replies import REPLIES
from replica.command.options import describe

if TYPE_CHECKING:
    from loadgen.emulator.replica import Replica

VERSION = "0.36.0"
_MAX_BODY_BYTES = 256 << 20
_CONTROL = "/emulator"


def application(replica: Replica) -> web.Application:
    routes = _Routes(replica)
    app = web.Application(middlewares=[routes.guard], client_max_size=_MAX_BODY_BYTES)
    app.add_routes(
        [
            *(web.post(path, partial(infer, replica)) for path in REPLIES),
            *(web.post(f"{path}/render", routes.render) for path in REPLIES),
            web.post("/tokenize", routes.tokenize),
            web.post("/v1/messages/count_tokens", routes.count_tokens),
            web.get("/v1/responses/{id}", routes.stored_response),
            web.get("/v1/models", routes.models),
            web.get("/version", routes.version),
            web.get("/health", routes.health),
            web.get("/health_generate", routes.health_generate),
            web.get("/load", routes.load),
            web.get("/metrics", routes.metrics),
            web.get("/kv_event_sources", routes.event_sources),
            web.post("/reset_prefix_cache", routes.reset),
            web.get(_CONTROL, routes.state),
            web.post(f"{_CONTROL}/faults", routes.set_faults),
            web.post(_CONTROL + "/{action:clear|silent_reset|crash|kill|restart}", routes.act),
        ]
    )
    return app


class _Routes:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    @web.middleware
    async def guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        replica, key = self._replica, self._replica.options.api_key
        replica.note_connection(request)
        if not request.path.startswith(_CONTROL):
            await replica.thawed.wait()
        if key and request.path.startswith(("/v1", _CONTROL)):
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not compare_digest(given, f"Bearer {key}".encode()):
                return json_response({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except ApiError as error:
            return json_response(error.body(), error.status)
        except web.HTTPClientError as error:
            return json_response({"detail": error.reason}, error.status)

    async def _token_ids(self, request: web.Request, path: str | None = None) -> list[list[int]]:
        raw = await request.read()
        body = read_body(raw)
        self._replica.adapter_for(body.model)
        path = path or ("/v1/chat/completions" if body.messages else "/v1/completions")
        return [
            array("I", prompt).tolist() for prompt in await self._replica.language.prompts(path, raw, body)
        ]

    async def render(self, request: web.Request) -> web.Response:
        if not self._replica.options.render:
            raise ApiError(403, "The render endpoints are off; start the emulator with --render.")
        path, model = request.path.removesuffix("/render"), self._replica.model
        rendered = [
            {"request_id": token_hex(8), "token_ids": ids, "features": None, "model": model}
            for ids in await self._token_ids(request, path)
        ]
        return json_response(rendered if path == "/v1/completions" else rendered[0])

    async def tokenize(self, request: web.Request) -> web.Response:
        ids, longest = (await self._token_ids(request))[0], self._replica.profile.longest
        return json_response({"count": len(ids), "max_model_len": longest, "tokens": ids, "token_strs": None})

    async def count_tokens(self, request: web.Request) -> web.Response:
        return json_response({"input_tokens": len((await self._token_ids(request, "/v1/messages"))[0])})

    async def stored_response(self, request: web.Request) -> web.Response:
        return json_response(self._replica.stored_response(request.match_info["id"])[1])

    async def models(self, _: web.Request) -> web.Response:
        replica = self._replica
        card = {"object": "model", "created": replica.booted, "owned_by": "kvroute-emulator"}
        # A router fetches the tokenizer that `root` names. A path that is not there stops it at once.
        root = replica.options.tokenizer or f"/emulated/{replica.profile.name}"
        base = {
            "id": replica.model,
            **card,
            "root": root,
            "parent": None,
            "max_model_len": replica.profile.longest,
        }
        adapters = [
            {"id": name, **card, "root": f"/emulated/{name}", "parent": replica.model, "max_model_len": None}
            for name in replica.adapters
        ]
        return json_response({"object": "list", "data": [base, *adapters]})

    async def version(self, _: web.Request) -> web.Response:
        return json_response({"version": VERSION})

    async def health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._replica.engine_alive else 503)

    async def health_generate(self, request: web.Request) -> web.Response:
        """vLLM says this only after a wait."""
        if self._replica.faults.hang:
            return json_response({"status": "not_ready", "reason": "probe_timeout"}, 503)
        return await self.health(request)

    async def load(self, _: web.Request) -> web.Response:
        # So says vLLM, unless it was started with load tracking.
        return json_response({"server_load": 0})

    async def metrics(self, _: web.Request) -> web.Response:
        replica = self._replica
        for rank in replica.ranks:
            rank.refresh_metrics()
        if replica.adapters:
            used = [
                (g.adapter, s.turn) for rank in replica.ranks for g, s in rank.active.items() if g.adapter
            ]
            running, waiting = (
                {name for name, turn in used if turn},
                {name for name, turn in used if not turn},
            )
            replica.metrics.show_adapters(len(replica.adapters), running, waiting)
        text = generate_latest(replica.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def event_sources(self, _: web.Request) -> web.Response:
        return json_response(
            {str(n): publisher.describe() for n, publisher in enumerate(self._replica.publishers)}
        )

    async def reset(self, _: web.Request) -> web.Response:
        return json_response({"success": self._replica.reset_cache()})

    async def state(self, _: web.Request) -> web.Response:
        replica = self._replica
        return json_response(
            {
                "requests": replica.requests,
                "in_flight": replica.in_flight,
                "disconnects": replica.disconnects,
                "subscriptions": replica.subscriptions,
                "faults": replica.faults.model_dump(),
            }
        )

    async def set_faults(self, request: web.Request) -> web.Response:
        for name, value in _validated(await request.read()).items():
            setattr(self._replica.faults, name, value)
        return await self.state(request)

    async def act(self, request: web.Request) -> web.Response:
        replica, action = self._replica, request.match_info["action"]
        if action == "silent_reset":
            return json_response({"success": replica.reset_cache(announce=False)})
        if action == "clear":
            replica.faults.clear()
        elif action == "crash":
            replica.crash()
        elif action == "kill":
            replica.soon(replica.kill)
        else:
            replica.soon(partial(replica.restart, _seconds(request.query.get("down_for", "0"))))
        return json_response({"success": True})


def _validated(raw: bytes) -> dict[str, Any]:
    try:
        return FaultOptions.model_validate_json(raw).model_dump(exclude_unset=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise ApiError(400, describe(first, FaultOptions, {str(n): str(n) for n in first["loc"]})) from None


def _seconds(text: str) -> float:
    try:
        return msgspec.json.decode(text, type=float)
    except msgspec.DecodeError:
        raise ApiError(400, "down_for should be a number of seconds.", "down_for") from None
