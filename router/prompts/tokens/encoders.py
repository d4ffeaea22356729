"""The tokenizer libraries, behind one call that returns packed ids and releases the GIL."""

from array import array
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

Library: TypeAlias = Literal["fastokens", "tokenizers"]


class Encoder(NamedTuple):
    encode: Callable[[str, bool], bytes]
    """Takes the text, and whether to add the special tokens that open and close a prompt."""
    most_chars_on_loop: int
    """What it encodes in a millisecond or two, at worst."""


def load_encoder(library: Library, definition: str) -> Encoder:
    """`definition` is the text of a tokenizer.json."""
    if library == "fastokens":
        import fastokens

        flat = fastokens.Tokenizer.from_json_str(definition).encode_batch_flat
        return Encoder(lambda text, special: flat([text], special)[0], 12_000)

    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):  # 1.x
        one = tokenizer.compile().encode
        return Encoder(lambda text, special: _pack(one(text, add_special_tokens=special).ids), 12_000)
    batch = tokenizer.encode_batch_fast
    return Encoder(lambda text, special: _pack(batch([text], add_special_tokens=special)[0].ids), 1_000)


def _pack(ids: list[int]) -> bytes:
    return array("I", ids).tobytes()
