"""Events captured from real vLLM predict the `cached_tokens` that it reported."""

import json
import lzma
from base64 import b64decode
from pathlib import Path

import msgspec
import pytest

from tests.support.index import Index, prompt, removed

FIXTURES = Path(__file__).parents[2] / "fixtures" / "events"


def read(path):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        return [json.loads(line) for line in lines]


def replay(path, placing):
    """(predicted, reported) for each request."""
    index, pairs = Index(), []
    for now, row in enumerate(read(path)):
        request = row.get("request") or row
        tokens = row.get("prompt_token_ids") or request.get("prompt") or []
        if row.get("step") == "full_report":  # it announces blocks again; the router strips that option
            continue
        several = tokens if tokens and isinstance(tokens[0], list) else [tokens]
        predicted, placements = 0, []
        for one in several:
            one = prompt(one, salt=request.get("cache_salt"))
            predicted += index.view.match(one).cached
            if placing or len(several) > 1:
                placements.append(index.view.place(one, now))
        if row["cached_tokens"] is not None:
            pairs.append((predicted, row["cached_tokens"]))
        for frame in row["frames"]:
            index.feed(b64decode(frame[2]))
        for placement in placements:
            index.view.release(placement, now, computed=True)
    index.view.check_integrity()
    assert index.ledger.counters.broken_events == index.ledger.counters.orphans == 0
    return pairs


def assert_all_predicted(pairs, count):
    assert len(pairs) == count
    assert [predicted for predicted, _ in pairs] == [reported for _, reported in pairs]


@pytest.mark.parametrize("placing", [False, True])
@pytest.mark.parametrize(
    ("name", "count"),
    [("hybrid-27b-churn", 110), ("v0.36-events", 14), ("v0.36-mamba", 8), ("v0.36-sliding-window", 8)],
)
def test_kept_captures(name, count, placing):
    assert_all_predicted(replay(FIXTURES / f"{name}.jsonl.xz", placing), count)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("h100/dense-8b-events.jsonl.xz", 12),
        ("h100/hybrid-27b-events.jsonl.xz", 12),
        ("vllm-capture/v0.32-events.jsonl", 14),
    ],
)
def test_larger_captures(shared_data, name, count):
    assert_all_predicted(replay(shared_data / name, placing=True), count)


@pytest.mark.parametrize(("model", "evicted_by"), [("dense-8b", 15), ("hybrid-27b", 12)])
def test_a_prompt_evicted_from_the_gpu_is_a_host_hit(shared_data, model, evicted_by):
    [capture] = read(shared_data / f"h100/{model}-offload-events.json.xz")
    reported = json.loads((shared_data / f"h100/{model}-offload-timings.json").read_text())[-1]
    index, tokens = Index(complete=False), [*capture["prompt"], 1]
    for frame in capture["frames"][:evicted_by]:
        index.feed(b64decode(frame[2]))
    assert index.match(tokens)[:2] == (0, reported["host_cached_tokens"])
    for frame in capture["frames"][evicted_by:]:
        index.feed(b64decode(frame[2]))
    assert index.match(tokens)[:2] == (reported["host_cached_tokens"], 0)


def test_offloaded_states_and_blocks_arrive_in_any_order():
    [capture] = read(FIXTURES / "hybrid-27b-offload-events.json.xz")
    index = Index(complete=False)
    for frame in capture["frames"]:
        index.feed(b64decode(frame[2]))
    assert index.match(capture["prompt"])[:2] == (1568, 0)
    on_gpu = msgspec.msgpack.decode(b64decode(capture["frames"][0][2]))[1]
    index.tell(*(removed(*event["block_hashes"], group_idx=event["group_idx"]) for event in on_gpu))
    assert index.match(capture["prompt"])[:2] == (0, 1568)
