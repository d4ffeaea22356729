"""Reads request bodies: on the event loop where that is quick, and in the helper process where it is not."""

import asyncio
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

from router.apis.base import Api
from router.http.convoy import Convoy
from router.prompts.bodies.opening import open_body
from router.prompts.call import Call, Salting
from router.prompts.files import ModelSpec, TemplateOptions
from router.prompts.helper.parent import Described, Helper, Wait
from router.prompts.helper.wire import Describe, Read
from router.prompts.models import ByName, Caches, Model
from router.prompts.pace import Pace, TooHeavyError
from router.prompts.reading import HEADERS, add_text, add_tokens, begin_call, check_salting
from router.prompts.templates.template import ContentFormat
from router.prompts.tokens.encoders import Encoder

if TYPE_CHECKING:
    from router.settings import Settings

FALLBACK_CAUSES = ("no_tokenizer", "no_template", "unsupported", "render_error", "deadline", "unreadable")
MOST_BYTES_ON_LOOP = 2 << 20
LOAD_SECS = 120.0
_LEAST_HELPER_SECS = 1.0  # a new helper costs more than letting this one finish


class PromptReader:
    def __init__(
        self,
        *,
        deadline: float = 2.0,
        chat_template: str | None = None,
        content_format: ContentFormat = "auto",
        template_kwargs: dict[str, Any] | None = None,
        max_body_bytes: int = 128 << 20,
        cache_bytes: int = 192 << 20,
    ) -> None:
        """`deadline` is the seconds that a request waits for tokens. `chat_template` is a file or text."""
        self.fallbacks: Counter[str] = Counter(dict.fromkeys(FALLBACK_CAUSES, 0))
        self._deadline = deadline
        self._options = TemplateOptions(chat_template, content_format, template_kwargs)
        self._max_body_bytes = max_body_bytes
        self._cache_bytes = cache_bytes
        self._caches = Caches(cache_bytes)
        self._threads = ThreadPoolExecutor(2, "kvroute-tokens")
        self._helper = Helper()
        self._loader = Helper()
        self._foreseen: dict[str, asyncio.Future[Described | str]] = {}
        self._loading = asyncio.Lock()
        self._by_source: dict[tuple[str, int | None], Model] = {}
        self._models: ByName[Model] = ByName()
        self._specs: ByName[ModelSpec] = ByName()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            deadline=settings.tokenize_timeout_secs,
            chat_template=settings.chat_template,
            content_format=settings.chat_template_content_format,
            template_kwargs=settings.default_chat_template_kwargs,
            max_body_bytes=settings.max_payload_size,
        )

    def foresee(self, source: str) -> None:
        """Starts on what a `load` will soon ask for. That goes on even while the loop is busy."""
        self._foreseen[source] = self._describe(source)

    async def load(self, names: Sequence[str], source: str, max_model_len: int | None = None) -> str | None:
        """Takes a hub name, a folder or a tokenizer.json. Returns why chats cannot be exact, if so."""
        async with self._loading:
            model = self._by_source.get((source, max_model_len))
            if model is None:
                self._models.add_missing(names)
                self._publish()
                found = await (self._foreseen.pop(source, None) or self._describe(source))
                if isinstance(found, str):
                    return f"cannot load the tokenizer of {source}: {found}"
                try:
                    model = await self.build(found.spec._replace(max_tokens=max_model_len), found.fast)
                except Exception as error:
                    return f"cannot load the tokenizer of {source}: {type(error).__name__}"
                self._by_source[source, max_model_len] = model
            self.add(names, model)
        return model.spec.problem and f"cannot render the chats of {source}: {model.spec.problem}"

    async def build(self, spec: ModelSpec, fast: Encoder | None = None) -> Model:
        thread = ThreadPoolExecutor(1)  # of its own, as the tokenizer keeps tables for each thread that lives
        building = thread.submit(Model, spec, self._caches, self._threads, fast)
        thread.shutdown(wait=False)
        model = await asyncio.wrap_future(building)
        model.warm_up()
        return model

    def add(self, names: Sequence[str], model: Model) -> None:
        self._models.add(names, model)
        self._publish()

    def keep_only(self, names: Container[str]) -> None:
        """Frees the models that have none of these names."""
        self._models.keep_only(names)
        self._publish()

    def exact(self, model: str | None) -> bool:
        loaded = self._models.get(model)
        return loaded is not None and loaded.spec.problem is None

    async def read(
        self,
        api: Api,
        body: list[bytes],
        headers: Mapping[bytes, bytes],
        salting: Salting | None,
        convoy: Convoy | None = None,
    ) -> Call:
        """`headers` have lower-case names. Raises only UnsafeBodyError."""
        pace = Pace(self._deadline, convoy)
        deadline = pace.deadline
        try:
            if (len(body[0]) if len(body) == 1 else sum(map(len, body))) > MOST_BYTES_ON_LOOP:
                raise TooHeavyError
            opened = open_body(
                api, b"".join(body), headers, salting, self._max_body_bytes, self._caches.items, pace
            )
            call = begin_call(opened, body, headers)
            model = self._models.get(call.model)
            if salting is not None:
                check_salting(api, salting, model.spec if model else None)
            if not await add_tokens(call, opened, model, self._caches, pace):
                await add_text(call, opened, self._caches, pace)
        except TooHeavyError:
            known = {name: headers[name] for name in HEADERS if name in headers}
            secs = max(self._deadline, _LEAST_HELPER_SECS)
            job = Read(api, known, salting, self._max_body_bytes, self._cache_bytes, secs)
            call = await self._helper.read(
                job, body, self._specs, Wait(deadline - self._deadline, self._deadline)
            )
        if call.fallback is not None:
            self.fallbacks[call.fallback] += 1
        return call

    def close(self) -> None:
        self._helper.close()
        self._loader.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _describe(self, source: str) -> asyncio.Future[Described | str]:
        return self._loader.describe(Describe(source, self._options, LOAD_SECS))

    def _publish(self) -> None:
        self._by_source = {key: model for key, model in self._by_source.items() if model in self._models}
        # The helper starts afresh with each new table, so an unchanged one is kept.
        specs = self._models.map(lambda model: model.spec)
        if specs != self._specs:
            self._specs = specs
