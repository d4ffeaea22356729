"""The tokenizer libraries, behind one call that returns packed ids and releases the GIL."""

from array import array
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

from router.prompts.pace import TooHeavyError

type Library = Literal["fastokens", "tokenizers"]


class Encoder(NamedTuple):
    encode: Callable[[str, bool], bytes]
    """Takes the text, and whether to add the special tokens that open and close a prompt."""
    most_chars_on_loop: int
    """What it encodes in a millisecond or two, at worst."""


def load_encoder(library: Library, definition: str, on_loop: bool = False) -> Encoder:
    """`definition` is the text of a tokenizer.json."""
    if library == "fastokens":
        import fastokens

        flat = fastokens.Tokenizer.from_json_str(definition).encode_batch_flat
        reference = cache(lambda: load_encoder("tokenizers", definition))

        def encode(text: str, special: bool) -> bytes:
            try:
                return flat([text], special)[0]  # type: ignore[no-any-return]
            except ValueError:
                # It refuses a byte that the vocabulary lacks, which `tokenizers` skips.
                if on_loop:
                    raise TooHeavyError from None
                return reference().encode(text, special)

        return Encoder(encode, 12_000)

    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):  # 1.x
        one = tokenizer.compile().encode
        return Encoder(lambda text, special: _pack(one(text, add_special_tokens=special).ids), 12_000)
    batch = tokenizer.encode_batch_fast
    return Encoder(lambda text, special: _pack(batch([text], add_special_tokens=special)[0].ids), 1_000)


def _pack(ids: list[int]) -> bytes:
    return array("I", ids).tobytes()
