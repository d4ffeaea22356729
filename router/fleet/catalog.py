"""The models behind the router: a pool and a tokenizer for each, found by any name that a request may use."""

import asyncio
import logging
from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from policies.pool import Pool, Tuning
from router.fleet.models import NO_TOKENIZER, Served
from router.prompts.reader import PromptReader
from router.proxy.dispatcher import Dispatcher
from router.tasks import Tasks

log = logging.getLogger(__name__)

WARM_UP_SECS = 20.0
RELOAD_SECS = (30, 120, 600)


class _Loading(NamedTuple):
    source: str
    names: tuple[str, ...]
    task: asyncio.Task[None]
    tried: asyncio.Event


class Catalog:
    def __init__(self, policy: str, tuning: Tuning, reader: PromptReader, tokenizers: list[str]) -> None:
        self.policy = policy
        self.tuning = tuning
        self.dispatchers: dict[str, Dispatcher] = {}
        """By model; under "" are the servers that name none."""
        self.adapters: frozenset[str] = frozenset()
        self.cards: list[dict[str, Any]] = []
        self.uniform = True
        """Every replica lists the same models."""
        self.tokenizer_problems: dict[str, str] = {}
        self._by_name: dict[str, Dispatcher] = {}
        self._reader = reader
        self._tokenizers = tokenizers
        self._loading: dict[str, _Loading] = {}
        self._first_tried: asyncio.Event | None = None
        self._first_due = -inf
        self._tasks = Tasks()

    def dispatcher(self, model: str) -> Dispatcher:
        if model not in self.dispatchers:
            self.dispatchers[model] = Dispatcher(model, Pool(self.policy, self.tuning))
        return self.dispatchers[model]

    def find(self, name: str | None) -> Dispatcher | None:
        """With one pool, every name goes to it: the engine knows best which it serves."""
        if name in self._by_name:
            return self._by_name[name]
        if name is None or len(self.dispatchers) == 1:
            return self.dispatchers.get(next(filter(None, self.dispatchers), ""))
        return self.dispatchers.get("")

    def update(self, served: Iterable[Served]) -> None:
        """Take what all the replicas serve now."""
        kinds = list(dict.fromkeys(served))
        self.uniform = len(kinds) <= 1
        self.adapters = frozenset().union(*(kind.adapters for kind in kinds))
        self.cards = list({card["id"]: card for kind in kinds for card in kind.cards}.values())
        self._by_name = {name: self.dispatcher(k.model) for k in kinds for name in (*k.names, *k.adapters)}
        models = {kind.model: kind for kind in kinds}
        for model in self.dispatchers.keys() - models.keys():
            self.dispatchers.pop(model).poke()
            self.tokenizer_problems.pop(model, None)
            if loading := self._loading.pop(model, None):
                loading.task.cancel()
                loading.tried.set()
        for model, kind in models.items():
            names = tuple(name for name, found in self._by_name.items() if found.model == model)
            self._want_tokenizer(kind, names)

    @property
    def awaits_first_tokenizer(self) -> bool:
        """Replicas often come up after the router, and only then do we learn which tokenizer to load."""
        if self._first_tried and self._first_tried.is_set():
            return False
        return monotonic() < self._first_due

    async def tokenizers_tried(self) -> None:
        for loading in list(self._loading.values()):
            await loading.tried.wait()

    async def close(self) -> None:
        await self._tasks.close()

    def _want_tokenizer(self, kind: Served, names: tuple[str, ...]) -> None:
        model = kind.model
        source = kind.tokenizer(self._tokenizers)
        if source is None or source == NO_TOKENIZER:
            self.tokenizer_problems[model] = "turned off" if source else "the replica does not name its model"
            return
        if loading := self._loading.get(model):
            if loading.source == source and set(names) <= set(loading.names):
                return
            loading.task.cancel()
        # Those who wait for a load that we have cut short now wait for this one.
        tried = loading.tried if loading and not loading.tried.is_set() else asyncio.Event()
        if self._first_tried is None:
            self._first_tried, self._first_due = tried, monotonic() + WARM_UP_SECS
        task = self._tasks.start(self._load(kind, names, source, tried))
        task.add_done_callback(lambda _: None if task.cancelled() else tried.set())
        self._loading[model] = _Loading(source, names, task, tried)

    async def _load(self, kind: Served, names: tuple[str, ...], source: str, tried: asyncio.Event) -> None:
        model, pauses = kind.model, iter(RELOAD_SECS)
        while problem := await self._reader.load(names or (source,), source, kind.max_length):
            if self.tokenizer_problems.get(model) != problem:
                log.warning(
                    "no tokenizer, so prompts are matched by their text; --tokenizer names one",
                    extra={"model": model, "problem": problem},
                )
            self.tokenizer_problems[model] = problem
            tried.set()
            await asyncio.sleep(next(pauses, RELOAD_SECS[-1]))
        self.tokenizer_problems.pop(model, None)
        self._reader.keep_only(
            {name for each in self._loading.values() for name in each.names or (each.source,)}
        )
        log.info("tokenizer loaded", extra={"model": model, "source": source})
