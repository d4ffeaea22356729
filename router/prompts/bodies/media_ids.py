"""Keeps tenants' media apart. vLLM caches an image under the `uuid` that a client gives it, with no salt."""

import hmac
import json
import re
from typing import Any

from router.prompts.bodies.members import join, scan
from router.prompts.pace import Pace

_KEY = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"\s*:')
_LISTS_OF_PARTS = ("content", "content_parts", "output")
_MOST_BYTES_ON_LOOP = 1 << 16


def salt_media_ids(data: bytes, salt: str, pace: Pace) -> bytes:
    """`data` itself unless a content part has an id. Only the members that hold one are written anew."""
    if not (b'uuid"' in data or b"\\u007" in data or b"\\u006" in data) or not _KEY.search(data):
        return data
    pace.limit(len(data), _MOST_BYTES_ON_LOOP)
    members, changed = [], False
    for key, value in scan(data):
        if _KEY.search(value) and _salt_parts(key, decoded := json.loads(value), salt):
            value, changed = json.dumps(decoded).encode(), True
        members.append((key, value))
    return join(members) if changed else data


def _salt_parts(key: str, value: Any, salt: str) -> bool:
    """Whether it changed anything. A tool's schema and a call's `input` are the client's own data."""
    if key == "tools" or (key == "input" and isinstance(value, dict)):
        return False
    if isinstance(value, dict):
        return any([_salt_parts(inner_key, inner, salt) for inner_key, inner in value.items()])  # noqa: C419
    changed = False
    for item in value if isinstance(value, list) else ():
        if key in _LISTS_OF_PARTS and isinstance(item, dict) and item.get("uuid") is not None:
            item["uuid"] = hmac.digest(salt.encode(), json.dumps(item["uuid"]).encode(), "sha256")[:16].hex()
            changed = True
        changed |= _salt_parts("", item, salt)
    return changed
