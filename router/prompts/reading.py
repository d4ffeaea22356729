"""The reading of one request, step by step. The router and its helper process both run this."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from time import monotonic

from policies.keys import TOKEN_BYTES
from router.apis.base import Api
from router.apis.fields import Fields
from router.prompts import media
from router.prompts.bodies.opening import Opened
from router.prompts.call import Call, InexactError, Salting, UnsafeBodyError
from router.prompts.conversation import TEXT, Conversation, Texts
from router.prompts.files import ModelSpec
from router.prompts.items import Items
from router.prompts.models import Caches, Model
from router.prompts.pace import Pace, TooHeavyError, UnfinishedError
from router.prompts.tokens.incremental import Piece

HEADERS = (b"content-encoding", b"content-type", b"x-session-id", b"x-vllm-priority")
"""The only ones that reading looks at."""

_SECRET = secrets.randbits(60)
_RENDERS = range(6)
_MOST_NAME_CHARS = 1024
_MOST_OUTPUT_TOKENS = 1 << 24
_MOST_SEQUENCES = 1 << 14


def begin_call(opened: Opened, body: list[bytes], headers: Mapping[bytes, bytes]) -> Call:
    """All but the tokens."""
    fields, splice = opened.fields, opened.splice
    edited = splice is not None
    if splice is not None:
        body = splice.apply(body)
    if fields is None:
        return Call(body, edited, fallback="unreadable")
    call = Call(body, edited, fields.model, fields.stream or False)
    # The engine will refuse absurd numbers, but until then they count as load.
    if (limit := fields.output_limit()) is not None and 0 <= limit <= _MOST_OUTPUT_TOKENS:
        call.max_tokens = limit
    if 1 < (sequences := fields.sequences()) <= _MOST_SEQUENCES:
        call.sequences = sequences
    if fields.priority is not None and fields.priority.bit_length() < 64:
        call.priority = fields.priority
    if fields.cache_salt:
        call.salt = fields.cache_salt
    if fields.previous_response_id:
        call.previous_response = fields.previous_response_id
    call.may_slice = fields.may_slice()
    named = b"x-session-id" in headers and headers[b"x-session-id"].decode("latin-1")
    if session := fields.session_id or named or fields.prompt_cache_key:
        call.session = session[:_MOST_NAME_CHARS]
    if b"x-vllm-priority" in headers:
        with suppress(ValueError):
            call.priority = int(headers[b"x-vllm-priority"][:18])
    return call


def check_salting(api: Api, salting: Salting, spec: ModelSpec | None) -> None:
    """Refuses a request that would reach the prefix cache without its tenant's salt."""
    if not api.uses_cache or (spec is not None and not spec.caches_prefixes):
        return
    if not api.salt_fields or (salting.engine is not None and salting.engine < api.salted_since):
        raise UnsafeBodyError(
            403, "The engine cannot keep tenants' caches apart on this API, so it is closed."
        )


async def add_tokens(call: Call, opened: Opened, model: Model | None, caches: Caches, pace: Pace) -> bool:
    """Gives `call` the engine's tokens, or else the cause. Raises only TooHeavyError."""
    fields = opened.fields
    if fields is None or not fields.has_tokens:
        return False
    seed = _SECRET if model is None else model.seed
    if call.salt:  # each has caches of its own, or our speed would tell one tenant what another has sent
        seed = abs(hash((seed, call.salt)))
    try:
        if not opened.faithful:
            raise InexactError("unsupported")
        if fields.is_chat:
            pieces, add_special = await _render(fields, model, caches, seed, pace)
            await pace.next_phase()
            call.tokens, call.exact_length = await _tokenize(pieces, add_special, fields, model, seed, pace)
        else:
            texts = await fields.read_prompt(Items(caches.items, TEXT, seed, pace))
            assert isinstance(texts, Texts)
            batch = []
            for one in texts.prompts:
                prompt: list[Piece] | bytes = [one] if isinstance(one, str) else one
                batch.append(await _tokenize(prompt, texts.add_special_tokens, fields, model, seed, pace))
            call.exact_length = batch[0][1]
            _set_batch(call, [tokens for tokens, _ in batch])
    except TooHeavyError:
        raise
    except InexactError as error:
        call.fallback = error.cause
    except TimeoutError:
        call.fallback = "deadline"
    except Exception:
        call.fallback = "render_error"
    return call.fallback is None


async def _render(
    fields: Fields, model: Model | None, caches: Caches, seed: int, pace: Pace
) -> tuple[list[Piece], bool]:
    """A chat's text, and whether it gets special tokens around it."""
    if model is None:
        raise InexactError("no_tokenizer")
    await pace.next_phase()
    template = model.template(fields.has_tools())
    conversation = await fields.read_prompt(Items(caches.items, template.style, seed, pace))
    assert isinstance(conversation, Conversation)
    await pace.next_phase()
    for _ in _RENDERS:
        try:
            return template.render(conversation, pace.on_loop), conversation.add_special_tokens
        except UnfinishedError:
            await pace.pause()
    raise TooHeavyError


async def _tokenize(
    prompt: list[Piece] | bytes, add_special: bool, fields: Fields, model: Model | None, seed: int, pace: Pace
) -> tuple[bytes, int]:
    """The tokens, and how many of them lead as the engine's own."""
    opening = closing = b""
    if isinstance(prompt, bytes):
        tokens = prompt
    elif model is None:
        raise InexactError("no_tokenizer")
    else:
        if monotonic() > pace.until:  # no phase of its own: a batch would queue once for each prompt
            await pace.pause()
        if add_special:
            opening, closing = model.spec.definition.opening, model.spec.definition.closing
        if not (tokens := model.tokenizer.at_once(prompt)):
            whole = await model.tokenizer.encode(prompt, seed, pace)
            tokens = whole.tokens
            if whole.has_media:
                return media.expand(opening + tokens + closing)
    if (keep := fields.token_limit()) is not None:
        if keep < 0:  # as many as fit, with one left for the reply
            keep = (
                model.spec.max_tokens - 1 if model and model.spec.max_tokens else len(tokens) + len(opening)
            )
        room = max(keep * TOKEN_BYTES - len(opening + closing), 0)
        tokens = tokens[:room] if fields.truncation_side == "right" else tokens[max(len(tokens) - room, 0) :]
    if add_special:
        tokens = opening + tokens + closing
    return tokens, len(tokens) // TOKEN_BYTES


async def add_text(call: Call, opened: Opened, caches: Caches, pace: Pace) -> None:
    """Gives `call` its prompt as text. Raises only TooHeavyError."""
    if opened.fields is None:
        return
    pace.deadline = inf  # there is nothing left to fall back on, and the work is linear
    try:
        prompt = await opened.fields.read_prompt(
            Items(caches.items, TEXT, abs(hash((_SECRET, call.salt))), pace)
        )
        if isinstance(prompt, Conversation):
            text = b"".join([*(prompt.tools or ()), *prompt.messages])
            _set_batch(call, [media.expand(text)[0] if text.find(0xFF) >= 0 else text])
        elif prompt is not None:
            _set_batch(call, [one.encode() if isinstance(one, str) else one for one in prompt.prompts])
        call.text = prompt is not None
    except TooHeavyError:
        raise
    except Exception:
        call.fallback = "unreadable"


def _set_batch(call: Call, prompts: list[bytes]) -> None:
    call.tokens = prompts[0]
    if len(prompts) > 1:
        call.sequences *= len(prompts)
        call.extra_tokens = sum(map(len, prompts[1:])) // TOKEN_BYTES
