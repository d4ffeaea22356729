"""Names the first difference between two request bodies that can reach the prompt."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from typing import Any, NamedTuple

from msgspec.json import encode

from policies.misses.overlap import common

_SWITCHES = ("chat_template_kwargs", "reasoning_effort", "reasoning", "thinking")
_CONTENT = ("tools", "documents", "system", "instructions", "messages", "input", "prompt", "text")
_TURNS = ("messages", "input")
_REPLY_PARTS = ("assistant", "reasoning", "function_call")
_REASONING = ("reasoning", "reasoning_content", "thinking")
_UNRENDERED = (
    "cache_control",
    "signature",
    "index",
    "status",
    "id",
    "tool_call_id",
    "tool_use_id",
    "call_id",
)
"""Few templates show the ids of tool calls."""
_VERBATIM = ("parameters", "input_schema", "arguments", "input")
"""Templates print these as the client ordered them."""
_BILLING_LINE = "x-anthropic-billing-header"
_MOST_CHARS_PER_TOKEN = 12
_CONTEXT = 48
_STRIDE = 4096

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./]\d\d?[./]\d{4}|\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?|\d{8}T\d{4,6}"
    rf"|\b1[5-9]\d{{8}}(?:\d{{3}}){{0,3}}(?:\.\d+)?\b|\b{_MONTH} \d\d?\b|\b\d\d? {_MONTH}"
    r"|\b(?:mon|tues|wednes|thurs|fri|satur|sun)day\b",
    re.IGNORECASE,
)
_ID = re.compile(r"(?=[\w-]*\d)[\w-]{6,}|\b[0-9a-f]{8,}\b", re.ASCII)
_NUMBER = re.compile(r"\d[\d.,]*")
_KEY = re.compile(r'"[^"\n]{1,40}"\s*:')


class Change(NamedTuple):
    kind: str
    where: str
    """A top-level field and an index, or `template`. Never the client's own key, which is prompt text."""
    offset: int | None = None
    """In characters, within the text that differs."""
    before: str = ""
    after: str = ""
    """Prompt text from around that place."""


UNKNOWN = Change("unknown", "prompt")


def find_change(earlier: Any, later: Any, parted: int) -> Change:
    """For two decoded bodies whose prompts agree for only `parted` tokens."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return UNKNOWN
    for name in _SWITCHES:
        if (earlier.get(name) or None) != (later.get(name) or None):
            return Change("template_switch", name)
    for name in _CONTENT:
        old, new = earlier.get(name), later.get(name)
        if name in _TURNS or name in ("tools", "documents"):
            old, new = old or [], new or []
        if isinstance(old, list) and isinstance(new, list) and name != "prompt":
            change = _in_list(name, old, new, parted)
        else:
            change = _in_value(name, old, new)
        if change:
            return change
    return _in_template(earlier) if any(name in earlier for name in _TURNS) else UNKNOWN


def find_reply(earlier: Any, later: Any) -> tuple[Change, float]:
    """For a next turn that lost the reply before it: why, and the reply's share of the added text."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return UNKNOWN, 0
    old, new = (body.get("messages") or body.get("input") for body in (earlier, later))
    if not (isinstance(old, list) and isinstance(new, list)):
        return UNKNOWN, 0
    added = new[len(old) :]
    reply = list(takewhile(_is_reply, added))
    change = _in_template({"messages": reply})
    if change.kind == "template":
        change = Change("reply_opening", "template")
    return change, _shown_chars(reply) / (_shown_chars(added) or 1)


def _is_reply(turn: Any) -> bool:
    return isinstance(turn, dict) and (turn.get("role") or turn.get("type")) in _REPLY_PARTS


def _shown_chars(value: Any) -> int:
    if isinstance(value, dict) and value.get("type") not in _REASONING:
        return sum(_shown_chars(inner) for key, inner in value.items() if key not in _REASONING)
    if isinstance(value, list):
        return sum(map(_shown_chars, value))
    return len(value.rpartition("</think>")[2]) if isinstance(value, str) else 0


def _in_list(name: str, old: list[Any], new: list[Any], parted: int) -> Change | None:
    chars = 0
    for index, (one, other) in enumerate(zip(old, new, strict=False)):
        if chars > _MOST_CHARS_PER_TOKEN * (parted + 16):
            return None  # the tokens parted well before here, so the template did it
        where = f"{name}[{index}]"
        if encode(one) != encode(other) and (change := _in_value(where, one, other)):
            if one != other and one in new[index:] and other in old[index:]:
                return Change("reordered_tools" if name == "tools" else "reordered_documents", where)
            if one != other and (one in new[index:] or other in old[index:]):
                return Change(_resized(name), where)
            return change
        if name in _TURNS and isinstance(one, dict) and isinstance(content := one.get("content"), str):
            chars += len(content)
    if len(old) != len(new) and name not in _TURNS:
        return Change(_resized(name), f"{name}[{min(len(old), len(new))}]")
    return None


def _resized(name: str) -> str:
    return "tools_changed" if name == "tools" else "history_edited" if name in _TURNS else "text"


def _in_value(where: str, old: Any, new: Any) -> Change | None:
    return next(_differences(where, old, new, False), None)


def _differences(where: str, old: Any, new: Any, verbatim: bool) -> Iterator[Change]:
    if not verbatim:
        old, new = _plain(old), _plain(new)
    if isinstance(old, str) and isinstance(new, str):
        if old != new:
            yield _in_text(where, old, new)
    elif isinstance(old, dict) and isinstance(new, dict):
        if verbatim and old.keys() == new.keys() and list(old) != list(new):
            yield Change("reordered_keys", where)
        for key in old | new:
            one, other = old.get(key), new.get(key)
            if not verbatim and key in _REASONING and bool(one) != bool(other):
                yield Change("reasoning_removed", where)
            elif verbatim or (key not in _UNRENDERED and (one or other)):
                yield from _differences(where, one, other, verbatim or key in _VERBATIM)
    elif isinstance(old, list) and isinstance(new, list):
        for index, (one, other) in enumerate(zip(old, new, strict=False)):
            if one != other and isinstance(one, dict) and one in new[index:] and other in old[index:]:
                yield Change("reordered_documents", where)
            if one != other and isinstance(one, dict) and one.get("type") == "thinking" and other in old:
                yield Change("reasoning_removed", where)
            yield from _differences(where, one, other, verbatim)
        if len(old) != len(new):
            yield Change("text", where)
    elif old != new:
        yield Change("text", where)


def _plain(value: Any) -> Any:
    """Without what vLLM evens out."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict) and "text" in value[0]:
        value = value[0]["text"]
    return value.partition("\n")[2] if isinstance(value, str) and value.startswith(_BILLING_LINE) else value


def _in_text(where: str, old: str, new: str) -> Change:
    at = next(at for at in count(0, _STRIDE) if old[at : at + _STRIDE] != new[at : at + _STRIDE])
    at += common(old[at : at + _STRIDE].encode("utf-32-le"), new[at : at + _STRIDE].encode("utf-32-le")) // 4
    start = max(at - _CONTEXT, 0)
    before, after = old[start : at + _CONTEXT], new[start : at + _CONTEXT]

    def both(pattern: re.Pattern[str]) -> bool:
        return all(
            any(found.start() <= at - start <= found.end() for found in pattern.finditer(text))
            for text in (before, after)
        )

    one, other = old[at : at + 8 * _CONTEXT], new[at : at + 8 * _CONTEXT]
    bare, other_bare = "".join(one.split())[:_CONTEXT], "".join(other.split())[:_CONTEXT]
    moved = one and other and one[:_CONTEXT] in new[at:] and other[:_CONTEXT] in old[at:]
    if bare == other_bare:
        kind = "whitespace"
    elif both(_KEY) and (moved or _same_json(old, new) or _swapped_keys(old, new, at)):
        kind = "reordered_keys"
    elif moved:
        kind = "reordered_documents"
    else:
        patterns = (("timestamp", _TIME), ("id", _ID), ("number", _NUMBER))
        kind = next((kind for kind, pattern in patterns if both(pattern)), "text")
    return Change(kind, where, at, before, after)


def _same_json(old: str, new: str) -> bool:
    with suppress(ValueError, RecursionError):
        return len(old) == len(new) < 1 << 16 and bool(json.loads(old) == json.loads(new))
    return False


def _swapped_keys(old: str, new: str, at: int) -> bool:
    start = old.rfind('"', 0, at)
    one, other = _KEY.match(old, max(start, 0)), _KEY.match(new, max(start, 0))
    return bool(one and other and one[0] != other[0] and one[0] in new[at:] and other[0] in old[at:])


def _in_template(earlier: dict[str, Any]) -> Change:
    """The bodies agree as far as the prompts part. Reasoning after the last question is the usual cause."""
    turns = earlier.get("messages") or earlier.get("input")
    for turn in turns[::-1] if isinstance(turns, list) else []:
        if not isinstance(turn, dict):
            continue
        content = turn.get("content")
        parts = (
            [part.get("type") for part in content if isinstance(part, dict)] if type(content) is list else []
        )
        if turn.get("role") == "user" and "tool_result" not in parts:
            break
        inline = turn.get("role") == "assistant" and isinstance(content, str) and "</think>" in content
        if inline or "thinking" in parts or turn.get("type") == "reasoning" or any(map(turn.get, _REASONING)):
            return Change("dropped_reasoning", "template")
    return Change("template", "template")
