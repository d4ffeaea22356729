"""Reads request bodies."""

import asyncio
import json
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.apis.base import Api
from router.prompts.call import Call, Salting, UnsafeBodyError


class PromptReader:
    def __init__(
        self,
        *,
        deadline: float = 2.0,
        chat_template: str | None = None,
        content_format: Literal["auto", "string", "openai"] = "auto",
        template_kwargs: dict[str, Any] | None = None,
        max_body_bytes: int = 128 << 20,
    ) -> None:
        self.fallbacks: Counter[str] = Counter()
        self._loaded: tuple[Any, Any] | None = None

    async def load(self, names: Sequence[str], source: str) -> str | None:
        def work() -> tuple[Any, Any]:
            import fastokens
            from huggingface_hub import snapshot_download

            folder = Path(
                source if Path(source).is_dir() else snapshot_download(source, local_files_only=True)
            )
            template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
            jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
            return fastokens.Tokenizer.from_file(str(folder / "tokenizer.json")), jinja.from_string(template)

        try:
            self._loaded = await asyncio.to_thread(work)
        except Exception as error:
            return f"cannot load {source}: {type(error).__name__}"
        return None

    def exact(self, model: str | None) -> bool:
        return self._loaded is not None

    async def read(
        self, api: Api, body: list[bytes], headers: Mapping[bytes, bytes], salting: Salting | None
    ) -> Call:
        if salting is not None:
            raise UnsafeBodyError(501, "Tenant salts are not supported yet.")
        call = Call(body)
        try:
            fields = json.loads(b"".join(body))
            call.model, call.streamed = fields.get("model"), fields.get("stream") is True
            call.max_tokens, call.salt = fields.get("max_tokens"), fields.get("cache_salt")
            prompt = fields.get("prompt")
            if self._loaded is not None and not isinstance(prompt, list):
                tokenizer, template = self._loaded
                text = prompt or template.render(messages=fields["messages"], add_generation_prompt=True)
                prompt = tokenizer.encode(text).ids
            if isinstance(prompt, list):
                call.tokens, call.exact_length = array("I", prompt).tobytes(), len(prompt)
            else:
                call.tokens, call.text = (prompt or json.dumps(fields["messages"])[:-1]).encode(), True
        except Exception:
            self.fallbacks["unreadable"] += 1
        return call

    def close(self) -> None:
        self._loaded = None
