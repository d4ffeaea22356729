"""A tokenizer's definition as vLLM ends up with it, and the fastest library that agrees with it."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from policies.keys import TOKEN_BYTES
from router.prompts.conversation import Json
from router.prompts.tokens.cuts import Cuts, Cutter
from router.prompts.tokens.encoders import Encoder, load_fast, load_reference

_GPT2_TYPES = (None, "llama", "gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_MOST_IDS = 1 << 22
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PROBES = (
    "Plain words, it's I'M we'LL.\n\nNew  paragraph.\r\n\ttabs\t\t and   spaces   \n \n end ",
    "def f(x):\n    return  12345 + 6.78e-9  # a/b//c\n\n\n{\"key\": [1,  22, 333]} <a b='x'> CamelURL",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002 \u3053\u3093\u306b\u3061\u306f \ud55c\uad6d\uc5b4, "
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u043c\u0438\u0440. \u0645\u0631\u062d\u0628\u0627 "
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 \u0661\u0662\u00b2",
    "cafe\u0301 caf\u00e9 \ufb01 \U0001f469\u200d\U0001f4bb \u00a0\u2003\u2581 \x00\x1b\x7f\x85 " + "=" * 70,
)


class Definition(NamedTuple):
    text: str
    probes: dict[str, bytes]
    """Some texts, with the reference library's ids."""
    cuts: Cuts
    opening: bytes
    closing: bytes
    """With `opening`, the special tokens that are added around a prompt on request."""

    def encoder(self, *, on_loop: bool = False, fast: Encoder | None = None) -> Encoder:
        """`fast` saves loading that again."""
        fast = fast or load_fast(self.text, on_loop)
        return fast if fast and fast.agrees(self.probes) else load_reference(self.text)


def define(
    file: Json, settings: Json, model_type: str | None, on_text: Callable[[str], None] | None = None
) -> Definition:
    """From the contents of tokenizer.json and tokenizer_config.json. `on_text` hears before the slow part."""
    definition = {**file, **_rebuilt_stages(file, settings, model_type), "truncation": None, "padding": None}
    added = {token["content"]: token for token in file.get("added_tokens") or ()}
    for number, token in settings.get("added_tokens_decoder", {}).items():
        flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
        added[token["content"]] = {"id": int(number), "content": token["content"], **flags}
    definition["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    _check_ids(definition)
    text = json.dumps(definition)
    if on_text:
        on_text(text)

    probes = [*_PROBES, *(f"{token}a {token} b\n{token}\n{token}{token}  c" for token in _some(list(added)))]
    reference, cuts = load_reference(text), Cuts.of(definition)
    if not _cuts_hold(cuts, reference, probes):
        cuts = Cuts()
    bare, whole = reference.encode("a", False), reference.encode("a", True)
    start = next(at for at in range(0, len(whole) + 1, TOKEN_BYTES) if whole.startswith(bare, at))
    expected = {probe: reference.encode(probe, False) for probe in probes}
    return Definition(text, expected, cuts, whole[:start], whole[start + len(bare) :])


def _check_ids(definition: Json) -> None:
    """fastokens sizes a table by the largest, and aborts the process if that does not fit."""
    ids = [token["id"] for token in definition["added_tokens"]]
    if isinstance(vocabulary := definition["model"].get("vocab"), dict):
        ids += vocabulary.values()
    if (largest := max(ids, default=0)) >= _MOST_IDS:
        raise ValueError(f"a token has the id {largest}, and the limit is {_MOST_IDS - 1}")


def _rebuilt_stages(file: Json, settings: Json, model_type: str | None) -> Json:
    """transformers 5 keeps only the vocabulary of these families' files, and builds the rest itself.

    SmolLM2's file splits digits before words, for one, and vLLM does not.
    """
    declared = str(settings.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = settings.get("add_prefix_space")
    byte_level = {**_BYTE_LEVEL, "add_prefix_space": bool(prefix_space)}
    with_marks = str(model_type).startswith(("qwen3_5", "qwen4"))
    if with_marks or model_type == "qwen2" or declared == "Qwen2Tokenizer":
        letters, marks = (r"[\p{L}\p{M}]", r"\p{M}") if with_marks else (r"\p{L}", "")
        words = (
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|\p{{N}}"
            rf"| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
        steps = [split, {**byte_level, "use_regex": False}]
        return {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    if declared == "GPT2Tokenizer" and model_type in _GPT2_TYPES:
        return {"normalizer": None, "pre_tokenizer": byte_level}
    if declared == "LlamaTokenizer" and model_type in (None, "llama") and file["model"].get("byte_fallback"):
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        metaspace = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
        return {"normalizer": None, "pre_tokenizer": metaspace}
    return {}


def _some(tokens: list[Any]) -> list[Any]:
    return tokens[:32] + tokens[32:][-32:]


def _cuts_hold(cuts: Cuts, encoder: Encoder, probes: list[str]) -> bool:
    """A second line of defence, for a tokenizer that does something that `Cuts` does not know of."""
    cutter = Cutter(cuts)
    for probe in probes:
        whole = encoder.encode(probe, False)
        for cut in {cutter.late_cut(probe[:end]) for end in range(len(probe))} | cutter.word_ends(probe):
            if cut > 0 and encoder.encode(probe[:cut], False) + encoder.encode(probe[cut:], False) != whole:
                return False
    return True
