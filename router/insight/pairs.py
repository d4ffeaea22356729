"""Two requests side by side: where their prompts part, and how much reuse that loses."""

from typing import Any

import msgspec

from policies.keys import TOKEN_BYTES
from policies.misses.changes import UNKNOWN, Change, find_change
from policies.misses.overlap import CLOSING, compare
from policies.misses.report import describe
from replica.command.errors import suggest
from router.apis.base import Api
from router.apis.routes import ROUTES
from router.prompts.call import Call

_WORK = 64 << 20
# The first of these fields that a body has tells its API.
_TELLING_FIELDS = {"prompt": "/v1/completions", "input": "/v1/responses", "system": "/v1/messages"}


def api_of(body: bytes, path: str | None) -> Api:
    """Raises ValueError."""
    if path is None:
        try:
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"The body is not a JSON object: {error}") from None
        path = next(
            (path for field, path in _TELLING_FIELDS.items() if field in fields), "/v1/chat/completions"
        )
    if path not in ROUTES:
        raise ValueError(f"{path!r} is not an inference path{suggest(path, ROUTES)}")
    return ROUTES[path]


def compare_calls(first: Call, second: Call, block_size: int, *, same_cache: bool) -> dict[str, Any]:
    """What `second` can reuse once `first` has run. `same_cache` is false for two models or adapters.

    Raises ValueError.
    """
    for name, call in (("first", first), ("second", second)):
        if not call.tokens:
            raise ValueError(f"The {name} body has no prompt that can be read.")
    if first.text != second.text:
        name, call = ("first", first) if first.text else ("second", second)
        raise ValueError(f"The {name} body cannot be tokenized ({call.fallback}), though the other can.")
    overlap = compare(second.tokens, first.tokens, _WORK)
    length, shared = len(second.tokens) // TOKEN_BYTES, overlap.parted // TOKEN_BYTES
    lost = overlap.beyond(overlap.parted) // TOKEN_BYTES
    change: Change | None = None
    if not same_cache or first.salt != second.salt:
        change, lost, shared = (
            Change("other_cache", "cache_salt" if same_cache else "model"),
            lost + shared,
            0,
        )
    elif overlap.parted < min(len(first.tokens), len(second.tokens)):
        try:
            earlier, later = (msgspec.json.decode(b"".join(call.body)) for call in (first, second))
            change = find_change(earlier, later, shared)
        except msgspec.DecodeError, RecursionError:
            change = UNKNOWN
        if change.where == "template" and overlap.parted > len(first.tokens) - CLOSING:
            change = Change("reply_opening", "template")
        elif change.kind == "text" and not lost:
            change = change._replace(kind="new_content")
    return {
        "exact_tokens": not second.text and second.exact_length == length,
        "prompt_tokens": [len(first.tokens) // TOKEN_BYTES, length],
        "shared_tokens": shared,
        "block_size": block_size,
        "reusable_tokens": min(shared, max(length - 1, 0)) // block_size * block_size,
        "lost_tokens": lost,
        # The text is the caller's own.
        "change": change and describe(change, shared, show_text=True),
    }
