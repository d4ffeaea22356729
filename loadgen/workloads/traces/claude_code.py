"""Claude Code recordings: one session a line, with ids for whole blocks that hold within the session."""

from collections.abc import Iterator

import msgspec
import numpy as np

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import from_blocks, joined, listed, piece_id
from loadgen.workloads.traces.base import PositiveTokens, Recording, Settings, Time, Tokens, Trace
from loadgen.workloads.traces.rows import Row

_RAMP_SECS = 60.0
_IDS = msgspec.json.Decoder(list[int], strict=False)


class _Entry(msgspec.Struct):
    t: Time
    prompt: Tokens | None = msgspec.field(name="in", default=None)
    out: Tokens | None = None
    # Ids are nearly all of the file, so they are parsed only for the requests that are played.
    hash_ids: msgspec.Raw = msgspec.Raw()
    api_time: Time | None = None
    think_time: Time | None = None
    requests: list[_Entry] | None = None
    """Those of a sub-agent, on a clock of their own."""


class _Session(msgspec.Struct):
    requests: list[_Entry]
    block_size: PositiveTokens = 64
    hash_id_scope: str = "local"


def read(first: Row, rows: Iterator[Row], settings: Settings) -> Trace:
    return Trace((_recording(row, n, settings) for n, row in enumerate(rows)), timed=False, ramp=_RAMP_SECS)


def _flattened(entries: list[_Entry], field: str = "") -> Iterator[tuple[str, _Entry, float]]:
    """Each request with its place in the row and the pause before it. Sub-agents run where they start."""
    ended = None
    for index, entry in sorted(enumerate(entries), key=lambda pair: pair[1].t):
        place = f"{field}requests[{index}]."
        if entry.requests is not None:
            yield from _flattened(entry.requests, place)
            continue
        gap = 0.0 if ended is None else entry.t - ended
        yield place, entry, max(0.0, gap if entry.think_time is None else entry.think_time)
        ended = entry.t + (entry.api_time or 0)


def _recording(row: Row, number: int, settings: Settings) -> Recording:
    session, requests = row.decode(_Session), []
    block = session.block_size
    scope = np.uint64(piece_id("session", number if session.hash_id_scope == "local" else None))
    for place, entry, pause in _flattened(session.requests):
        if entry.prompt is None or entry.out is None:
            raise row.error(f"{place}{'in' if entry.prompt is None else 'out'} is missing")
        if not 0 < entry.prompt <= settings.longest:
            continue
        try:
            ids = np.array(_IDS.decode(entry.hash_ids), np.int64).view(np.uint64)
        except msgspec.DecodeError, OverflowError:
            raise row.error(f"{place}hash_ids: expected a list of whole numbers") from None
        if len(ids) > -(-entry.prompt // block):
            raise row.error(f"{place}hash_ids: {len(ids)} blocks of {block} exceed {entry.prompt} tokens")
        common = min(entry.prompt, settings.common_prefix // block * block)
        rest = ids[-(-common // block) :] + scope
        own = from_blocks(rest, block, entry.prompt - common, piece_id("tail", number, place))
        pieces = joined(listed([(piece_id("common"), common)]), own)
        requests.append(Request(*pieces, max(1, entry.out), pause))
    return Recording(requests, common=int(settings.common_prefix >= block))
