"""Reads the few series that we need from an engine's `/metrics`."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from math import isfinite

from policies.target import Gauges

_FIELDS = {
    b"num_requests_running": "running",
    b"num_requests_waiting": "waiting",
    b"kv_cache_usage_perc": "cache_usage",
    b"gpu_cache_usage_perc": "cache_usage",
    b"prompt_tokens_total": "prompt_tokens",
    b"generation_tokens_total": "output_tokens",
    b"prefix_cache_queries_total": "queried_tokens",
    b"prefix_cache_hits_total": "hit_tokens",
    b"external_prefix_cache_hits_total": "fetched_tokens",
}
# A full parser takes thirty times as long over vLLM's 70 KB, which we read every second.
_SERIES = re.compile(
    rb"\nvllm:(%b|cache_config_info|lora_requests_info)(?:\{(.*)\})? +(\S+)" % b"|".join(_FIELDS)
)
_STARTED = re.compile(rb"\nprocess_start_time_seconds +(\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass(slots=True)
class EngineMetrics:
    values: dict[str, float] = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=dict)

    @property
    def gauges(self) -> Gauges | None:
        if "running" not in self.values:
            return None
        get = self.values.get
        return Gauges(int(get("running", 0)), int(get("waiting", 0)), get("cache_usage", 0.0))

    @property
    def progress(self) -> tuple[float | None, ...] | None:
        """Changes with every step: between the chunks of a long prefill, only the cache's use does."""
        if "output_tokens" not in self.values:
            return None
        return tuple(map(self.values.get, ("prompt_tokens", "output_tokens", "cache_usage")))

    @property
    def block_size(self) -> int:
        return self._number("block_size")

    @property
    def match_unit(self) -> int:
        return self._number("prefix_match_unit")

    @property
    def hybrid(self) -> bool:
        return self._number("mamba_block_size") > 0

    def capacity(self, ranks: int) -> int:
        """In tokens. vLLM sums its blocks over the ranks, and each rank reserves one."""
        return max(0, self._number("num_gpu_blocks") // ranks - 1) * self.block_size

    def _number(self, label: str) -> int:
        text = self.config.get(label, "")
        return int(text) if text.isdecimal() else 0


@dataclass(slots=True)
class Scrape:
    started: bytes | None = None
    """Differs for each boot."""
    engines: dict[int, EngineMetrics] = field(default_factory=dict)
    active_adapters: frozenset[str] = frozenset()


def read_metrics(text: bytes) -> Scrape:
    text = b"\n" + text
    engines: defaultdict[int, EngineMetrics] = defaultdict(EngineMetrics)
    adapters, newest = "", 0.0
    for name, label_text, number in _SERIES.findall(text):
        labels = dict(_LABEL.findall(label_text.decode(errors="replace")))
        try:
            value, rank = float(number), int(labels.get("engine") or 0)
        except ValueError:
            continue
        if name == b"cache_config_info":
            engines[rank].config = labels
        elif name == b"lora_requests_info":
            if value >= newest:  # each series' value is the time when it was true
                adapters, newest = labels.get("running_lora_adapters", ""), value
        elif isfinite(value):
            engines[rank].values[_FIELDS[name]] = value
    started = _STARTED.search(text)
    return Scrape(
        started[1] if started else None, dict(engines), frozenset(filter(None, adapters.split(",")))
    )
