"""Decodes a long chat without scanning the messages that an earlier body had too.

A run is the bytes of some whole messages and the commas between them. The runs that a body's list seems to
start with, byte for byte, are swapped for one secret string before decoding. If that string comes out as the
list's first item, then the runs stood exactly there, and they are valid since they were decoded before.
If anything else comes out, the body is decoded whole.
"""

import re
import secrets
from contextlib import suppress

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from router.apis.base import Api
from router.apis.fields import Fields
from router.prompts.cache import Cache, Value
from router.prompts.items import MOST_ITEMS_ON_LOOP, MOST_LISTED_ON_LOOP, Run
from router.prompts.pace import Pace

RUN_BYTES = 1 << 13
"""The least that a run holds. Those far into a chat hold more, so that a long one has few."""

_SAMPLE_BYTES = 512
_MOST_GUESSES = 8
_UNCOUNTED_BYTES, _MOST_SKIPPED_ON_LOOP = 1 << 20, 175_000
_STAND_IN = Raw(b'"%s"' % secrets.token_hex(16).encode())
_SEED = secrets.randbits(60)
_OPENING = re.compile(rb"[ \t\n\r]*:[ \t\n\r]*\[[ \t\n\r]*").match
_COMMA = re.compile(rb"[ \t\n\r]*,[ \t\n\r]*").match


def decode(api: Api, data: bytes, cache: Cache[Value], group: str | None, pace: Pace) -> Fields:
    """As `api.decode`, except that a `Run` may stand for several messages. Each `group` has its own."""
    if len(data) < 2 * RUN_BYTES:
        return api.decode(data)
    if (name := api.fields.turns) is None or (start := _list_start(data, name)) < 0:
        return _decode(api, data, pace)
    seed = abs(hash((_SEED, group)))
    runs: list[Run] = []
    at = end = start
    while (entry := cache.get(_key(data, _reach(start, at), seed))) and data.startswith(entry.value, at):
        entry.used = True
        runs.append(entry.value)
        at = end = at + len(entry.value)
        if not (comma := _COMMA(data, end)):
            break
        at = comma.end()

    fields = _decode_around(api, name, data, start, end, pace) if runs else None
    if fields is None:
        fields, runs, at = _decode(api, data, pace), [], start
    rest = getattr(fields, name)
    if isinstance(rest, list) and len(rest) <= MOST_ITEMS_ON_LOOP and not fields.cache_salt:
        # Only from its second turn on, so that a prompt that never returns costs no copy.
        if runs or cache.get(seen := (*_key(data, _reach(start, start), seed), "seen")):
            _learn(data, start, at, rest, cache, seed)
        else:
            cache.put(seen, Value(None), 0)
    if runs:
        setattr(fields, name, runs + rest)
    return fields


def _decode(api: Api, data: bytes, pace: Pace) -> Fields:
    """A decoder cannot pause, and its time goes by values, not bytes. Only a chat's are made objects."""
    if len(data) > 2 * MOST_LISTED_ON_LOOP:
        if api.fields.turns:
            pace.limit(data.count(b","), MOST_LISTED_ON_LOOP)
        elif len(data) > _UNCOUNTED_BYTES:
            pace.limit(data.count(b","), _MOST_SKIPPED_ON_LOOP)
    return api.decode(data)


def _list_start(data: bytes, name: str) -> int:
    """A guess at where the first message begins, or -1."""
    key, at = b'"%s"' % name.encode(), -1
    for _ in range(_MOST_GUESSES):
        if (at := data.find(key, at + 1)) < 0:
            break
        if opening := _OPENING(data, at + len(key)):
            return opening.end()
    return -1


def _reach(first: int, at: int) -> int:
    """How far a run that begins at `at` must go, in a list that begins at `first`."""
    return at + (RUN_BYTES if at - first < 8 * RUN_BYTES else 4 * RUN_BYTES)


def _key(data: bytes, reach: int, seed: int) -> tuple[int]:
    """Of the run that has this reach. A tuple, unlike the cache's other keys."""
    return (xxh3_64_intdigest(data[reach - _SAMPLE_BYTES : reach], seed),)


def _decode_around(api: Api, name: str, data: bytes, start: int, end: int, pace: Pace) -> Fields | None:
    view = memoryview(data)
    with suppress(msgspec.DecodeError, ValueError):
        fields = _decode(api, b"".join((view[:start], _STAND_IN, view[end:])), pace)
        if (turns := getattr(fields, name)) and turns[0] == _STAND_IN:
            del turns[0]
            return fields
    return None


def _learn(data: bytes, first: int, start: int, turns: list[Raw], cache: Cache[Value], seed: int) -> None:
    """Cuts runs from `turns`, if they do stand at `start`. The last one is left out: it often changes."""
    at, reach = start, _reach(first, start)
    if start + sum(map(len, turns[:-1])) < reach:
        return
    for turn in turns[:-1]:
        end = at + len(turn)
        if not (data.startswith(turn, at) and (comma := _COMMA(data, end))):
            return
        at = comma.end()
        if end >= reach:
            cache.put(_key(data, reach, seed), Value(Run(memoryview(data)[start:end])), end - start)
            start, reach = at, _reach(first, at)
