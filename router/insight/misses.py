"""Follows requests from their booking to their end, to tell why the cache missed."""

import asyncio
from time import monotonic, perf_counter
from typing import Any

from xxhash import xxh3_64_intdigest

from policies.jobs import Booking
from policies.keys import TokenPrompt
from policies.misses.ledger import Ledger, Look
from policies.misses.report import report
from policies.misses.sampler import SPACE, Sampler
from router.fleet.catalog import Catalog
from router.insight.bodies import conversation_digest, whole
from router.insight.books import Books
from router.insight.options import InsightOptions
from router.proxy.dispatcher import Dispatcher
from router.proxy.exchange import Exchange

WINDOW_SECS = 900.0
MOST_MODELS = 64
LONGEST_STUDIED = 1 << 20
"""Tokens."""


class Misses:
    def __init__(self, options: InsightOptions, catalog: Catalog) -> None:
        self.sampler = Sampler(options.misses_cpu_percent / 100)
        self.show_text = options.misses_show_text
        self._max_bytes = options.misses_memory_size
        self._catalog = catalog
        self._books: dict[str, Books] = {}

    def booked(self, exchange: Exchange, booking: Booking) -> None:
        """What other replicas hold must be read now. The rest waits until the request is on its way."""
        sampler, job, body = self.sampler, booking.job, exchange.body
        if sampler.credit <= 0:
            sampler.passed += 1
            return
        prompt = job.prompt
        if not (isinstance(prompt, TokenPrompt) and 0 < prompt.length <= LONGEST_STUDIED) or job.pinned:
            return
        if sampler.threshold < SPACE:
            if job.session:
                digest = xxh3_64_intdigest(job.session.encode(errors="replace"))
            else:
                digest = conversation_digest(body[0] if body else b"", prompt.tokens)
            if digest >= sampler.threshold:
                return
        began = perf_counter()
        exchange.look = look = Look(0, 0, booking.match.shared)
        for target in exchange.dispatcher.pool.targets:
            if target is not booking.target:
                match = target.cache.match(prompt)
                look.elsewhere = max(look.elsewhere, match.cached)
                look.computed_elsewhere = max(look.computed_elsewhere, match.cached - match.pending)
                look.shared = max(look.shared, match.shared)
        spent = perf_counter() - began
        asyncio.get_running_loop().call_soon(self._study, exchange.dispatcher, look, booking, body, spent)

    def finished(self, exchange: Exchange) -> None:
        booking, look, usage = exchange.booking, exchange.look, exchange.usage
        if exchange.status == 200 and booking and exchange.api.uses_cache:
            model = exchange.dispatcher.model
            books = self._books.get(model) or self._books_of(model)
            books.ledger.count(booking, usage.prompt_tokens if usage else None, look)
            if look and look.likeness:
                look.likeness.mark.kept.reply = booking.output_tokens // booking.job.sequences
        elif look and look.likeness:
            look.likeness.mark.failed = True

    def tick(self, elapsed: float, cpu_secs: float) -> None:
        self.sampler.tick(elapsed, cpu_secs)
        now = monotonic()
        for books in self._books.values():
            books.tick(elapsed, now)

    def ledgers(self, model: str | None = None) -> dict[str, Ledger]:
        ledgers = {name: books.ledger for name, books in self._books.items() if model in (None, name)}
        for ledger in ledgers.values():
            ledger.settle(monotonic())
        return ledgers

    def report(self, model: str | None = None, window_secs: float = WINDOW_SECS) -> dict[str, Any]:
        pools = [each.pool for name, each in self._catalog.dispatchers.items() if model in (None, name)]
        replicas = sum(len(pool.targets) for pool in pools)
        return report(self.ledgers(model), replicas, window_secs, monotonic(), show_text=self.show_text)

    def prefixes(self, model: str | None = None) -> dict[str, Any]:
        roots = []
        for name, dispatcher in self._catalog.dispatchers.items():
            if model in (None, name) and name in self._books:
                roots += self._books[name].prefixes.tree(name, dispatcher.pool.targets, monotonic())
        return {"prefixes": roots}

    def _books_of(self, model: str) -> Books:
        if model not in self._books:
            if len(self._books) >= MOST_MODELS:
                self._books = {
                    name: b for name, b in self._books.items() if name in self._catalog.dispatchers
                }
            self._books[model] = Books(self._max_bytes, show_text=self.show_text)
        return self._books[model]

    def _study(
        self, dispatcher: Dispatcher, look: Look, booking: Booking, body: list[bytes], spent: float
    ) -> None:
        sampler, began = self.sampler, perf_counter()
        if sampler.credit > 0:  # others in the same turn of the loop may have used it up
            books = self._books_of(dispatcher.model)
            books.study(look, booking, whole(body), dispatcher.pool.targets, 1 / sampler.rate)
        sampler.charge(spent + perf_counter() - began)
