import random

import msgspec
import pytest

from policies.index.updates import Group, Kind, Layout, Tier
from policies.index.view import CacheView
from replica.events import shelf
from replica.events.ledger import SNAPSHOT_KEYS, BrokenBatchError, Ledger
from tests.support.index import Index, batch, prompt, removed, stored, stub

TOKENS = list(range(64))
LONGER = [*TOKENS, 1]
FOUR = stored([1, 2, 3, 4], TOKENS)
CLEARED = {"type": "AllBlocksCleared"}
ATTENTION = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
MAMBA = {"group_idx": 0, "kv_cache_spec_kind": "mamba"}


@pytest.mark.parametrize("name", [lambda n: 2**64 - n, lambda n: -n, lambda n: bytes([n]) * 32])
@pytest.mark.parametrize("shapes", ["mmm", "aaa", "ama"])
def test_every_shape_gives_the_same_updates(name, shapes):
    def events(name):
        first, second = (
            stored(map(name, (1, 2)), TOKENS[:32]),
            stored(map(name, (3, 4)), TOKENS[32:], name(2)),
        )
        return first, second, removed(name(4))

    def as_array(event):
        return [*event.values(), *[None] * 6, "new"]

    shaped = [
        as_array(e) if s == "a" else e | {"new": [1]} for s, e in zip(shapes, events(name), strict=True)
    ]
    assert Ledger().apply(batch(*shaped)) == Ledger().apply(batch(*events(int)))


def test_the_oldest_arrays_have_no_medium_or_rank():
    index = Index()
    events = [["BlockStored", [1, 2, 3, 4], None, TOKENS, 16, None], ["BlockRemoved", [4]]]
    index.feed(msgspec.msgpack.encode([1.0, events]))
    assert index.cached(LONGER) == 48


def test_a_block_goes_with_its_last_copy():
    index = Index()
    index.tell(FOUR, stored([4], TOKENS[48:], parent=3))
    index.tell(removed(4))
    assert index.cached(LONGER) == 64
    index.tell(removed(4), removed(99))
    assert index.cached(LONGER) == 48


def test_a_block_removed_and_stored_again_in_one_batch_stays():
    index = Index()
    index.tell(FOUR)
    index.tell(removed(4), stored([4], TOKENS[48:], parent=3))
    assert index.cached(LONGER) == 64


@pytest.mark.parametrize(
    ("fields", "owner"),
    [
        ({"extra_keys": [["A"], None, None, None]}, {"salt": "A"}),
        ({"lora_name": "A", "lora_id": 1, "extra_keys": [["A"]] * 4}, {"adapter": "A"}),
        ({"lora_name": "A", "extra_keys": [["A", "A"], *[["A"]] * 3]}, {"adapter": "A", "salt": "A"}),
        ({"lora_id": 1}, None),
        ({"cache_salt": "A"}, {"salt": "A"}),
        ({"cache_salt": "A+media", "request_cache_salt": "A"}, {"salt": "A"}),
        ({"cache_salt": "media", "request_cache_salt": None}, {}),
        ({"lora_name": "A"}, {"adapter": "A"}),
    ],
)
def test_salts_and_adapters_match_only_their_own(fields, owner):
    index = Index()
    index.tell(FOUR | fields)
    for how in (
        {},
        {"salt": "A"},
        {"salt": "B"},
        {"adapter": "A"},
        {"adapter": "B"},
        {"adapter": "A", "salt": "A"},
    ):
        assert index.cached(LONGER, **how) == (64 if how == owner else 0)


@pytest.mark.parametrize("extra", [["image-hash", 3], b"embedding digest"])
def test_only_the_text_before_media_matches(extra):
    index = Index()
    index.tell(FOUR | {"extra_keys": [["salt"], None, [extra], None]})
    assert index.cached(LONGER, salt="salt") == 32


@pytest.mark.parametrize("order", ["state first", "attention first", "state a batch earlier"])
def test_a_sparse_state_finds_its_place_by_hash(order):
    tokens, index = list(range(3840)), Index()
    attention, state = (
        stored(range(1, 6), tokens, None, 768, **ATTENTION),
        stored([3], tokens, None, 768, **MAMBA),
    )
    if order == "state a batch earlier":
        index.tell(state)
        index.tell(attention)
    else:
        index.tell(*([state, attention] if order == "state first" else [attention, state]))
    assert index.ledger.layout == Layout(768, {0: Group(Kind.STATE), 1: Group(Kind.FULL)})
    match = index.match([*tokens, 1])
    assert (match.cached, match.shared, index.view.hybrid) == (3 * 768, 3840, True)
    index.tell(removed(3, group_idx=0))
    assert (index.match([*tokens, 1]).cached, index.match([*tokens, 1]).shared) == (0, 3840)


def test_a_window_of_smaller_blocks_is_read_at_the_attention_boundaries():
    index = Index()
    window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 16}
    index.tell(stored([30, 3, 40], TOKENS, None, 8, **window), FOUR | ATTENTION)
    assert (index.view.block_size, index.cached(LONGER)) == (16, 48)


def test_without_an_attention_group_placements_answer():
    index = Index()
    index.tell(stored([4], TOKENS, **MAMBA))
    index.view.release(index.view.place(prompt(LONGER), 0), 0, computed=True)
    index.view.tick(100)
    assert index.cached(LONGER) == 64


def test_parts_of_blocks_never_pass_for_the_block_size():
    index = Index()
    index.tell(stored([50], TOKENS[:4], block_size=4))
    index.tell(FOUR, stored([51], [9] * 4, parent=77, block_size=4), removed(50))
    assert (index.view.block_size, index.view.complete, index.cached(LONGER)) == (16, True, 64)
    assert (index.ledger.blocks, index.ledger.counters.orphans) == (4, 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"lookahead_token_ids": [[16], [32], [48], [1]]},
        {"token_ids": list(zip(TOKENS, LONGER[1:], strict=True))},
    ],
    ids=["vLLM", "SGLang"],
)
def test_under_speculation_a_hit_needs_the_next_token_too(fields):
    index = Index()
    index.tell(FOUR | fields)
    assert [index.cached([*TOKENS, last]) for last in (1, 2)] == [64, 48]


def test_a_chunk_in_host_memory_never_passes_for_the_block_size():
    index = Index(complete=False)
    index.tell(stored([77], range(256), block_size=256, medium="cpu"))
    index.tell(FOUR)
    assert (index.view.block_size, index.cached(LONGER)) == (16, 64)


@pytest.mark.parametrize(("seed", "group"), [(0, {}), (1, {"group_idx": 0}), (2, {"group_idx": 1})])
def test_the_short_way_and_batches_settled_together_agree_with_the_long_way(seed, group):
    draw, quick, slow = random.Random(seed), Index(), Index()
    for step in range(400):
        events = []
        for _ in range(draw.randrange(6)):
            chat, block = draw.randrange(3), draw.randrange(4)
            name = 10 * chat + block
            extra = [["image", 0]] if name == 21 else None
            store = stored([name], [name] * 4, name - 1 if block else None, 4, extra_keys=[extra])
            odd = [store | {"token_ids": [-1] * 4}, stub([name])]
            gone = [removed(name), removed(name), removed(name, name + 1), removed(name, medium="CPU")]
            event = draw.choice([store] * 3 + gone + odd * (chat == 2 and step > 200))
            events.append(event | group if "token_ids" in event or draw.random() < 0.9 else event)
        quick.ledger.read(batch(*events))
        for event in events:
            slow.ledger = Ledger.load(slow.ledger.dump())  # which starts on the long way
            slow.feed(batch(event))
        if step % 3 == 0:
            quick.view.apply(quick.ledger.settle())
            held = [
                {(c.tier, k) for u in one.ledger.snapshot() for c in u.changes for k in c.keys}
                for one in (quick, slow)
            ]
            assert held[0] == held[1]
            assert quick.view.blocks() == slow.view.blocks()


def test_replies_go_on_when_their_tips_have_been_forgotten(monkeypatch):
    monkeypatch.setattr(shelf, "MAX_TIPS", 4)
    index, chats = Index(), range(1, 11)
    for block in range(4):
        for chat in chats:
            name = 10 * chat + block
            index.tell(stored([name], [chat] * 4, name - 1 if block else None, 4))
            assert all(len(one.tips) <= 4 for one in index.ledger._shelves.values())
    assert [index.cached([chat] * 17) for chat in chats] == [16] * 10


def test_sglang_pages_of_one_token_and_its_media():
    index = Index()
    pages = stored([-5, 6, -7], [1, 2, 3], block_size=1, session_id="s")
    index.tell(pages, pages | {"medium": "CPU_PINNED"}, pages | {"medium": "EXTERNAL"}, removed(6, -7))
    assert index.match([1, 2, 3, 4])[:3] == (1, 2, 0)
    index.tell(CLEARED)
    assert (index.cached([1, 2, 3, 4]), index.ledger.counters.ignored_events) == (0, 1)


def test_a_stub_can_come_after_the_gpu_copy_has_gone():
    index = Index()
    index.tell(FOUR)
    index.tell(removed(4, 3, 2, 1))
    index.tell(stub([1, 2, 3]), stub([3]))
    assert index.match(LONGER)[:2] == (0, 48)
    index.tell(removed(3, medium="CPU"))
    assert index.match(LONGER)[:2] == (0, 32)


def test_a_host_event_without_the_salt_does_not_leak_across_tenants():
    index = Index()
    index.tell(
        FOUR | {"extra_keys": [["A"], None, None, None]}, FOUR | {"medium": "CPU"}, removed(1, 2, 3, 4)
    )
    assert (index.match(LONGER, salt="A").host, index.cached(LONGER)) == (64, 0)


def test_a_clear_makes_the_ledger_complete_and_spares_the_host_tier():
    index = Index(complete=False)
    index.tell(FOUR, stub([1, 2]))
    assert not index.view.complete
    index.tell(CLEARED, stored([1], TOKENS[:16]))
    assert index.view.complete
    assert index.match(LONGER)[:2] == (16, 16)


def test_after_a_restart_old_hashes_mean_nothing():
    index = Index()
    index.tell(FOUR)
    index.view.apply(index.ledger.clear(complete=True))
    index.tell(stored([4], TOKENS[48:], parent=3))
    assert (index.cached(LONGER), index.ledger.blocks) == (0, 0)


@pytest.mark.parametrize(
    "payload", [b"", b"\xc1", b"\x01", batch(FOUR)[:-9], b"\x92\x01\xdd\xff\xff\xff\xff"]
)
def test_a_broken_batch_is_counted_and_the_next_applied(payload):
    index = Index()
    with pytest.raises(BrokenBatchError, match="not a msgpack array"):
        index.feed(payload)
    index.tell(FOUR)
    assert (index.ledger.counters.broken_batches, index.cached(LONGER)) == (1, 64)


@pytest.mark.parametrize(
    "bad",
    [
        7,
        {},
        [],
        removed("x"),
        stored([9], [-1] * 16),
        stored([9], ["a"] * 16),
        stored([9], [1] * 5),
        FOUR | {"group_idx": -1},
    ],
)
def test_a_bad_event_costs_only_itself(bad):
    index = Index()
    index.tell(stored([1, 2], TOKENS[:32]), bad, {"type": "New"}, stored([3, 4], TOKENS[32:], parent=2))
    counters = index.ledger.counters
    assert (index.cached(LONGER), counters.broken_events, counters.ignored_events) == (64, 1, 1)


def test_a_snapshot_is_in_pieces_and_frozen_when_asked_for():
    index, count = Index(), 2 * SNAPSHOT_KEYS + 1
    index.tell(stored(range(1, count + 1), range(count), block_size=1))
    snapshot, view = index.ledger.snapshot(), CacheView()
    index.tell(removed(5))
    for piece in snapshot:
        assert not view.complete
        assert sum(len(change.keys) for change in piece.changes) <= SNAPSHOT_KEYS
        view.apply(piece)
    assert (view.complete, view.match(prompt(range(count + 1))).cached) == (True, count)


def test_a_loaded_ledger_resumes_and_holds_no_tokens_or_salts():
    index, secret = Index(), 0x5EC2E7AB
    tokens = [secret] * 64
    index.tell(
        stored([1, 2, 3], tokens[:48], extra_keys=[["pepper"], None, None]), stored([3], tokens[:16], 2)
    )
    dump = index.ledger.dump()
    assert not any(part in dump for part in (b"pepper", secret.to_bytes(4), secret.to_bytes(4, "little")))
    index.ledger = Ledger.load(dump)
    index.tell(removed(3), stored([4], tokens[:16], parent=3))
    assert (index.ledger.complete, index.cached([*tokens, 1], salt="pepper")) == (True, 64)


def test_a_dump_that_is_damaged_or_newer_is_refused():
    dump = Ledger().dump()
    newer = msgspec.msgpack.encode(msgspec.msgpack.decode(dump) | {"version": [99, 1]})
    for data in (b"", dump[:-1], newer):
        with pytest.raises(ValueError, match="version"):
            Ledger.load(data)


def test_entries_return_to_zero_and_stop_at_the_cap(monkeypatch):
    monkeypatch.setattr(shelf, "MAX_WAITING", 100)
    index, sizes = Index(), []
    index.ledger = Ledger(max_blocks=1000)
    for start in range(1, 40_000, 500):
        hashes = range(start, start + 500)
        index.feed(batch(stored(hashes, hashes, block_size=1), stub(-one for one in hashes)))
        assert index.view.blocks()[Tier.GPU] == index.ledger.blocks <= 1000
        sizes.append(len(index.ledger.dump()))
    assert max(sizes[40:]) < 1.5 * max(sizes[:40])
    index.tell(removed(*range(38_000, 40_001)))
    assert index.view.blocks()[Tier.GPU] == index.ledger.blocks == 0


@pytest.mark.parametrize("seed", range(3))
def test_fuzz_no_payload_crashes_or_parts_the_view_from_the_ledger(seed):
    draw, index = random.Random(seed), Index()
    tokens = [1, 2, 3, 4]
    good = [
        stored([1, 2], tokens, None, 2, extra_keys=[["salt"], [["image", 0]]], lora_name="a", **ATTENTION),
        stored([3, 4], tokens, 2, 2, lookahead_token_ids=None, cache_salt=None, **ATTENTION),
        stored([2], tokens, None, 2, kv_cache_spec_sliding_window=None, **MAMBA),
        stub([1, 4], group_idx=1),
        removed(2, 3, group_idx=1),
        CLEARED,
    ]
    junk = [
        None,
        True,
        -1,
        0,
        1,
        2**63,
        1.5,
        "",
        "CPU",
        "sliding_window",
        b"x",
        [],
        [[]],
        [[1]],
        [None],
        [{}],
        {},
    ]
    junk += [[[1, 2]] * 4, [[1], 2, 3, 4], [{"a": 1}] * 4, [[{"a": [b""]}]], [[2**40]], [1.0] * 4]
    for _ in range(1500):
        events = [dict(draw.choice(good)) for _ in range(3)]
        events[0][draw.choice(list(events[0]))] = draw.choice(junk)
        payload = bytearray(batch(*(list(e.values()) if draw.random() < 0.2 else e for e in events)))
        for _ in range(draw.choice([0, 0, 1, 3])):
            payload[draw.randrange(len(payload))] = draw.randrange(256)
        try:
            index.feed(bytes(payload))
        except BrokenBatchError:
            continue
        index.match([*tokens, *tokens, 1], salt="salt", adapter="a")
    index.view.check_integrity()
    assert Ledger.load(index.ledger.dump()).blocks == index.ledger.blocks >= sum(index.view.blocks().values())
    assert min(index.ledger.counters.broken_events, index.ledger.counters.broken_batches) > 100
