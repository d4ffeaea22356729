"""Asks one engine what no metric tells: its token ids, whether it hits, and whether its events reach us.

The requests go straight to the engine, past the queue. They are not placed in the index, so if the index
comes to hold one, events put it there.
"""

import asyncio
import random
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, NamedTuple

import msgspec

from policies.keys import TokenPrompt, root_key
from replica.events.sources import EventSource
from router.apis.routes import ROUTES
from router.doctor.samples import COMPLETIONS, SAMPLES, Sample
from router.fleet.engine import Engine
from router.fleet.events import event_sources
from router.fleet.membership import Fleet
from router.http.messages import JSON, bearer_line
from router.prompts.reader import PromptReader

EVENT_SECS = 4.0
BLOCKS = 3
"""In the prompt that tests the cache: under speculation an engine recomputes the last whole one."""
UNKNOWN_BLOCK_SIZE = 256
EXCERPT_TOKENS = 6


class Comparison(NamedTuple):
    sample: Sample
    theirs: list[int] | None
    """None from an engine that tells only how many."""
    their_count: int
    ours: list[int] | None
    fallback: str | None
    """Why we have none."""

    @property
    def parts_at(self) -> int | None:
        if self.ours is None:
            return None
        at = (n for n, pair in enumerate(zip(self.ours, self.theirs or (), strict=False)) if len({*pair}) > 1)
        return next(at, None if len(self.ours) == self.their_count else min(len(self.ours), self.their_count))


@dataclass
class Probe:
    engine: Engine
    source: EventSource | None = None
    failure: OSError | int | None = None
    """What ended it early: an error, or a reply's status."""
    kept_working: bool = False
    """The engine's counters moved meanwhile."""
    comparisons: list[Comparison] = field(default_factory=list)
    excerpt: str = ""
    """Both sides of the first difference."""
    repeated: bool = False
    """A new prompt was sent twice."""
    cached_tokens: int | None = None
    """As reported the second time."""
    heard: bool = False
    """Events brought that prompt into the index."""
    batches: int = 0
    """Of events, that arrived meanwhile."""

    @property
    def caching_is_off(self) -> bool:
        return self.engine.metrics.config.get("enable_prefix_caching") == "False"


class _Choice(msgspec.Struct):
    prompt_token_ids: list[int] | None = None


class _Answer(msgspec.Struct):
    prompt_token_ids: list[int] | None = None
    choices: list[_Choice] = []


class _Text(msgspec.Struct):
    prompt: str = ""


class _RefusedError(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Prober:
    def __init__(self, engine: Engine, fleet: Fleet, reader: PromptReader, timeout: float) -> None:
        self._probe = Probe(engine)
        self._engine, self._fleet, self._reader, self._timeout = engine, fleet, reader, timeout
        self._model = {"model": model} if (model := engine.dispatcher.model) else {}

    async def run(self) -> Probe:
        probe, engine, replica = self._probe, self._engine, self._engine.replica
        progress, rank = engine.metrics.progress, engine.rank or 0
        sources = await event_sources(
            replica.url, len(replica.engines), self._fleet.settings, replica.upstream
        )
        probe.source = sources[rank] if sources and rank < len(sources) else None
        try:
            for sample in SAMPLES:
                await self._compare(sample)
            await self._quote_difference()
            await self._repeat()
        except _RefusedError as error:
            probe.failure = error.status
        except OSError as error:
            probe.failure = error
        probe.kept_working = engine.metrics.progress != progress
        return probe

    async def _compare(self, sample: Sample) -> None:
        # Generating is the one way to the true ids on stock flags: `/tokenize` renders some chats otherwise.
        for fields in sample.bodies:
            body = self._body(**fields, max_tokens=1, return_token_ids=True)
            if reply := await self._post(sample.path, body):
                break
        else:
            return
        api, answer = ROUTES[sample.path], _decode(reply, _Answer)
        theirs = answer.prompt_token_ids or next((c.prompt_token_ids for c in answer.choices), None)
        usage = api.read_reply(reply)[1]
        call = await self._reader.read(api, [body], {}, None)
        ours = None if call.text or call.fallback else array("I", call.tokens).tolist()
        if count := len(theirs or ()) or (usage and usage.prompt_tokens):
            self._probe.comparisons.append(Comparison(sample, theirs, count, ours, call.fallback))

    async def _quote_difference(self) -> None:
        for each in self._probe.comparisons:
            if (at := each.parts_at) is None:
                continue
            ours, theirs = each.ours or [], each.theirs
            if theirs is None:
                self._probe.excerpt = f"the router has {len(ours)} tokens and the engine {each.their_count}"
            else:
                # Ids from another tokenizer mean nothing to this one.
                quote = self._as_text if each is not self._probe.comparisons[0] else _as_ids
                sides = [await quote(ids[at : at + EXCERPT_TOKENS]) for ids in (ours, theirs)]
                self._probe.excerpt = f"at token {at} the router has {sides[0]} and the engine {sides[1]}"
            return

    async def _as_text(self, ids: list[int]) -> str:
        with suppress(_RefusedError):
            if ids and (reply := await self._post("/detokenize", self._body(tokens=ids))):
                return repr(_decode(reply, _Text).prompt)
        return await _as_ids(ids)

    async def _repeat(self) -> None:
        probe, engine, feeds = self._probe, self._engine, self._fleet.feeds
        before = feeds.status(engine).batches
        prompts = [self._new_prompt()]
        if len(prompts[0]) <= engine.metrics.block_size or not await self._send(prompts[0]):
            return
        if not (reply := await self._send(prompts[0])):
            return
        usage = ROUTES[COMPLETIONS].read_reply(reply)[1]
        probe.repeated, probe.cached_tokens = True, usage.cached_tokens if usage else None
        if probe.caching_is_off or (probe.source is None and not feeds.redis_up):
            return
        # A subscriber that had only just connected, with no replay socket, can miss the first.
        if not await self._hear(prompts):
            prompts.append(self._new_prompt())
            await self._send(prompts[1])
            await self._hear(prompts)
        probe.batches = feeds.status(engine).batches - before

    def _new_prompt(self) -> list[int]:
        """As ids, so that a wrong tokenizer does not look like missing events as well."""
        engine, known = self._engine, self._probe.comparisons
        length = BLOCKS * (engine.metrics.block_size or UNKNOWN_BLOCK_SIZE) + 5
        vocabulary = (known and known[0].theirs) or range(1000, 2000)
        return random.choices(vocabulary, k=min(length, (engine.max_length or length + 2) - 2))

    async def _send(self, prompt: list[int]) -> bytes | None:
        return await self._post(COMPLETIONS, self._body(prompt=prompt, max_tokens=1))

    async def _hear(self, prompts: list[list[int]]) -> bool:
        keyed = [TokenPrompt(array("I", ids).tobytes(), root_key(), len(ids)) for ids in prompts]
        with suppress(TimeoutError):
            async with asyncio.timeout(min(EVENT_SECS, self._timeout)):
                while not any(self._engine.cache.match(prompt).shared for prompt in keyed):
                    await asyncio.sleep(0.05)
                self._probe.heard = True
        return self._probe.heard

    def _body(self, **fields: Any) -> bytes:
        return msgspec.json.encode(self._model | fields)

    async def _post(self, path: str, body: bytes) -> bytes | None:
        """None if this model does not take such a request."""
        key = self._fleet.settings.replica_key
        lines = bearer_line(key)
        lines += (
            JSON + self._engine.rank_line + b"x-request-id: kvroute-doctor-%b\r\n" % token_hex(8).encode()
        )
        upstream = self._engine.replica.upstream
        status, _, reply = await upstream.fetch(b"POST", path.encode(), lines, self._timeout, body)
        if status in (400, 404, 405, 422, 501):
            return None
        if status != 200:
            raise _RefusedError(status)
        return reply


async def _as_ids(ids: list[int]) -> str:
    return f"ids {ids}" if ids else "no more"


def _decode[T](reply: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(reply, type=shape)
    except ValueError, msgspec.DecodeError:
        return shape()
