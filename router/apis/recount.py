"""Corrects a reply's usage where the router had part of the prompt computed just ahead of the request."""

import re

_READ = (b"cached_tokens", b"cache_read_input_tokens")
_WRITTEN = (b"created_cache_tokens", b"cache_write_tokens", b"cache_creation_input_tokens")


def as_computed(reply: bytes, tokens: int) -> bytes:
    """The reply or event, with so many of its cached tokens counted as computed for it."""
    # Quotes in generated text are escaped, and a tool call's own fields come before the usage.
    before, key, usage = reply.rpartition(b'"usage"')
    usage, _ = _add(usage, _READ, -tokens)
    usage, found = _add(usage, _WRITTEN, tokens)
    if not found and b'"cache_read_input_tokens"' in usage:  # Messages' counts must add up to the prompt
        usage, _ = _add(usage, (b"input_tokens",), tokens)
    return before + key + usage


def _add(usage: bytes, names: tuple[bytes, ...], tokens: int) -> tuple[bytes, int]:
    pattern = rb'("(?:%b)":\s*)(\d{1,10})' % b"|".join(names)
    return re.subn(pattern, lambda field: b"%b%d" % (field[1], int(field[2]) + tokens), usage, count=1)
