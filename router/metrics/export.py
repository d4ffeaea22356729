"""The router's state as Prometheus metrics. Each name stands here once, with its meaning."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from time import monotonic

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from router.fleet.engine import Engine
from router.http.server import Server
from router.metrics.stats import Histogram, ModelStats
from router.proxy.gateway import Gateway

type Samples = Iterable[tuple[tuple[object, ...], float]]

_ENGINE: dict[str, tuple[str, Callable[[Engine], float]]] = {
    "replica_up": ("1 if the replica is given work", lambda e: e.available),
    "replica_requests_in_flight": ("Requests that this router has on it", lambda e: len(e.bookings)),
    "replica_prefill_backlog_tokens": (
        "Their uncached tokens with no output yet",
        lambda e: e.prefill_tokens,
    ),
    "replica_cache_capacity_tokens": ("The size of its GPU cache", lambda e: e.cache.capacity),
    "index_exact": ("1 if its events are answering, 0 if only placements are", lambda e: e.cache.exact),
    "index_trust": ("How far its reported hits agree with ours, 0 to 1", lambda e: e.cache.trust.score),
    "replica_requests_total": ("Requests that it has served", lambda e: e.tally.requests),
    "prompt_tokens_total": ("Their prompt tokens", lambda e: e.tally.prompt_tokens),
    "expected_cached_tokens_total": (
        "Those that we expected cached",
        lambda e: e.tally.expected_cached_tokens,
    ),
    "checked_prompt_tokens_total": (
        "Those whose reply reported a hit count",
        lambda e: e.tally.checked_prompt_tokens,
    ),
    "cached_tokens_total": ("The hits that those replies reported", lambda e: e.tally.cached_tokens),
    "sliced_tokens_total": ("Prompt tokens computed ahead of their request", lambda e: e.tally.sliced_tokens),
    "output_tokens_total": ("Tokens generated", lambda e: e.tally.output_tokens),
}
_FEED = {
    "event_batches_total": ("Batches of cache events applied", "batches"),
    "event_broken_batches_total": ("Batches that could not be read", "broken"),
    "event_gaps_total": ("Times that batches went missing", "gaps"),
}
_LATENCY: dict[str, tuple[str, Callable[[ModelStats], Histogram]]] = {
    "time_to_first_token_seconds": (
        "From a streamed request's first byte to its first output",
        lambda m: m.ttft,
    ),
    "request_duration_seconds": ("From a request's first byte to its end", lambda m: m.duration),
    "hold_seconds": ("Time held in the router's queue", lambda m: m.hold),
    "overhead_seconds": (
        "From a request's first byte until it is sent on, less the time held",
        lambda m: m.overhead,
    ),
}


def family(name: str, meaning: str, labels: tuple[str, ...], samples: Samples) -> Metric:
    """A counter if the name ends in `_total`, else a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(f"kvroute_{name}", meaning, labels=labels)
    for values, number in samples:
        metric.add_metric([str(value) for value in values], number)
    return metric


def requests(gateway: Gateway) -> Iterator[Metric]:
    models = gateway.stats.models.items()
    yield family(
        "requests_total",
        "Requests that have ended; status 499 means that the client left first",
        ("model", "api", "tenant", "status"),
        (((model, *key), count) for model, stats in models for key, count in stats.requests.items()),
    )
    turned_away = (((status,), count) for status, count in gateway.stats.turned_away.items())
    yield family("turned_away_total", "Requests refused before their body was read", ("status",), turned_away)
    yield family("retries_total", "Further tries", ("model",), (((m,), s.retries) for m, s in models))
    yield family(
        "cut_replies_total", "Replies that broke off", ("model",), (((m,), s.cut) for m, s in models)
    )
    fallbacks = (((cause,), count) for cause, count in gateway.reader.fallbacks.items())
    yield family("prompt_fallbacks_total", "Prompts routed without exact tokens", ("cause",), fallbacks)
    for name, (meaning, pick) in _LATENCY.items():
        metric = HistogramMetricFamily(f"kvroute_{name}", meaning, labels=("model",))
        for model, stats in models:
            histogram = pick(stats)
            bounds = (*(str(float(bound)) for bound in histogram.bounds), "+Inf")
            metric.add_metric(
                [model], list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total
            )
        yield metric


def replicas(gateway: Gateway) -> Iterator[Metric]:
    fleet, labels = gateway.fleet, ("model", "replica")
    engines = [((engine.dispatcher.model, engine.name), engine) for engine in fleet.engines]
    for name, (meaning, read) in _ENGINE.items():
        samples = [(key, read(engine)) for key, engine in engines]
        if name == "replica_up":
            samples += [(("", url), 0) for url, replica in fleet.replicas.items() if not replica.engines]
        yield family(name, meaning, labels, samples)
    for name, (meaning, field) in _FEED.items():
        yield family(
            name, meaning, labels, ((key, getattr(fleet.feeds.status(e), field)) for key, e in engines)
        )
    learned = (
        ((*key, name), value) for key, e in engines for name, value in e.dispatcher.pool.describe(e).items()
    )
    yield family("replica_state", "What the policy has learned about it", (*labels, "name"), learned)
    faults = (((*key, fault), n) for key, e in engines for fault, n in e.tally.faults.items())
    yield family("replica_faults_total", "Tries that went wrong there", (*labels, "fault"), faults)
    blocks = (((*key, tier.name.lower()), n) for key, e in engines for tier, n in e.cache.blocks().items())
    yield family("index_blocks", "Blocks that its events say it holds", (*labels, "tier"), blocks)
    alarms = (((*key, cause.value), n) for key, e in engines for cause, n in e.cache.trust.alarms.items())
    yield family("index_alarms_total", "Times that the index was found wrong", (*labels, "cause"), alarms)


def router(gateway: Gateway, server: Server) -> Iterator[Metric]:
    catalog, now = gateway.fleet.catalog, monotonic()
    pools = [((model,), dispatcher.pool) for model, dispatcher in catalog.dispatchers.items()]
    yield family(
        "held_requests", "Requests waiting in the router", ("model",), ((k, p.held) for k, p in pools)
    )
    state = (((*key, name), value) for key, pool in pools for name, value in pool.status(now).items())
    yield family("scheduler_state", "What the policy has learned or switched on", ("model", "name"), state)
    exact = ((key, key[0] not in catalog.tokenizer_problems) for key, _ in pools)
    yield family("exact_tokens", "1 if the model's tokenizer is loaded", ("model",), exact)
    yield family("connections", "Open client connections", (), [((), len(server.connections))])
    yield family("buffered_bytes", "Request bodies in memory", (), [((), server.buffered)])
    yield family("routers", "Live routers on this Redis, with this one", (), [((), gateway.routers.count)])
    feeds = gateway.fleet.feeds
    yield family(
        "redis_up",
        "1 if Redis answers; absent without Redis",
        (),
        [((), feeds.redis_up)] if feeds.redis else [],
    )
