import random

import pytest

from policies.target import Gauges
from router.fleet.models import read_models
from router.fleet.scrape import read_metrics

TWO_RANKS = b"""process_start_time_seconds 1.5e+09
vllm:num_requests_running{engine="0",model_name="a{b}"} 3.0
vllm:num_requests_running{engine="1",model_name="a{b}"} 5.0
vllm:num_requests_waiting{engine="1",model_name="a{b}"} 2.0
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="1",model_name="a{b}"} 0.25
vllm:cache_config_info{block_size="64",engine="1",mamba_block_size="None",num_gpu_blocks="202"} 1.0
vllm:lora_requests_info{max_lora="2",running_lora_adapters="x,y",waiting_lora_adapters=""} 1.7e+09
vllm:lora_requests_info{max_lora="2",running_lora_adapters="old",waiting_lora_adapters=""} 1.6e+09
"""


def test_each_rank_has_its_own_gauges_and_its_share_of_the_blocks():
    scrape = read_metrics(TWO_RANKS)
    assert [engine.gauges for engine in scrape.engines.values()] == [Gauges(3, 0, 0), Gauges(5, 2, 0.25)]
    assert (scrape.engines[1].capacity(ranks=2), scrape.engines[1].hybrid) == (6400, False)
    assert (scrape.started, scrape.active_adapters) == (1.5e9, {"x", "y"})


@pytest.mark.parametrize(
    ("file", "block_size", "capacity", "hybrid"),
    [
        ("h100/hybrid-27b-metrics.txt", 784, 881 * 784, True),
        ("h100/dense-8b-metrics.txt", 16, 407_984 - 16, False),
        ("vllm-capture/v0.36-metrics.txt", 16, 511 * 16, False),
    ],
)
def test_real_engines_are_described(shared_data, file, block_size, capacity, hybrid):
    (engine,) = read_metrics((shared_data / file).read_bytes()).engines.values()
    assert (engine.block_size, engine.capacity(1), engine.hybrid) == (block_size, capacity, hybrid)
    assert engine.gauges == Gauges(0, 0, 0)
    assert engine.progress is not None


def test_damaged_answers_never_raise():
    rng, listing = random.Random(4), b'{"data":[{"id":"m","root":"r","parent":null,"max_model_len":9}]}'
    for _ in range(1500):
        texts = [bytearray(TWO_RANKS), bytearray(listing)]
        for text in texts:
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(4)] = rng.choice(
                [b"NaN", b"inf", b'"', b"\n", b"-", rng.randbytes(2)]
            )
        for engine in read_metrics(bytes(texts[0])).engines.values():
            assert engine.capacity(1) >= 0
            assert engine.gauges is None or isinstance(engine.gauges.running, int)
        assert isinstance(read_models(bytes(texts[1])).model, str)


def test_sglang_is_described():
    scrape = read_metrics(
        b"""sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="0"} 4.0
sglang:num_running_reqs{dp_rank="1",priority="7",tp_rank="0"} 1.0
sglang:num_queue_reqs{dp_rank="1",priority=""} 2.0
sglang:token_usage{dp_rank="1"} 0.5
sglang:max_total_num_tokens{dp_rank="1"} 90000.0
sglang:page_size{dp_rank="1"} 1.0
sglang:realtime_tokens_total{dp_rank="1",mode="decode"} 8.0
sglang:realtime_tokens_total{dp_rank="1",mode="prefill_compute"} 70.0
sglang:realtime_tokens_total{dp_rank="1",mode="prefill_cache"} 600.0
sglang:prompt_tokens_total{is_streaming="true"} 5.0
"""
    )
    engine = scrape.engines[1]
    assert (engine.gauges, engine.progress) == (Gauges(4, 2, 0.5), (70, 8, 0.5))
    assert (engine.block_size, engine.capacity(2), list(scrape.engines)) == (16, 90_000, [1])
