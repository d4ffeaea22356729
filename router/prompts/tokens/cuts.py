"""Cuts: places where text can be tokenized in two halves with the same ids, whatever comes before and after.

There are two kinds, both derived from the tokenizer's definition.

Before an added token. Added tokens are split off first, and the text between them is handled apart. The
right half then starts with the token, so that a prefix space or stripping after it acts as in the whole.

Between a letter and a space, line end, comma or full stop. No word of a byte-level tokenizer spans that, if
its pattern is made only of the alternatives below.
"""

import re
from typing import Any, NamedTuple

_LETTERS = "A-Za-z\u0410-\u044f\u0621-\u063a\u3041-\u3096\u4e00-\u9fa5\uac00-\ud7a3"
_SEPARATORS = " \n,.\uff0c\u3002"
_CONTRACTIONS = re.compile(r"\(\?i:(?:'[a-z]{1,2}\|?)+\)\??")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = {
    *("", "'s", "'t", "'re", "'ve", "'m", "'ll", "'d"),
    *(r" ?\p{L}+", _LEAD + r"\p{L}+", _LEAD + r"[\p{L}\p{M}]+"),
    *(f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"),
    *(r"\p{N}", r"\p{N}{1,3}", r" ?\p{N}+"),
    *(
        rf" ?[^\s\p{{L}}{marks}\p{{N}}]+{end}"
        for marks in ("", r"\p{M}")
        for end in ("", r"[\r\n]*", r"[\r\n/]*")
    ),
    *(r"\s*[\r\n]+", r"\s*[\r\n]", r"\s+(?!\S)", r"\s+"),
}
_NEAR_END = 192
_MOST_TRIES = 24


class Cuts(NamedTuple):
    tokens: frozenset[str] = frozenset()
    """The added tokens that a cut may come before."""
    separators: str = ""

    @classmethod
    def of(cls, definition: dict[str, Any]) -> Cuts:
        added = definition.get("added_tokens") or []
        if any(
            token.get("single_word") for token in added
        ):  # whether these match depends on their neighbours
            return cls()
        normalizers = _steps(definition.get("normalizer"), "normalizers")
        return cls(_safe_tokens(added, bool(normalizers)), _safe_separators(definition, added, normalizers))


class Cutter:
    def __init__(self, cuts: Cuts) -> None:
        self._tokens = cuts.tokens
        self._leads = sorted({token[0] for token in cuts.tokens})
        self._lengths: dict[str, list[int]] = {}
        for start, length in sorted({(token[:2], len(token)) for token in cuts.tokens}):
            self._lengths.setdefault(start, []).append(length)
        separator = f"[{re.escape(cuts.separators)}]" if cuts.separators else "(?!)"
        self._word_end = re.compile(f"{separator}(?<=[{_LETTERS}].)", re.DOTALL)

    def word_ends(self, text: str) -> set[int]:
        return {found.start() for found in self._word_end.finditer(text)}

    def late_cut(self, text: str) -> int:
        """A cut near the end of `text`, or else an earlier one, or -1."""
        size = len(text)
        cut = -1
        for lead in self._leads:
            at = size
            for _ in range(_MOST_TRIES):
                at = text.rfind(lead, cut + 1, at)
                if at < 0:
                    break
                for length in self._lengths.get(text[at : at + 2], ()):
                    if text[at : at + length] in self._tokens:
                        cut = at
                        break
        if size - cut > _NEAR_END and (found := self._word_end.search(text, size - _NEAR_END)):
            return found.start()
        return cut


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return (
        [step for inner in stage[key] for step in _steps(inner, key)]
        if stage["type"] == "Sequence"
        else [stage]
    )


def _safe_tokens(added: list[dict[str, Any]], normalizes: bool) -> frozenset[str]:
    contents = [token["content"] for token in added if token["content"]]
    insides = "\0".join(content[1:] for content in contents)
    endings = {content[-1] for content in contents if len(content) > 1}
    stripping = [token["content"] for token in added if token.get("lstrip")]
    matched_first = {token["content"][:2] for token in added if not token.get("normalized")}
    first_leads = {start[:1] for start in matched_first}

    def is_safe(token: dict[str, Any]) -> bool:
        content = token["content"]
        if len(content) < 2 or content[0].isspace():
            return False
        if any(other.startswith(content) for other in stripping):  # it would take the spaces to its left
            return False
        if content[:2] in insides or content[0] in endings:  # another token could reach across its start
            return False
        # These are matched in a second pass, so a token of the first could take their place.
        return not token.get("normalized") or not (normalizes or first_leads & set(content[1:]))

    return frozenset(token["content"] for token in added if is_safe(token))


def _safe_separators(definition: dict[str, Any], added: list[dict[str, Any]], normalizers: list[Any]) -> str:
    steps = _steps(definition.get("pre_tokenizer"), "pretokenizers")
    if any(step["type"] != "NFC" for step in normalizers) or not steps:
        return ""
    *splits, last = [step for step in steps if step["type"] != "Digits"] or steps
    if last["type"] != "ByteLevel" or last.get("add_prefix_space"):
        return ""
    if len(splits) + last.get("use_regex", True) != 1 or not all(map(_splits_words, splits)):
        return ""
    if any(token.get("rstrip") and token["content"][-1:].isalpha() for token in added):
        return ""
    contents = "\0".join(token["content"] for token in added)
    return "".join(mark for mark in _SEPARATORS if not re.search(f"[{_LETTERS}]{re.escape(mark)}", contents))


def _splits_words(step: dict[str, Any]) -> bool:
    if step["type"] != "Split" or step["behavior"] != "Isolated" or step.get("invert"):
        return False
    words = set(_CONTRACTIONS.sub("", step["pattern"].get("Regex", "?")).split("|"))
    return words <= _WORDS and any(word.endswith(("L}+", "M}]+")) for word in words)
