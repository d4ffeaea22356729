"""One inference request on an emulated replica: its faults, its choices, and its reply."""

import asyncio
from secrets import token_hex
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web

from loadgen.emulator.body import Body, read_body
from loadgen.emulator.errors import ApiError, engine_failure
from loadgen.emulator.faults import Break
from loadgen.emulator.generation import Generation
from loadgen.emulator.rank import Rank
from loadgen.emulator.replies import REPLIES, Message, Reply, Response
from policies.keys import TOKEN_BYTES

if TYPE_CHECKING:
    from loadgen.emulator.replica import Replica

_STORED_RESPONSES = 1024


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def hang_up(request: web.Request) -> web.Response:
    """Close the connection after what has been written. The response is never sent."""
    if request.transport:
        request.transport.close()
    return web.Response()


async def infer(replica: Replica, request: web.Request) -> web.StreamResponse:
    received = asyncio.get_running_loop().time()
    faults, kind, raw = replica.faults, REPLIES[request.path], await request.read()
    replica.note(request, raw)
    if faults.close_reused and replica.reused.get(request.protocol) and faults.strikes():
        return hang_up(request)
    if faults.refuse and faults.strikes():
        refusal = json_response(kind.error_body(ApiError(faults.refuse, "Told to refuse.")), faults.refuse)
        if faults.retry_after is not None:
            refusal.headers["Retry-After"] = str(faults.retry_after)
        return refusal
    replica.in_flight += 1
    try:
        if not replica.engine_alive:
            raise engine_failure()
        body = read_body(raw)
        choices = await _choices(replica, request.path, raw, body)
        request_id = request.headers.get("X-Request-Id") or token_hex(8)
        reply = kind(request_id, body.model or replica.model, body, choices)
        if faults.poison and faults.poison.encode() in raw:
            replica.crash()
        return await _Exchange(replica, request, reply, received).run()
    except ApiError as error:
        return json_response(kind.error_body(error), error.status)
    except ConnectionError:  # aiohttp would log it with a traceback
        replica.disconnects += 1
        return hang_up(request)
    except asyncio.CancelledError:
        replica.disconnects += 1
        raise
    finally:
        replica.in_flight -= 1


async def _choices(replica: Replica, path: str, raw: bytes, body: Body) -> list[Generation]:
    adapter, kind = replica.adapter_for(body.model), REPLIES[path]
    prompts = await replica.language.prompts(path, raw, body)
    if kind in (Message, Response):
        body.n = None
    if kind is Response and body.previous_response_id:
        prompts = [replica.stored_response(body.previous_response_id)[0] + prompts[0]]
    longest, limit, changed = replica.profile.longest, body.limit or kind.default_limit, asyncio.Event()
    choices = []
    for prompt in prompts:
        length = len(prompt) // TOKEN_BYTES
        if length + (body.limit or 1) > longest:
            message = (
                f"This model's maximum context length is {longest} tokens. The request has {length}"
                f" input tokens and asks for {body.limit or 1} more."
            )
            raise ApiError(400, message, "input_tokens")
        most = min(limit or longest, longest - length)
        words = replica.language.reply(prompt, most, may_stop=not limit and not body.ignore_eos)
        reason = "length" if len(words) == most else "stop"
        choices += [
            Generation(prompt, words, reason, adapter, body.cache_salt, bool(body.stream), changed)
            for _ in range(body.n or 1)
        ]
    return choices


class _Exchange:
    def __init__(self, replica: Replica, request: web.Request, reply: Reply, received: float) -> None:
        self._received = received
        self._replica = replica
        self._request = request
        self._reply = reply
        self._stream: web.StreamResponse | None = None
        self._break = replica.faults.next_break()
        if self._break and self._break.after >= len(reply.choices[0].words):
            self._break = None

    async def run(self) -> web.StreamResponse:
        reply = self._reply
        if reply.body.stream:
            self._stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
            await self._stream.prepare(self._request)
            await self._stream.write(reply.opening())
        try:
            rank = self._replica.rank_for(self._request.headers.get("X-data-parallel-rank"))
            last = await self._generate(rank)
        except ApiError as error:
            if self._stream is None:
                raise
            await self._stream.write_eof(reply.error_events(error))
            return self._stream
        if self._break and self._break.how == "die":
            return hang_up(self._request)
        self._remember()
        if self._stream is None:
            return json_response(reply.whole())
        await self._stream.write_eof(last + reply.closing())
        return self._stream

    async def _generate(self, rank: Rank) -> bytes:
        """Returns the last events, unsent, so that they can go out with the closing ones."""
        choices, fault = self._reply.choices, self._break
        try:
            for choice in choices:
                choice.streamed |= fault is not None
                rank.submit(choice, self._received)
            while True:
                choices[0].changed.clear()
                events = b"".join([self._news(index, choice) for index, choice in enumerate(choices)])
                if all(choice.sent == len(choice.words) for choice in choices):
                    return events
                if self._stream and events:
                    await self._stream.write(events)
                if fault and choices[0].sent >= fault.after:
                    return self._broken(fault)
                if choices[0].failed or choices[-1].failed:
                    raise engine_failure()
                await choices[0].changed.wait()
        finally:
            for choice in choices:
                rank.abort(choice)

    def _news(self, index: int, choice: Generation) -> bytes:
        reply, total = self._reply, len(choice.words)
        ready = min(choice.produced, self._break.after) if self._break else choice.produced
        if self._stream is None or ready == choice.sent:
            choice.sent = ready
            return b""
        events = [] if choice.sent else [reply.first(index)]
        for word in choice.words[choice.sent : ready]:
            choice.sent += 1
            events.append(reply.word(index, word, choice.finish_reason if choice.sent == total else None))
        return b"".join(events)

    def _broken(self, fault: Break) -> bytes:
        if fault.how == "error":
            raise engine_failure(fault.status)
        events = b""
        for index, choice in enumerate(self._reply.choices):
            choice.finish_reason = "abort"
            events += (b"" if choice.sent else self._reply.first(index)) + self._reply.word(
                index, None, "abort"
            )
        return events

    def _remember(self) -> None:
        replica, reply = self._replica, self._reply
        if replica.options.responses_store and isinstance(reply, Response):
            replica.responses[reply.id] = (reply.choices[0].tokens, reply.whole())
            if len(replica.responses) > _STORED_RESPONSES:
                del replica.responses[next(iter(replica.responses))]
