import hashlib
import json

import pytest

from replica.command.errors import UsageError
from replica.command.options import parse
from router.settings import Settings
from router.tenants import directory
from router.tenants.directory import Directory
from router.tenants.tenant import Bucket, Tenant
from tests.support.scripted import chat, completion, rig
from tests.support.waiting import eventually_async

TENANTS = f"""
secret: sixteen-or-more-characters
tenants:
  a: {{keys: [key-a, "sha256:{hashlib.sha256(b"key-a2").hexdigest()}"], priority: 5, best_priority: 2}}
  b: {{keys: [key-b], group: a}}
  c: {{keys: [key-c], group: a, requests_per_minute: 2}}
"""


@pytest.fixture
def tenants_file(tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(TENANTS)
    return path


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def salt_of(r, key, **fields):
    assert (await r.post(chat(**fields), headers=bearer(key))).status == 200
    return json.loads(r.seen[-1].body)["cache_salt"]


async def test_tenants_share_a_salt_only_within_a_group(tenants_file):
    async with rig(1, "--tenants-file", tenants_file) as r:
        a, a2, b, c = [await salt_of(r, key) for key in ("key-a", "key-a2", "key-b", "key-c")]
        assert a == a2 != b == c
        assert await salt_of(r, "key-b", cache_salt=a) not in (a, b)
        assert not any("authorization" in seen.headers for seen in r.seen)


async def test_without_tenants_no_salt_is_added_and_the_clients_key_passes():
    async with rig() as r:
        await r.post(headers=bearer("for-vllm"))
        assert json.loads(r.seen[0].body) == chat()
        assert r.seen[0].headers["authorization"] == "Bearer for-vllm"


async def test_a_key_is_needed_for_all_but_the_probes():
    async with rig(1, "--api-key", "one", "two", "--worker-api-key", "inner") as r:
        assert [(await r.post(headers=h)).status for h in ({}, bearer("inner"), bearer(""))] == [401] * 3
        assert (await r.call("GET", r.url + "/v1/models")).status == 401
        assert (await r.call("GET", r.url + "/health")).status == 200
        assert [(await r.post(headers=h)).status for h in (bearer("one"), {"x-api-key": "two"})] == [200] * 2
        assert [(s.headers["authorization"], s.headers.get("x-api-key")) for s in r.seen] == [
            ("Bearer inner", None)
        ] * 2


async def test_a_tenant_over_its_rate_is_told_when_to_return(tenants_file):
    async with rig(1, "--tenants-file", tenants_file) as r:
        responses = [await r.post(headers=bearer("key-c")) for _ in range(3)]
        assert [response.status for response in responses] == [200, 200, 429]
        assert 1 <= int(responses[2].headers["retry-after"]) <= 30
        assert (await r.post(headers=bearer("key-b"))).status == 200


async def test_keys_reload_and_a_broken_file_changes_nothing(tenants_file, monkeypatch, caplog):
    monkeypatch.setattr(directory, "RECHECK_SECS", 0.01)
    async with rig(1, "--tenants-file", tenants_file) as r:
        before = await salt_of(r, "key-a")
        tenants_file.write_text("tenants: [")
        await eventually_async(lambda: "stay as they were" in caplog.text)
        assert await salt_of(r, "key-a") == before
        tenants_file.write_text(TENANTS.replace("key-a,", "key-new,"))
        await eventually_async(lambda: r.router.tenants.identify({b"x-api-key": b"key-new"}))
        assert await salt_of(r, "key-new") == before
        assert (await r.post(headers=bearer("key-a"))).status == 401


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("group: a}", "grup: a}", "tenants.b.grup is not a setting; did you mean group?"),
        ("keys: [key-b]", "key: [key-b]", "tenants.b.key is not a setting; did you mean keys?"),
        ("key-b", "key-c", "b and c have a key in common"),
        ("key-b", "'sha256:abcd'", "tenants.b.keys: sha256: takes 64 hex digits"),
        ("sixteen-or-more-characters", "short", "16+ characters"),
        ("  c:", "  b:", "line 6: b is given twice"),
    ],
)
def test_a_wrong_file_names_the_place_and_no_key(tenants_file, old, new, message):
    tenants_file.write_text(TENANTS.replace(old, new))
    with pytest.raises(UsageError) as raised:
        Directory(Settings(tenants_file=tenants_file))
    assert message in str(raised.value)
    assert "key-" not in str(raised.value)


def test_a_wrong_digest_in_a_flag_names_the_flag(tenants_file):
    for file in (None, tenants_file):
        with pytest.raises(UsageError, match=r"^--api-key: .*sha256: takes 64 hex digits"):
            Directory(parse(Settings, ["--api-key=sha256:abc", *[f"--tenants-file={file}"] * bool(file)], ""))


def test_a_client_may_lower_its_priority_but_raise_it_only_to_the_cap():
    tenant = Tenant(priority=5, best_priority=2)
    assert [tenant.priority_of(asked) for asked in (None, 9, 3, -100)] == [5, 9, 3, 2]


@pytest.mark.parametrize("routers", [1, 4])
def test_routers_divide_a_rate_limit(routers):
    tenant = Tenant(prompt_tokens=Bucket(per_second=1000, burst=1000))
    allowed = sum(100 for tick in range(10_000) if not tenant.charge(100, routers, now=tick / 100))
    assert allowed * routers == pytest.approx(101_000, rel=0.01)


async def test_tokens_that_the_router_did_not_see_are_charged_from_the_usage(tenants_file):
    async def costly(seen):
        seen.reply(completion(prompt_tokens=5000, completion_tokens=1))

    tenants_file.write_text(TENANTS.replace("requests_per_minute: 2", "prompt_tokens_per_minute: 1000"))
    async with rig(1, "--tenants-file", tenants_file) as r:
        r.script(costly)
        assert [(await r.post(headers=bearer("key-c"))).status for _ in range(2)] == [200, 429]
