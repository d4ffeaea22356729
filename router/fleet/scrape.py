"""Reads the few series that we need from an engine's `/metrics`."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from math import isfinite

from policies.target import Gauges
from replica.events.sources import started_at

_FIELDS = {
    b"vllm:num_requests_running": "running",
    b"vllm:num_requests_waiting": "waiting",
    b"vllm:kv_cache_usage_perc": "cache_usage",
    b"vllm:gpu_cache_usage_perc": "cache_usage",
    b"vllm:prompt_tokens_total": "prompt_tokens",
    b"vllm:generation_tokens_total": "output_tokens",
    b"vllm:prefix_cache_hits_total": "hit_tokens",
    b"sglang:num_running_reqs": "running",
    b"sglang:num_queue_reqs": "waiting",
    b"sglang:token_usage": "cache_usage",
    b"sglang:max_total_num_tokens": "capacity",
    b"sglang:page_size": "page_size",
}
_SGLANG_TOKENS = b"sglang:realtime_tokens_total"
_SGLANG_MODES = {"prefill_compute": "prompt_tokens", "decode": "output_tokens"}
_CONFIG, _ADAPTERS = b"vllm:cache_config_info", b"vllm:lora_requests_info"
# SGLang's pages hold one token by default, which is finer than routing needs.
_LEAST_PAGE = 16
# A full parser takes many times as long over vLLM's 70 KB, which we read every second.
_SERIES = re.compile(
    rb"\n(%b)(?:\{(.*)\})? +(\S+)" % b"|".join((*_FIELDS, _SGLANG_TOKENS, _CONFIG, _ADAPTERS))
)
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
        if "page_size" in self.values:
            return max(_LEAST_PAGE, int(self.values["page_size"]))
        return self._number("block_size")

    @property
    def match_unit(self) -> int:
        return self._number("prefix_match_unit")

    @property
    def hybrid(self) -> bool:
        return self._number("mamba_block_size") > 0

    def capacity(self, ranks: int) -> int:
        """In tokens. vLLM sums its blocks over the ranks, and each rank reserves one."""
        if "capacity" in self.values:
            return max(0, int(self.values["capacity"]))
        return max(0, self._number("num_gpu_blocks") // ranks - 1) * self.block_size

    def _number(self, label: str) -> int:
        text = self.config.get(label, "")
        return int(text) if text.isdecimal() else 0


@dataclass(slots=True)
class Scrape:
    started: float | None = None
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
            value, rank = float(number), int(labels.get("engine") or labels.get("dp_rank") or 0)
        except ValueError:
            continue
        if name == _CONFIG:
            engines[rank].config = labels
        elif name == _ADAPTERS:
            if value >= newest:  # each series' value is the time when it was true
                adapters, newest = labels.get("running_lora_adapters", ""), value
        elif labels.get("priority") or not isfinite(value):  # SGLang's totals have an empty priority
            continue
        elif key := _FIELDS.get(name) or _SGLANG_MODES.get(labels.get("mode", "")):
            engines[rank].values[key] = value
    return Scrape(started_at(text), dict(engines), frozenset(filter(None, adapters.split(","))))
