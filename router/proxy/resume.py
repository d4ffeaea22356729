"""Carries a plain-text stream on at another replica (`--resume-streams`).

We ask for token ids with each chunk and keep them. After a cut, the prompt's ids and those that the
client has had go to `/v1/completions`, whose chunks we dress as the first stream's. Ids, not text, so
that nothing is tokenized anew: no word is lost or repeated, and the limits stay exact.
"""

from array import array
from typing import Any, Self

import msgspec

from router.apis.base import Api
from router.apis.routes import CHAT, COMPLETIONS
from router.apis.sse import data_of
from router.prompts.call import Call
from router.prompts.reader import MOST_BYTES_ON_LOOP

URL = b"/v1/completions"

Json = dict[str, Any]

_CARRIED = {
    *("model", "stream", "stream_options", "user", "priority", "cache_salt", "session_id"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "logit_bias"),
    *("ignore_eos", "stop_token_ids", "skip_special_tokens", "return_token_ids"),
}
_SPENT = {
    *("messages", "prompt", "max_tokens", "max_completion_tokens", "min_tokens", "n"),
    *("chat_template_kwargs", "add_generation_prompt", "prompt_cache_key", "metadata", "store"),
}
_DONE = b"data: [DONE]\n\n"


class Transcript:
    def __init__(self, fields: Json, is_chat: bool) -> None:
        self.resumable = True
        self.finished = False
        """The client has had a finish reason, and lacks at most its usage."""
        self._fields = fields
        self._is_chat = is_chat
        self._names: Json = {}
        self._prompt = array("I")
        self._output = array("I")
        self._resumed_at: int | None = None
        self._waiting: list[tuple[bytes, list[int]]] = []

    @classmethod
    def of(cls, api: Api, call: Call) -> Self | None:
        """None unless each option is known to survive the move. Stop strings, tools and grammars do not."""
        plain = api in (CHAT, COMPLETIONS) and call.streamed and call.sequences == 1
        if not plain or sum(map(len, call.body)) > MOST_BYTES_ON_LOOP:
            return None
        try:
            fields = msgspec.json.decode(b"".join(call.body), type=Json)
            parts = [
                p
                for m in fields.get("messages", ())
                if isinstance(m.get("content"), list)
                for p in m["content"]
            ]
            has_media = any(isinstance(part, dict) and part.get("type") != "text" for part in parts)
        except ValueError, TypeError, AttributeError:
            return None
        if has_media or any(value for name, value in fields.items() if name not in _CARRIED | _SPENT):
            return None
        return cls(fields, api is CHAT)

    def request(self) -> tuple[bytes | None, list[bytes]]:
        """The path (None for the client's own) and body that produce what the client still lacks."""
        self._waiting.clear()
        if not self._names:
            return None, [msgspec.json.encode(self._fields | {"return_token_ids": True})]
        given, had = self._fields, len(self._output)
        self._resumed_at = had
        limit = given.get("max_completion_tokens") or given.get("max_tokens", None if self._is_chat else 16)
        rest = {name: value for name, value in given.items() if name in _CARRIED} | {
            "prompt": (self._prompt + self._output).tolist(),
            "max_tokens": limit and int(limit) - had,
            "min_tokens": max(0, int(given.get("min_tokens") or 0) - had),
            "return_token_ids": True,
        }
        return URL, [msgspec.json.encode(rest)]

    def ending(self) -> bytes:
        """What follows the finish reason."""
        wanted = (self._fields.get("stream_options") or {}).get("include_usage")
        usage = self._usage({"completion_tokens": len(self._output)}, earlier=0)
        return (_event(self._names | {"choices": [], "usage": usage}) if wanted else b"") + _DONE

    def pass_on(self, event: bytes) -> bytes:
        """What the client gets for this event, which may be nothing yet."""
        try:
            chunk = msgspec.json.decode(data_of(event), type=Json)
            return self._pass_chunk(chunk) if "choices" in chunk else event
        except ValueError, TypeError, LookupError, AttributeError, OverflowError:
            self.resumable &= not data_of(event)  # `[DONE]`, or a chunk that we cannot account for
            return self._release() + event

    def _pass_chunk(self, chunk: Json) -> bytes:
        choice: Json = chunk["choices"][0] if chunk["choices"] else {}
        holder = chunk if "prompt_token_ids" in chunk else choice
        prompt, ids = holder.get("prompt_token_ids"), choice.get("token_ids") or []
        delta = choice.get("delta", {})
        text = delta.get("content") or choice.get("text")
        if prompt and self._resumed_at is None:
            self._prompt = array("I", prompt)
        # A parser's state cannot be rebuilt, and text with no ids cannot be counted.
        parsed = any(value for name, value in delta.items() if name not in ("role", "content"))
        self.resumable &= bool(self._prompt) and bool(choice) and not parsed and bool(ids or not text)
        if prompt and (self._resumed_at is not None or not self._fields.get("return_token_ids")):
            holder["prompt_token_ids"] = None
        if ids and not self._fields.get("return_token_ids"):
            choice["token_ids"] = None
        if self._resumed_at is not None:
            self._dress(chunk, choice, self._resumed_at)
        self._waiting.append((_event(chunk), ids))
        # A token with no text yet is half a character. If we are cut here, it must be made again.
        if self.resumable and not text and not choice.get("finish_reason"):
            return b""
        self._names = self._names or {name: chunk.get(name) for name in ("id", "object", "created", "model")}
        self.finished |= bool(choice.get("finish_reason"))
        return self._release()

    def _release(self) -> bytes:
        waiting, self._waiting = self._waiting, []
        for _, ids in waiting:
            self._output.extend(ids)
        return b"".join(event for event, _ in waiting)

    def _dress(self, chunk: Json, choice: Json, earlier: int) -> None:
        chunk |= self._names
        if self._is_chat and choice:
            choice["delta"] = {"content": choice.pop("text")}
            choice.pop("prompt_token_ids", None)
        if chunk.get("usage"):
            chunk["usage"] = self._usage(chunk["usage"], earlier)

    def _usage(self, usage: Json, earlier: int) -> Json:
        prompt, output = len(self._prompt), usage["completion_tokens"] + earlier
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)
        return usage | {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)
