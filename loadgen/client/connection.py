"""Sends one request and fills in its result."""

import asyncio
import errno
import re
import resource
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from loadgen.client.prompts import Call
from loadgen.client.reply import Reply
from loadgen.results import REFUSED, Result

TOO_LONG = "over_context"
_TOO_LONG_WORDS = re.compile(rb"context.(length|size|window)|maximum model length|max_model_len")
OUT_OF_SOCKETS = "client_out_of_sockets"
_LONGEST_REPLY = 128 << 20
_LONGEST_RETRY_SECS = 60.0
_KEEP_ALIVE_SECS = 2
"""Well under the 5 s after which vLLM closes an idle connection."""


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """With no cap on connections: a cap would queue requests here and hide the server's overload."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECS),
        headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=_LONGEST_REPLY // 2,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def send(
    session: aiohttp.ClientSession,
    url: str,
    call: Call,
    headers: dict[str, str],
    result: Result,
    now: Callable[[], float],
    timeout: float,
) -> float:
    """Returns how long a refusal asks the client to wait."""
    retry_after = 1.0
    try:
        async with (
            asyncio.timeout(timeout),
            session.post(url + call.path, data=call.body, headers=headers, allow_redirects=False) as response,
        ):
            result.replica = response.headers.get("x-kvroute-replica")
            with suppress(ValueError):
                result.held = float(response.headers.get("x-kvroute-held-ms", 0)) / 1000
            if response.status == 200:
                _count(await _read(response, result, now), result)
            else:
                result.error = REFUSED if response.status == 429 else f"http_{response.status}"
                with suppress(ValueError):
                    retry_after = min(_LONGEST_RETRY_SECS, float(response.headers.get("Retry-After", "")))
                if _TOO_LONG_WORDS.search(await response.read()) and response.status == 400:
                    result.error = TOO_LONG
    except TimeoutError:
        result.error = "timeout"
    except aiohttp.ClientConnectorError as error:
        ours = error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
        result.error = OUT_OF_SOCKETS if ours else "connect"
    except aiohttp.ClientError, OSError:
        result.error = "cut_short"
    result.ended = result.ended or now()
    return max(0.0, retry_after)


async def _read(response: aiohttp.ClientResponse, result: Result, now: Callable[[], float]) -> Reply:
    reply = Reply()
    if response.content_type == "application/json":
        reply.feed_whole(await response.read())
        return reply
    while not reply.outputs and (data := await response.content.readany()):
        reply.feed(data)
    result.first_token = now() if reply.outputs else None
    # Only the first token and the end are timed, so the tokens between are read in one go, which is cheaper.
    if not response.content.exception():
        await response.content.wait_eof()
    result.ended = now()
    reply.feed(response.content.read_nowait() + b"\n")
    return reply


def _count(reply: Reply, result: Result) -> None:
    """The server's own counts replace the workload's, which for real text are estimates."""
    usage = reply.usage
    result.error = reply.error
    result.output_tokens = usage.completion_tokens or reply.outputs
    if usage.prompt_tokens:
        result.ideal_cached_tokens = result.ideal_cached_tokens * usage.prompt_tokens // result.prompt_tokens
        result.prompt_tokens = usage.prompt_tokens
    if usage.prompt_tokens_details:
        result.cached_tokens = usage.prompt_tokens_details.cached_tokens
