"""An emulated replica's metrics, under vLLM's names. Times are in real seconds."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from loadgen.emulator.generation import Generation
from loadgen.engine.profile import Profile
from policies.target import Gauges

_LABELS = ("engine", "model_name")
_COUNTERS = (
    "prefix_cache_queries", "prefix_cache_hits", "external_prefix_cache_queries",
    "external_prefix_cache_hits", "prompt_tokens", "prompt_tokens_cached", "generation_tokens",
    "num_preemptions",
)  # fmt: skip
_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
_SECONDS = (0.01, 0.04, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_HISTOGRAMS = {
    "time_to_first_token_seconds": _SECONDS,
    "request_queue_time_seconds": _SECONDS,
    "request_prefill_time_seconds": _SECONDS,
    "request_time_per_output_token_seconds": _SECONDS,
    "e2e_request_latency_seconds": _SECONDS,
    "request_prefill_kv_computed_tokens": (10, 100, 1_000, 10_000, 100_000),
}


class Metrics:
    """Of one boot."""

    def __init__(self, model: str, profile: Profile, ranks: int, *, prefix_caching: bool) -> None:
        self.registry = registry = CollectorRegistry()
        self.model = model
        Gauge("process_start_time_seconds", "When this boot began.", registry=registry).set(time.time())
        self.counters = {n: Counter(f"vllm:{n}", n, _LABELS, registry=registry) for n in _COUNTERS}
        self.gauges = [Gauge(f"vllm:{n}", n, _LABELS, registry=registry) for n in _GAUGES]
        self.histograms = {
            name: Histogram(f"vllm:{name}", name, _LABELS, registry=registry, buckets=buckets)
            for name, buckets in _HISTOGRAMS.items()
        }
        self.successes = Counter(
            "vllm:request_success", "Requests finished.", (*_LABELS, "finished_reason"), registry=registry
        )
        self.settings = {
            "block_size": profile.block_size,
            "num_gpu_blocks": (profile.blocks + 1) * ranks,
            "kv_cache_size_tokens": _size_in_tokens(profile),
            "enable_prefix_caching": prefix_caching,
            "prefix_match_unit": None,
            "sliding_window": None,
            "mamba_block_size": profile.block_size if profile.hybrid else None,
            "mamba_cache_mode": "align" if profile.hybrid else "none",
            "kv_offloading_backend": "native",
        }
        self.info = Gauge(
            "vllm:cache_config_info", "Settings.", ("engine", *self.settings), registry=registry
        )
        self._adapters = Gauge(
            "vllm:lora_requests_info",
            "Adapters in use.",
            ("max_lora", "running_lora_adapters", "waiting_lora_adapters"),
            registry=registry,
        )

    def show_adapters(self, loaded: int, running: set[str], waiting: set[str]) -> None:
        self._adapters.clear()
        self._adapters.labels(loaded, ",".join(sorted(running)), ",".join(sorted(waiting))).set(time.time())


def _size_in_tokens(profile: Profile) -> int:
    """vLLM counts how many requests of the greatest length would fit, each with two states."""
    if not profile.hybrid:
        return profile.capacity + profile.block_size
    per_request = -(-profile.longest // profile.block_size) + 2 * profile.state_blocks
    return (profile.blocks + 1) * profile.longest // per_request


class RankMetrics:
    def __init__(self, metrics: Metrics, rank: int) -> None:
        labels = (str(rank), metrics.model)
        self._counters = {name: counter.labels(*labels) for name, counter in metrics.counters.items()}
        self._histograms = {name: histogram.labels(*labels) for name, histogram in metrics.histograms.items()}
        self._gauges = [gauge.labels(*labels) for gauge in metrics.gauges]
        self._successes = {why: metrics.successes.labels(*labels, why) for why in ("stop", "length", "abort")}
        self._preemptions = 0
        metrics.info.labels(rank, *metrics.settings.values()).set(1)

    def started(self, generation: Generation, fetched: int, queued: float, prefill: float) -> None:
        prompt, cached = generation.prompt_tokens, generation.cached_tokens
        counters, histograms = self._counters, self._histograms
        counters["prompt_tokens"].inc(prompt)
        counters["prompt_tokens_cached"].inc(cached)
        counters["prefix_cache_queries"].inc(prompt)
        counters["prefix_cache_hits"].inc(cached - fetched)
        if fetched:
            counters["external_prefix_cache_queries"].inc(prompt - cached + fetched)
            counters["external_prefix_cache_hits"].inc(fetched)
        histograms["time_to_first_token_seconds"].observe(queued + prefill)
        histograms["request_queue_time_seconds"].observe(queued)
        histograms["request_prefill_time_seconds"].observe(prefill)
        histograms["request_prefill_kv_computed_tokens"].observe(prompt - cached)

    def generated(self, tokens: int) -> None:
        self._counters["generation_tokens"].inc(tokens)

    def finished(self, generation: Generation, total: float, decode: float) -> None:
        self._successes[generation.finish_reason].inc()
        self._histograms["e2e_request_latency_seconds"].observe(total)
        per_token = decode / max(generation.produced - 1, 1)
        self._histograms["request_time_per_output_token_seconds"].observe(per_token)

    def show(self, gauges: Gauges, preemptions: int) -> None:
        for gauge, value in zip(self._gauges, gauges[:3], strict=True):
            gauge.set(value)
        self._counters["num_preemptions"].inc(preemptions - self._preemptions)
        self._preemptions = preemptions
