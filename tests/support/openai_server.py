"""A plain OpenAI-style server that is not vLLM, for faults and dialects. A word is a token."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

TEMPLATE_TOKENS = 7
PROBES = 2


@dataclass
class PlainServer:
    context: int | None = None
    models: tuple = ("plain",)
    unknown_fields: tuple = ()
    api_key: str | None = None
    first_token_secs: float = 0.0
    most_at_once: int | None = None
    in_flight: int = 0
    script: list = field(default_factory=list)
    """What to do with each request after the probes: a status, `hang`, `drop`, or the bytes of a stream."""
    bodies: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    url: str = ""

    @asynccontextmanager
    async def running(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/{path:.*completions}", self._admit)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _models(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            raise web.HTTPUnauthorized
        return web.json_response(
            {"data": [{"id": name, "max_model_len": self.context} for name in self.models]}
        )

    async def _admit(self, request):
        if self.in_flight == self.most_at_once:
            raise web.HTTPServiceUnavailable
        self.in_flight += 1
        try:
            return await self._complete(request)
        finally:
            self.in_flight -= 1

    async def _complete(self, request):
        body = await request.json()
        if body["model"] != "plain":
            raise web.HTTPNotFound(text="no such model")
        if any(name in body for name in self.unknown_fields):
            raise web.HTTPBadRequest(text="unknown field")
        self.bodies.append(body)
        self.headers.append(request.headers)
        if self.context and prompt_length(body) > self.context:
            raise web.HTTPBadRequest(text=f"maximum context length is {self.context} tokens")
        probing = len(self.bodies) <= PROBES
        step = self.script.pop(0) if self.script and not probing else None
        if isinstance(step, int):
            return web.Response(status=step, headers={"Retry-After": "0"})
        usage = {"prompt_tokens": prompt_length(body), "completion_tokens": body["max_tokens"]}
        if not body["stream"]:
            return web.json_response({"choices": [{"finish_reason": "length"}], "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))
        await asyncio.sleep(3600 if step == "hang" else 0 if probing else self.first_token_secs)
        if step == "drop":
            request.transport.abort()
        elif step:
            await response.write(step)
        else:
            tokens = event({"choices": [{"delta": {"content": "x"}}]}) * body["max_tokens"]
            last = event({"choices": [], "usage": usage}) if "stream_options" in body else b""
            await response.write(tokens + last + b"data: [DONE]\n\n")
        return response


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def prompt_length(body):
    if "messages" in body:
        return TEMPLATE_TOKENS + sum(len(message["content"].split()) for message in body["messages"])
    return len(body["prompt"].split() if isinstance(body["prompt"], str) else body["prompt"])
