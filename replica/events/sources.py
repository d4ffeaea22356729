"""Where an engine's cache events come from: named by a flag, or asked of the engine."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from pydantic import AfterValidator

from replica.command.urls import is_loopback, server_url

if TYPE_CHECKING:
    import httpx

_TCP = re.compile(r"tcp://(?P<host>\[[0-9A-Fa-f:.]+\]|[\w.-]+|\*|::):(?P<port>[0-9]{1,5})", re.ASCII)
_WILDCARDS = ("*", "::", "[::]")
_STARTED = re.compile(rb"\nprocess_start_time_seconds(?:\{.*\})? +([0-9]+(?:\.[0-9]*)?(?:[eE]\+?[0-9]+)?)")
TIMEOUT_SECS = 5.0
_MAX_RANKS = 1024


@dataclass(frozen=True, slots=True)
class EventSource:
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""
    listens: bool = field(default=False, compare=False)
    """The engine is known to bind `endpoint`. Otherwise it may be waiting for a subscriber to."""


class NamedSource(NamedTuple):
    url: str
    endpoints: list[str]


def endpoint(text: str) -> str:
    """A ZMQ address, as written in an engine's `--kv-events-config`."""
    text = text.strip()
    if text.startswith("ipc://") and len(text) > len("ipc://"):
        return text
    if (tcp := _TCP.fullmatch(text)) and 0 < int(tcp["port"]) < 65536:
        return text
    raise ValueError(f"{text!r} is not an event endpoint; write it like tcp://10.0.0.5:5557 or ipc:///path")


def named_source(text: str) -> NamedSource:
    """Reads `URL=ENDPOINT[,ENDPOINT...]`: one endpoint for each rank, or only rank 0's."""
    url, equals, endpoints = text.partition("=")
    if not equals:
        raise ValueError("write it as URL=ENDPOINT, like http://10.0.0.5:8000=tcp://10.0.0.5:5557")
    return NamedSource(server_url(url), [endpoint(each) for each in endpoints.split(",")])


def _one_spelling(text: str) -> str:
    url, endpoints = named_source(text)
    return f"{url}={','.join(endpoints)}"


Endpoint = Annotated[str, AfterValidator(endpoint)]
SourceFlag = Annotated[str, AfterValidator(_one_spelling)]


def _add_to_port(address: str, rank: int) -> str:
    tcp = _TCP.fullmatch(address)
    if tcp is None:
        raise ValueError(f"{address} cannot serve rank {rank}; name one endpoint for each rank")
    return f"tcp://{tcp['host']}:{int(tcp['port']) + rank}"


def from_flags(
    url: str, endpoints: list[str], replay_endpoints: list[str], rank: int | None = 0, topic: str = ""
) -> EventSource:
    """A rank's source, from lists that hold one endpoint for each rank or only rank 0's."""
    index = rank or 0

    def pick(addresses: list[str]) -> str:
        address = addresses[index] if index < len(addresses) else _add_to_port(addresses[0], index)
        return _on_host(address, url, loopback_too=False)

    replay = pick(replay_endpoints) if replay_endpoints else None
    return EventSource(pick(endpoints), replay, topic, listens=_is_wildcard(endpoints[0]))


class _VllmRank(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""
    publisher: str | None = "zmq"


class _SglangEvents(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    topic: str = ""
    publisher: str = "zmq"
    dp_size: Annotated[int, msgspec.Meta(ge=1, le=_MAX_RANKS)] = 1

    def rank(self, rank: int) -> _VllmRank:
        host, replay = f"tcp://{self.endpoint_host}", self.replay_endpoint_port_base
        replay_endpoint = f"{host}:{replay + rank}" if replay else None
        events = f"{host}:{self.endpoint_port_base + rank}"
        return _VllmRank(events, replay_endpoint, self.topic, self.publisher)


class _SglangInfo(msgspec.Struct):
    kv_events: _SglangEvents | None = None


async def discover(client: httpx.AsyncClient, url: str) -> dict[int, EventSource]:
    """The sources that the server at `url` names, by rank. Raises `httpx.HTTPError` if it does not answer."""

    async def get(path: str) -> bytes:
        reply = await client.get(url + path, timeout=TIMEOUT_SECS)
        return reply.content if reply.is_success else b""

    return await discover_with(get, url)


async def discover_with(get: Callable[[str], Awaitable[bytes]], url: str) -> dict[int, EventSource]:
    """`get` gives the body of a path's reply, or nothing if that is an error."""
    ranks: dict[int, _VllmRank] | None = _read(await get("/kv_event_sources"), dict[int, _VllmRank])
    if ranks is None:
        info: _SglangInfo | None = _read(await get("/server_info"), _SglangInfo)
        events = info.kv_events if info else None
        ranks = {rank: events.rank(rank) for rank in range(events.dp_size)} if events else {}
    sources = {}
    for rank, config in sorted(ranks.items())[:_MAX_RANKS]:
        if config.publisher == "zmq" and (address := _from_here(config.endpoint, url)):
            replay = _from_here(config.replay_endpoint or "", url)
            sources[rank] = EventSource(address, replay, config.topic, _is_wildcard(config.endpoint))
    return sources


def started_at(metrics: bytes) -> float | None:
    """When the process that gave these metrics started, if they say. It differs for each boot."""
    found = _STARTED.search(b"\n" + metrics)
    return float(found[1]) if found else None


async def boot_time(client: httpx.AsyncClient, url: str) -> float | None:
    """When the server's process started, if it answers and says."""
    import httpx

    try:
        reply = await client.get(f"{url}/metrics", timeout=TIMEOUT_SECS, follow_redirects=False)
    except httpx.HTTPError:
        return None
    return started_at(reply.content)


def _read(body: bytes, shape: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=shape)
    except ValueError, msgspec.DecodeError, RecursionError:
        return None


def _from_here(address: str, url: str) -> str | None:
    """An address from the engine's own config, as this machine reaches it."""
    try:
        address = endpoint(address)
        if address.startswith("ipc://"):
            return address if Path(address.removeprefix("ipc://")).is_socket() else None
    except ValueError, OSError:
        return None
    return _on_host(address, url, loopback_too=True)


def _on_host(address: str, url: str, *, loopback_too: bool) -> str:
    tcp, server = _TCP.fullmatch(address), urlsplit(url).hostname or ""
    if tcp is None:
        return address
    host = "127.0.0.1" if tcp["host"] == "localhost" else tcp["host"]
    remote_loopback = loopback_too and is_loopback(host.strip("[]")) and not is_loopback(server)
    if host in (*_WILDCARDS, "0.0.0.0") or remote_loopback:
        host = f"[{server}]" if ":" in server else server
    return f"tcp://{host}:{tcp['port']}"


def _is_wildcard(address: str) -> bool:
    tcp = _TCP.fullmatch(address)
    return tcp is not None and tcp["host"] in _WILDCARDS
