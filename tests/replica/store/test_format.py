import random
from array import array

import pytest

from policies.index.updates import Change, Group, Kind, Layout, Tier, Update
from replica.store import format as fmt
from replica.store.connection import redis_url

UPDATES = [
    Update(reset=True, layout=Layout(16, {0: Group(Kind.FULL), 1: Group(Kind.WINDOW, 512)}, lookahead=1)),
    Update([Change(1, Tier.HOST, True, array("Q", [1, 2**64 - 1]))], complete=True),
]


def test_updates_come_back_as_they_went():
    assert fmt.decode_entry(fmt.encode_entry(UPDATES)) == UPDATES
    assert fmt.decode_snapshot(fmt.encode_snapshot(fmt.Cursor(9, 4), UPDATES)) == ((9, 4), UPDATES)


def test_version_one_keeps_its_names_and_bytes():
    assert fmt.names("http://gpu:8000", None).stream == "kvroute:{http://gpu:8000@0}:stream"
    entry = fmt.encode_entry([Update([Change(0, Tier.GPU, False, array("Q", [1]))])])
    assert entry.hex() == "0101" + "91919491940000c2c408" + "0100000000000000" + "c2c0c0"


def test_items_that_a_later_release_appends_are_ignored():
    assert fmt.decode(b"\1\1\x95\1\2\3\x94\0\0\0\0\xa3new", fmt.Lease) == fmt.Lease(1, 2, 3, (0, 0, 0, 0))


@pytest.mark.parametrize("header", [b"\2\1", b"\1\2"])
def test_another_version_is_named(header):
    with pytest.raises(fmt.UnknownVersionError, match=f"format {header[0]}.{header[1]}"):
        fmt.decode_entry(header + fmt.encode_entry(UPDATES)[2:])


@pytest.mark.parametrize(
    ("decode", "sound"),
    [
        (fmt.decode_entry, fmt.encode_entry(UPDATES)),
        (fmt.decode_snapshot, fmt.encode_snapshot(fmt.Cursor(9, 4), UPDATES)),
        (lambda data: fmt.decode(data, fmt.Lease), fmt.encode(fmt.Lease(1, 2, 3, (4, 5, 6, 7)))),
        (lambda data: fmt.decode(data, fmt.Checkpoint), fmt.encode(fmt.Checkpoint(1, 2, (3, 4), 5.0, b"x"))),
        (lambda data: fmt.decode(data, fmt.Report), fmt.encode(fmt.Report("router", {"model": b"load"}))),
    ],
    ids=["entry", "snapshot", "lease", "checkpoint", "report"],
)
def test_damaged_bytes_raise_only_format_errors(decode, sound):
    rng, refused = random.Random(0), 0
    for _ in range(5000):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            noise = rng.choice(
                [rng.randbytes(1), rng.randbytes(5), b"", b"\xdd\xff\xff\xff\xff", b"\x91" * 2000]
            )
            data[at : at + rng.choice([0, 1, 1, 50])] = noise
        try:
            decode(bytes(data))
        except fmt.FormatError:
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@host",
        "redis://:hunter2/x@host",
        "redis://:12#hunter2@host",
        "redis://:hunter2@host:port",
        "redis://:hunter2@host?colour=red",
        "redis://:hunter2@host?protocol=3",
        "redis://:hunter2@host?protocol=hunter2",
        "redis://:hunter2@host?decode_responses=True",
        "redis://:hunter2@host?ssl_ca_certs=/ca.pem",
    ],
)
def test_a_wrong_url_is_refused_without_its_password(url):
    with pytest.raises(ValueError, match=r"(?i)redis") as caught:
        redis_url(url)
    assert "hunter2" not in str(caught.value)
