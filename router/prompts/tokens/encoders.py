"""The tokenizer libraries, behind one call that returns packed ids and releases the GIL."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from router.prompts.pace import TooHeavyError


class Encoder(NamedTuple):
    encode: Callable[[str, bool], bytes]
    """Takes the text, and whether to add the special tokens that open and close a prompt."""
    most_chars_on_loop: int
    """What it encodes in a millisecond or two, at worst."""

    def agrees(self, probes: dict[str, bytes]) -> bool:
        try:
            for text, ids in probes.items():
                with suppress(TooHeavyError):  # it leaves this one to the reference
                    if self.encode(text, False) != ids:
                        return False
        except Exception:
            return False
        return True


def load_fast(definition: str, on_loop: bool) -> Encoder | None:
    """`fastokens`, if it can read this text of a tokenizer.json. It is yet to be checked."""
    import fastokens

    try:
        flat = fastokens.Tokenizer.from_json_str(definition).encode_batch_flat
    except Exception:
        return None
    reference = cache(lambda: load_reference(definition))

    def encode(text: str, special: bool) -> bytes:
        try:
            return flat([text], special)[0]  # type: ignore[no-any-return]
        except ValueError:
            # It refuses a byte that the vocabulary lacks, which `tokenizers` skips.
            if on_loop:
                raise TooHeavyError from None
            return reference().encode(text, special)

    return Encoder(encode, 12_000)


def load_reference(definition: str) -> Encoder:
    """`tokenizers`, which is what vLLM runs."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):  # 1.x
        one = tokenizer.compile().encode
        return Encoder(lambda text, special: _pack(one(text, add_special_tokens=special).ids), 12_000)
    batch = tokenizer.encode_batch_fast
    return Encoder(lambda text, special: _pack(batch([text], add_special_tokens=special)[0].ids), 1_000)


def _pack(ids: list[int]) -> bytes:
    return array("I", ids).tobytes()
