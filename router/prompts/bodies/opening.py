"""Opens a body: expands it, reads its top-level fields and decides on our edits."""

import hmac
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import UNSET

from router.apis.base import Api
from router.apis.fields import Fields
from router.prompts.bodies import compression, runs, unsafe
from router.prompts.bodies.forms import read_form
from router.prompts.bodies.media_ids import salt_media_ids
from router.prompts.bodies.members import edit, join, scan
from router.prompts.cache import Cache, Value
from router.prompts.call import Salting, UnsafeBodyError
from router.prompts.pace import Pace

_MOST_SCANNED_ON_LOOP = 1 << 16
_MOST_SCANNED_MEMBERS, _MOST_EDITED_MEMBERS = 1024, 16_384  # on the loop; each has a colon
_PIECE_BYTES = 1 << 20


class Splice(NamedTuple):
    """An edited body: the start of the client's, then `tail`. Adding a salt thus copies next to nothing."""

    keep: int
    tail: bytes

    def apply(self, body: list[bytes]) -> list[bytes]:
        pieces, left = [], self.keep
        for piece in body:
            if len(piece) > left:
                starts = range(0, left, _PIECE_BYTES)
                pieces += [piece[start : min(start + _PIECE_BYTES, left)] for start in starts]
                break
            pieces.append(piece)
            left -= len(piece)
        return [*pieces, self.tail]


class Opened(msgspec.Struct, gc=False):
    fields: Fields | None
    """None if the body is nothing that we can read."""
    splice: Splice | None = None
    faithful: bool = True
    """False if a field had to be altered before we could read it."""


def open_body(
    api: Api,
    data: bytes,
    headers: Mapping[bytes, bytes],
    salting: Salting | None,
    max_bytes: int,
    cache: Cache[Value],
    pace: Pace,
) -> Opened:
    original = data
    if encoding := headers.get(b"content-encoding"):
        data = compression.expand(data, encoding, max_bytes, pace) or data
    faithful = True
    try:
        if api.upload:
            form = read_form(data, headers.get(b"content-type", b""), pace)
            fields, data = (
                (None, data) if form is None else (api.fields.of_form(form.values), form.edited or data)
            )
        else:
            try:
                fields = runs.decode(api, data, cache, salting.group if salting else None, pace)
            except msgspec.DecodeError, ValueError:
                pace.limit(len(data), _MOST_SCANNED_ON_LOOP)
                pace.limit(data.count(b":"), _MOST_SCANNED_MEMBERS)
                fields, data, faithful = _open_odd_json(api, data, salting is not None)
        if salting is not None and api.salt_fields:
            return Opened(fields, _salt(api, fields, data, original, salting, pace), faithful)
    except RecursionError:
        # An engine with a deeper stack would read it, unsafe options and all.
        raise UnsafeBodyError(400, "The request body is nested too deeply.") from None
    except ValueError:  # an edit reads more strictly than the decoder, which skips what it does not need
        raise UnsafeBodyError(400, "The request body is not valid JSON.") from None
    return Opened(fields, None if data is original else Splice(0, data), faithful)


def _open_odd_json(api: Api, data: bytes, will_salt: bool) -> tuple[Fields | None, bytes, bool]:
    """For a body with an unsafe option, a field of the wrong type, or JSON that only Python reads."""
    try:
        given = scan(data)
    except ValueError:
        return None, data, True
    members = unsafe.strip(given)
    if members != given or (will_salt and api.salt_fields):
        data = join(members)
    readable, faithful = [], True
    for key, value in dict(members).items():
        if key not in api.fields.__struct_fields__:
            continue
        if not _fits(api, key, value):
            if key == "cache_salt" and will_salt:
                raise UnsafeBodyError(400, "`cache_salt` must be a string.")
            with suppress(ValueError):
                plain = json.loads(value, parse_constant=lambda _: None)
                value = json.dumps(plain, ensure_ascii=False).encode(errors="replace")
            if not _fits(api, key, value):
                continue
            faithful = False
        readable.append((key, value))
    return api.decode(join(readable)), data, faithful


def _fits(api: Api, key: str, value: bytes) -> bool:
    try:
        api.decode(join([(key, value)]))
    except msgspec.DecodeError, ValueError:
        return False
    return True


def _salt(
    api: Api, fields: Fields | None, data: bytes, original: bytes, salting: Salting, pace: Pace
) -> Splice:
    if fields is None:
        raise UnsafeBodyError(400, "The request body is not a JSON object.")
    message = msgspec.msgpack.encode((salting.group, fields.cache_salt or None))
    salt = hmac.digest(salting.secret, message, "sha256")[:16].hex()
    had_none = fields.cache_salt is UNSET
    fields.cache_salt = salt
    data = salt_media_ids(data, salt, pace)
    # Appending needs a member to follow, and a model's name shows that there is one.
    if had_none and data is original and fields.model is not None and api.salt_fields == ("cache_salt",):
        return Splice(data.rindex(b"}"), b',"cache_salt":"%s"}' % salt.encode())
    pace.limit(data.count(b":"), _MOST_EDITED_MEMBERS)
    return Splice(0, edit([data], dict.fromkeys(api.salt_fields, salt))[0])
