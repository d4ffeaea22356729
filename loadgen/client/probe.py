"""Learns, before a run, what a server serves, which fields it takes and how it counts tokens."""

import errno
import secrets
from dataclasses import replace
from typing import NamedTuple

import aiohttp

from loadgen.client.options import ClientOptions
from loadgen.client.prompts import CHAT, COMPLETIONS, Dialect, PromptWriter
from loadgen.client.reply import Reply
from loadgen.workloads.base import Request
from loadgen.workloads.pieces import Encode, listed
from replica.command.errors import UsageError, suggest
from router.fleet.models import Served, read_models

EMULATOR = "kvroute-emulator"
_SHORT, _LONG = 8, 72
_TIMEOUT = aiohttp.ClientTimeout(total=120, sock_connect=10)


class Server(NamedTuple):
    url: str
    dialect: Dialect
    context: int | None
    emulated: bool


class _Rejected(Exception):
    pass


async def probe(
    session: aiohttp.ClientSession,
    url: str,
    options: ClientOptions,
    encode: Encode | None,
    recorded: str | None,
) -> Server:
    """`recorded` is the model that the traffic was for."""
    served = await served_by(session, url)
    models = served.lengths
    try:
        name = options.model or (recorded if recorded in models else next(iter(models), None))
        if name is None:
            if url.endswith((CHAT, COMPLETIONS)):
                raise UsageError(f"{url} is one endpoint; did you mean {url.rpartition('/v1/')[0]}?")
            raise UsageError(f"{url} lists no model at /v1/models; check the URL, or name one with --model")
        others = frozenset(() if options.model else models)
        dialect = Dialect(name, options.prompts, others, extra=options.extra_body or {})
        dialect = await _calibrate(session, url, dialect, encode)
    except _Rejected as error:
        unknown = models and name not in models
        hint = suggest(str(name), models) if unknown else "; --model or --prompts may need another value"
        raise UsageError(f"{url} rejected a trial request: {error}{hint}") from None
    return Server(url, dialect, models.get(name), served.is_owned_by(EMULATOR))


async def is_emulated(session: aiohttp.ClientSession, url: str) -> bool:
    return (await served_by(session, url)).is_owned_by(EMULATOR)


async def ask(
    session: aiohttp.ClientSession, url: str, path: str, body: bytes | None = None
) -> tuple[aiohttp.ClientResponse, bytes]:
    try:
        async with session.request(
            "POST" if body else "GET", url + path, data=body, timeout=_TIMEOUT, allow_redirects=False
        ) as response:
            if response.status == 401:
                raise UsageError(f"{url} wants a valid key (HTTP 401); give --api-key or set KVROUTE_API_KEY")
            return response, await response.read()
    except aiohttp.ClientConnectorError as error:
        cause = "connection refused" if error.errno == errno.ECONNREFUSED else error.strerror or error
        raise UsageError(f"cannot reach {url}: {cause}") from None
    except (aiohttp.ClientError, OSError) as error:
        raise UsageError(f"cannot reach {url}: {str(error) or 'no answer in time'}") from None


async def served_by(session: aiohttp.ClientSession, url: str) -> Served:
    return read_models((await ask(session, url, "/v1/models"))[1])


async def _calibrate(
    session: aiohttp.ClientSession, url: str, dialect: Dialect, encode: Encode | None
) -> Dialect:
    """Two lengths give the template's tokens and the tokens per word, with no tokenizer on our side."""

    async def count(words: int) -> int | None:
        call = PromptWriter(secrets.token_hex(8), encode).call(Request(*listed([(0, words)]), 1), dialect)
        (response, body), reply = await ask(session, url, call.path, call.body), Reply()
        if 300 <= response.status < 500 and response.status != 429:
            raise _Rejected(f"HTTP {response.status} {body.decode(errors='replace')[:300]!r}")
        (reply.feed_whole if response.content_type == "application/json" else reply.feed)(body + b"\n")
        return reply.usage.prompt_tokens

    while True:
        try:
            short, long = await count(_SHORT), await count(_LONG)
            break
        except _Rejected:
            if not dialect.stream_usage:
                raise
            dialect = replace(dialect, extended=False, stream_usage=dialect.extended)
    if not short or not long or long <= short:
        return dialect
    per_word = (long - short) / (_LONG - _SHORT)
    return replace(
        dialect, tokens_per_word=per_word, template_tokens=max(0, round(short - _SHORT * per_word))
    )
