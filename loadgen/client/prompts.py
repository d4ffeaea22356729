"""Turns a request's pieces into a body with the stated length and sharing."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import Encode, piece_id, scaled

type Form = Literal["chat", "text", "ids"]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# So common that each is one token in any vocabulary that covers English; and, with its space, four bytes,
# which is what a router or server with no tokenizer takes for one token.
WORDS = (  # noqa: SIM905
    "the and for are but not you all any can had her was one our out day get has him his how man new now old "
    "see two way who boy did its let put say she too use may own off end far few got big set try ask run why "
    "key yet air car job law war top red low age art"
).split()
_PLAIN_IDS = range(1000, 9192)
"""Above the special tokens that some vocabularies start with, and within the smallest."""
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


class Call(NamedTuple):
    path: str
    body: bytes


@dataclass(frozen=True)
class Dialect:
    """What a server accepts, and how it counts."""

    model: str
    form: Form = "chat"
    models: frozenset[str] = frozenset()
    extended: bool = True
    """It takes vLLM's `ignore_eos` and `cache_salt`."""
    stream_usage: bool = True
    template_tokens: int = 0
    tokens_per_word: float = 1.0
    extra: dict[str, Any] = field(default_factory=dict)


class PromptWriter:
    def __init__(self, salt: str, encode: Encode | None = None) -> None:
        """Prompts of different salts share nothing, so a new salt finds every cache cold."""
        self._salt = salt
        self._seed = np.uint64(piece_id("salt", salt))
        encoded = {f" {word}": encode(f" {word}") if encode else () for word in WORDS}
        single = {word: ids[0] for word, ids in encoded.items() if len(ids) == 1}
        enough = len(single) >= len(WORDS) // 4
        self._words = np.array(list(single if enough else encoded), "S4")
        self._ids = np.array(list(single.values()) if enough else _PLAIN_IDS)

    def call(self, request: Request, dialect: Dialect) -> Call:
        body = self._recorded(request.body, dialect) if request.body else self._made_up(request, dialect)
        if not (body.get("max_tokens") or body.get("max_completion_tokens")):
            body["max_tokens"] = request.output_tokens
        if not dialect.extended:
            body.pop("ignore_eos", None)
        body["stream"] = request.streamed
        body.pop("stream_options", None)
        if request.streamed and dialect.stream_usage:
            body["stream_options"] = {"include_usage": True}
        return Call(CHAT if "messages" in body else COMPLETIONS, msgspec.json.encode(body | dialect.extra))

    def _recorded(self, recorded: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
        body = dict(recorded)
        if str(body.get("model")) not in dialect.models:
            body["model"] = dialect.model
        if dialect.extended:
            body["cache_salt"] = f"{body.get('cache_salt') or ''}{self._salt}"
        return body

    def _made_up(self, request: Request, dialect: Dialect) -> dict[str, Any]:
        noise = self._noise(scaled(request, 1 / dialect.tokens_per_word))
        # The template's tokens take the place of the prompt's first, so that what is shared still ends
        # where it should. Prompts that differed there must go on differing.
        cut = min(round(dialect.template_tokens / dialect.tokens_per_word), len(noise) - 1)
        noise = _mixed(noise[cut:] ^ np.uint64(xxh3_64_intdigest(noise[:cut].tobytes()))) >> np.uint64(33)
        body: dict[str, Any] = {"model": dialect.model, "ignore_eos": True}
        if dialect.form == "ids":
            return body | {"prompt": self._ids[noise % len(self._ids)].tolist()}
        text = self._words[noise % len(self._words)].tobytes().decode()
        if dialect.form == "text":
            return body | {"prompt": text}
        return body | {"messages": [{"role": "user", "content": text}]}

    def _noise(self, request: Request) -> NDArray[np.uint64]:
        """A number for each token that depends only on its piece and its place there."""
        tokens = request.piece_tokens
        starts = (np.cumsum(tokens) - tokens).astype(np.uint64)
        bases = np.repeat(_mixed(request.piece_ids ^ self._seed) - starts * _STRIDE, tokens)
        bases += np.arange(len(bases), dtype=np.uint64) * _STRIDE
        return bases


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
