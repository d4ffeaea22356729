"""The loaded tokenizers and templates, by the model names that they serve."""

import secrets
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

from router.prompts.cache import Cache, Value
from router.prompts.call import InexactError
from router.prompts.files import ModelSpec
from router.prompts.templates.template import Template
from router.prompts.tokens.encoders import Encoder
from router.prompts.tokens.incremental import Incremental, Step


class Caches:
    """Shared by all models."""

    def __init__(self, max_bytes: int) -> None:
        self.steps: Cache[Step] = Cache(max_bytes * 6 // 16)
        self.items: Cache[Value] = Cache(max_bytes * 5 // 16)
        self.renders: Cache[Value] = Cache(max_bytes * 5 // 16)


class Model:
    def __init__(
        self, spec: ModelSpec, caches: Caches, threads: Executor | None = None, fast: Encoder | None = None
    ) -> None:
        definition = spec.definition
        self.spec = spec
        self.seed = secrets.randbits(60)
        """Keeps its entries in the shared caches apart, even from those of a model that is gone."""
        self._encoder = encoder = definition.encoder(on_loop=threads is not None, fast=fast)
        self.tokenizer = Incremental(encoder, definition.cuts, caches.steps, threads)
        self._templates = {
            name: Template(source, style, spec.defaults, caches.renders)
            for name, (source, style) in spec.templates.items()
        }
        self.warm_up()

    def warm_up(self) -> None:
        """A tokenizer builds tables on first use, and more on its first use in each thread."""
        self._encoder.encode("Warm up, 1 \u4e8c \u0442\u0440\u0438.", False)

    def template(self, has_tools: bool) -> Template:
        template = (has_tools and self._templates.get("tool_use")) or self._templates.get("default")
        if template is None:
            raise InexactError("no_template")
        return template


@dataclass
class ByName[T]:
    _named: dict[str, T | None] = field(default_factory=dict)
    _all: list[T] = field(default_factory=list)

    def __iter__(self) -> Iterator[T]:
        return iter(self._all)

    def add(self, names: Sequence[str], value: T) -> None:
        self._named.update(dict.fromkeys(names, value))
        self._list()

    def keep_only(self, names: Container[str]) -> None:
        self._named = {name: value for name, value in self._named.items() if name in names}
        self._list()

    def _list(self) -> None:
        self._all = list({id(value): value for value in self._named.values() if value is not None}.values())

    def add_missing(self, names: Sequence[str]) -> None:
        """These have a tokenizer that we lack, so another model's must not stand in for it."""
        for name in names:
            self._named.setdefault(name, None)

    def get(self, name: str | None) -> T | None:
        if name in self._named:
            return self._named[name]
        return self._all[0] if len(self._all) == 1 or (self._all and not name) else None

    def map[U](self, convert: Callable[[T], U]) -> ByName[U]:
        named = {name: None if value is None else convert(value) for name, value in self._named.items()}
        return ByName(named, [convert(value) for value in self._all])
