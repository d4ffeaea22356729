"""Turns prompts into tokens, and makes up replies that depend on nothing but the tokens so far."""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64, xxh3_64_hexdigest

from loadgen.emulator.body import Body
from loadgen.emulator.errors import ApiError
from policies.keys import TOKEN_BYTES
from replica.command.errors import UsageError
from router.apis.routes import ROUTES
from router.prompts.reader import PromptReader

# With its space, each is four bytes, and one token in most vocabularies.
_WORDS = "the and for you not are all can one out new now way day use may any see own few big red sun sea"
_COMPLETIONS = "/v1/completions"
_MEAN_REPLY = 32


class Word(NamedTuple):
    id: int
    text: str
    packed: bytes


class Language:
    """Without a tokenizer, a token is four bytes of text, read as a number."""

    def __init__(self) -> None:
        self._reader: PromptReader | None = None
        self._words = [_word(f" {word}", f" {word}".encode()) for word in _WORDS.split()]

    async def load(self, tokenizer: str, names: list[str]) -> None:
        self._reader = PromptReader(deadline=60)
        if problem := await self._reader.load(names, tokenizer):
            raise UsageError(f"--tokenizer: {problem}")
        bodies = [{"model": names[0], "prompt": w.text, "add_special_tokens": False} for w in self._words]
        tokens = [await self._exact(_COMPLETIONS, msgspec.json.encode(body)) for body in bodies]
        pairs = zip(self._words, tokens, strict=True)
        self._words = [_word(word.text, ids[-TOKEN_BYTES:]) for word, ids in pairs if ids] or self._words

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    async def prompts(self, path: str, raw: bytes, body: Body) -> list[bytes]:
        """Packed tokens. Only completions can have more than one prompt."""
        if path != _COMPLETIONS:
            turns = body.input if path == "/v1/responses" else body.messages
            if not turns:
                field = "input" if path == "/v1/responses" else "messages"
                raise ApiError(400, f"1 validation error: {field} is required", f"body.{field}")
            return [await self._exact(path, raw) or b"".join(_rendered(body, turns))]
        if not body.prompt:
            raise ApiError(400, "The prompt is missing or empty.", "prompt")
        if isinstance(body.prompt, str):
            return [await self._exact(path, raw) or _padded(body.prompt)]
        batch = [body.prompt] if isinstance(body.prompt[0], int) else body.prompt
        return [await self._of_batch(prompt, body) for prompt in batch]

    def reply(self, prompt: bytes, limit: int, *, may_stop: bool) -> list[Word]:
        """Asked with part of its own reply added to the prompt, it gives the rest."""
        words, so_far = self._words, xxh3_64(prompt)
        reply: list[Word] = []
        while len(reply) < limit:
            digest = so_far.intdigest()
            reply.append(word := words[digest % len(words)])
            so_far.update(word.packed)
            if may_stop and (digest >> 32) % _MEAN_REPLY == 0:
                break
        return reply

    async def _exact(self, path: str, raw: bytes) -> bytes | None:
        if self._reader is None:
            return None
        call = await self._reader.read(ROUTES[path], [raw], {}, None)
        return None if call.text else call.tokens

    async def _of_batch(self, prompt: Any, body: Body) -> bytes:
        if prompt and isinstance(prompt, str):
            alone = msgspec.json.encode({"model": body.model, "prompt": prompt})
            return await self._exact(_COMPLETIONS, alone) or _padded(prompt)
        try:
            if tokens := array("I", prompt).tobytes():
                return tokens
        except TypeError, OverflowError:
            pass
        raise ApiError(400, "Each prompt must be text or token ids, and not empty.", "prompt")


def _word(text: str, packed: bytes) -> Word:
    return Word(int.from_bytes(packed, "little"), text, packed)


def _padded(text: str) -> bytes:
    data = text.encode()
    return data + b"\n" * (-len(data) % TOKEN_BYTES)


def _rendered(body: Body, turns: str | list[dict[str, Any]]) -> Iterator[bytes]:
    """Every turn starts on a token, so a reply that is sent back has the tokens that it was made of."""
    if body.tools:
        yield _padded(msgspec.json.encode(body.tools).decode())
    if system := body.system or body.instructions:
        yield _padded("<system>") + _padded(_text(system))
    for turn in [{"role": "user", "content": turns}] if isinstance(turns, str) else turns:
        yield _padded(f"<{turn.get('role')}>")
        yield _padded(_text(turn.get("content", turn)) + _text(turn.get("tool_calls")))
    if not body.continue_final_message:
        yield _padded("<assistant>")


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return str(content["text"])
    encoded = msgspec.json.encode(content)
    kind = str(content.get("type")) if isinstance(content, dict) else ""
    # Media takes few tokens, however many bytes it has.
    is_media = any(medium in kind for medium in ("image", "audio", "video"))
    return xxh3_64_hexdigest(encoded) if is_media else encoded.decode()
