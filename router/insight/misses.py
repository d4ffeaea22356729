"""Follows requests from their booking to their end, to tell why the cache missed."""

import asyncio
from time import monotonic, perf_counter
from typing import Any

from xxhash import xxh3_64_intdigest

from policies.jobs import Booking
from policies.keys import TokenPrompt
from policies.misses.ledger import UNAVOIDABLE, Ledger, Look
from policies.misses.memory import Memory
from policies.misses.prefixes import Prefix, Prefixes
from policies.misses.report import report
from policies.misses.sampler import SPACE, Sampler
from router.fleet.catalog import Catalog
from router.insight.bodies import change_between, conversation_digest, whole
from router.insight.options import InsightOptions
from router.proxy.exchange import Exchange

WINDOW_SECS = 900.0
MOST_MODELS = 64
LONGEST_STUDIED = 1 << 20
"""Tokens."""


class Books:
    """All that is kept for one model."""

    def __init__(self, max_bytes: int) -> None:
        self.ledger = Ledger(monotonic())
        self.memory = Memory(max_bytes)
        self.prefixes = Prefixes()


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
        books = self._books_of(exchange.dispatcher.model)
        asyncio.get_running_loop().call_soon(self._study, books, look, booking, body, perf_counter() - began)

    def finished(self, exchange: Exchange) -> None:
        booking, look, usage = exchange.booking, exchange.look, exchange.usage
        if exchange.status == 200 and booking and exchange.api.uses_cache:
            model = exchange.dispatcher.model
            books = self._books.get(model) or self._books_of(model)
            books.ledger.count(booking, usage.prompt_tokens if usage else None, look)
        elif look and look.likeness:
            look.likeness.mark.failed = True

    def tick(self, elapsed: float) -> None:
        self.sampler.tick(elapsed)
        now = monotonic()
        for books in self._books.values():
            books.ledger.settle(now)
            books.memory.expire(now)
            books.prefixes.fade(elapsed)

    def ledgers(self, model: str | None = None) -> dict[str, Ledger]:
        ledgers = {name: books.ledger for name, books in self._books.items() if model in (None, name)}
        for ledger in ledgers.values():
            ledger.settle(monotonic())
        return ledgers

    def totals(self) -> dict[str, tuple[int, int]]:
        """By model and since the start: prompt tokens, and those that need not have been computed."""
        counts = {model: ledger.tokens for model, ledger in self.ledgers().items()}
        return {model: (each.total(), each.total() - each[UNAVOIDABLE]) for model, each in counts.items()}

    def report(self, model: str | None = None, window_secs: float = WINDOW_SECS) -> dict[str, Any]:
        pools = [each.pool for name, each in self._catalog.dispatchers.items() if model in (None, name)]
        replicas = sum(len(pool.targets) for pool in pools)
        return report(self.ledgers(model), replicas, window_secs, monotonic(), show_text=self.show_text)

    def prefixes(self, model: str | None = None) -> dict[str, Any]:
        names = [name for name in self._books if model in (None, name)]
        return {"prefixes": [root for name in names for root in self._tree(name)]}

    def _tree(self, model: str) -> list[dict[str, object]]:
        dispatcher = self._catalog.dispatchers.get(model)
        targets = dispatcher.pool.targets if dispatcher else []

        def show(prefix: Prefix) -> dict[str, object]:
            held = ((target.name, target.cache.match(prefix.prompt).cached) for target in targets)
            return {
                "id": f"{prefix.key & 0xFFFF:04x}",  # too short to test a guess at the text with
                "model": model,
                "tenant": prefix.tenant,
                "tokens": prefix.blocks * prefix.block_size,
                "requests": round(prefix.requests),
                "where": prefix.where,
                "replicas": [{"name": name, "cached_tokens": tokens} for name, tokens in held if tokens],
            } | ({} if prefix.text is None else {"text": prefix.text})

        return self._books[model].prefixes.tree(show)

    def _books_of(self, model: str) -> Books:
        if model not in self._books:
            if len(self._books) >= MOST_MODELS:
                self._books = {
                    name: b for name, b in self._books.items() if name in self._catalog.dispatchers
                }
            self._books[model] = Books(self._max_bytes)
        return self._books[model]

    def _study(self, books: Books, look: Look, booking: Booking, pieces: list[bytes], spent: float) -> None:
        sampler = self.sampler
        if sampler.credit <= 0:  # others of the same turn of the loop have used it up
            return
        began = perf_counter()
        prompt, tenant, block_size = booking.job.prompt, booking.job.tenant, booking.target.cache.block_size
        assert isinstance(prompt, TokenPrompt)
        body = whole(pieces)
        likeness = books.memory.meet(prompt, block_size, tenant, body, booking.sent)
        look.likeness = likeness._replace(earlier_body=b"")
        prefix = books.prefixes.count(prompt, block_size, likeness.blocks, tenant, 1 / sampler.rate)
        if likeness.changed or prefix:
            change = change_between(likeness.earlier_body, body, likeness.parted)
            if likeness.changed:
                look.change = change if self.show_text else change._replace(before="", after="")
            forked = abs(likeness.parted - likeness.blocks) < block_size
            if prefix and forked and change.where != "template" and change.kind != "unknown":
                prefix.where = change.where
                prefix.text = change.after if self.show_text else None
        sampler.charge(spent + perf_counter() - began)
