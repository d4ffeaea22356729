"""The edits that we make to a body, and those that we must not."""

import gzip
import json
import zlib
from compression import zstd

import httpx
import pytest
from msgspec import UNSET

from router.apis.routes import ROUTES
from router.prompts.bodies.members import append, edit
from router.prompts.call import Salting, UnsafeBodyError
from router.prompts.reader import PromptReader
from tests.support.prompts import AGENT, CHAT, MESSAGES, read, reader_with, spec_with

TENANT = Salting(b"secret", "a")
MESSAGE = '"messages": [ {"role":"user", "content":"caf\\u00e9"} ]'
AUDIO = "/v1/audio/transcriptions"


@pytest.fixture
def reader():
    reader = PromptReader(max_body_bytes=100_000)
    yield reader
    reader.close()


def sent(call):
    return b"".join(call.body)


@pytest.mark.parametrize(
    "body",
    [
        f'{{ "z": 1.50, {MESSAGE}, "vllm_xargs": {{"a": 1}}, "kv_transfer_params": null, "z": 2 }}\n',
        f'{{"temperature": NaN, "max_tokens": "many", {MESSAGE}}}',
        '{"messages": [{"role": "user", "content": "kv_cache_report_mode \\ud800"}]}',
        *("", "{", "[]", "null", '{"messages": 3}'),
    ],
)
async def test_a_safe_body_is_passed_untouched(reader, body):
    call = await read(reader, CHAT, body.encode())
    assert (sent(call), call.edited) == (body.encode(), False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "options",
    [
        '"vllm_xargs": {"keep": 1.0, "kv_cache_report_mode": "full"}',
        '"vllm_x\\u0061rgs": {"kv_cache_report_mod\\u0065": "full", "keep": 1.0}',
        '"vllm_xargs": {"kv_cache_report_mode": "full"}, "vllm_xargs": {"keep": 1.0}',
        '"vllm_xargs": {"kv_cache_report_mode": "full", "keep": 1.0, "kv_cache_report_mode": "full"}',
        '"x": [NaN, "\\udc00"], "vllm_xargs": {"keep": 1.0, "kv_cache_report_mode": "full"}',
        '"kv_transfer_params": {"prompt_token_ids": ["full"], "keep": 1.0}',
        '"sampling_params": {"extra_args": {"kv_cache_report_mode": "full", "keep": 1.0}}',
    ],
)
async def test_unsafe_options_are_stripped_however_they_are_spelled(reader, options, encoding):
    call = await read(reader, CHAT, f'{{"z": 1.50, {options}, "model": "m", {MESSAGE}}}'.encode(encoding))
    assert call.edited
    assert b"full" not in sent(call)
    assert sent(call).startswith(b'{"z":1.50,')
    assert b'{"keep":1.0}' in sent(call) or b'{"keep": 1.0}' in sent(call)
    assert sent(call).endswith(MESSAGE.replace(": ", ":", 1).encode() + b"}")
    assert (call.model, call.tokens) == ("m", "\n<user>\ncaf\u00e9".encode())


async def test_a_salt_is_the_tenants_and_the_clients_together(reader):
    salts = []
    for salting in (TENANT, Salting(b"secret", "b"), Salting(b"other", "a")):
        for own in ("", ', "cache_salt": "x"', ', "cache_salt": "x", "cache_s\\u0061lt": "y", "t": NaN'):
            call = await read(reader, CHAT, f'{{"model": "m", {MESSAGE}{own}}} \n'.encode(), salting=salting)
            assert json.loads(sent(call))["cache_salt"] == call.salt
            assert sent(call).count(b"cache_s") == 1
            assert MESSAGE.partition(": ")[2].encode() in sent(call)
            salts.append(call.salt)
    assert len(set(salts)) == 9
    for body in (b"{}", b'{"cache_salt": null}', '{"model": "m"}'.encode("utf-16")):
        assert json.loads(sent(await read(reader, CHAT, body, salting=TENANT)))["cache_salt"] == salts[0]
    borrowed = await read(reader, CHAT, {"cache_salt": salts[3]}, salting=TENANT)
    assert borrowed.salt not in salts


async def test_every_api_that_uses_the_cache_is_salted_or_closed(reader):
    closed = set()
    for path, api in ROUTES.items():
        try:
            call = await read(reader, path, {"model": "m"}, salting=TENANT)
        except UnsafeBodyError:
            closed.add(path)
        else:
            assert ("cache_salt" in json.loads(sent(call))) == api.uses_cache
    assert closed == {"/cohere/v2/chat", "/v2/embed", AUDIO, "/v1/audio/translations"}


async def test_an_engine_that_would_ignore_the_salt_is_not_trusted(reader):
    assert (await read(reader, MESSAGES, {}, salting=TENANT._replace(engine=(0, 36)))).salt
    with pytest.raises(UnsafeBodyError, match="closed"):
        await read(reader, MESSAGES, {}, salting=TENANT._replace(engine=(0, 26)))


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"cache_salt": 5}', b"\x1f\x8b"])
async def test_a_body_that_cannot_be_salted_is_refused(reader, body):
    with pytest.raises(UnsafeBodyError) as refusal:
        await read(reader, CHAT, body, salting=TENANT)
    assert refusal.value.status == 400


async def test_nesting(reader):
    def nested(depth):
        return b'{"model":"m","x":%s%s}' % (b"[" * depth, b"]" * depth)

    assert (await read(reader, CHAT, nested(500))).model == "m"
    with pytest.raises(UnsafeBodyError, match="nested too deeply"):
        await read(reader, CHAT, nested(500_000))


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        (b"gzip", gzip.compress),
        (b"GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        (b"deflate", zlib.compress),
        (b"deflate", lambda data: zlib.compress(data, wbits=-15)),
        (b"zstd", zstd.compress),
    ],
)
async def test_compressed_bodies(reader, encoding, compress):
    body, headers = f'{{"model": "m", {MESSAGE}}}'.encode(), {b"content-encoding": encoding}
    call = await read(reader, CHAT, compress(body), headers)
    assert (sent(call), call.edited, call.model) == (body, True, "m")
    cut = await read(reader, CHAT, compress(body)[:-5], headers)
    assert (cut.edited, cut.fallback) == (False, "unreadable")
    with pytest.raises(UnsafeBodyError) as refusal:
        await read(reader, CHAT, compress(b" " * 100_001), headers)
    assert refusal.value.status == 413


async def test_a_false_encoding_hides_nothing(reader):
    body = {"vllm_xargs": {"kv_cache_report_mode": "full"}}
    assert sent(await read(reader, CHAT, body, {b"content-encoding": b"gzip"})) == b'{"vllm_xargs":{}}'


def upload(audio, **values):
    request = httpx.Request("POST", "http://127.0.0.1/", data=values, files={"file": ("a.wav", audio)})
    return request.read(), {b"content-type": request.headers["content-type"].encode()}


async def test_uploads(reader):
    body, headers = upload(b"RIFF\r\n\r\n" * 9000, model="m", stream="true")
    call = await read(reader, AUDIO, body, headers)
    assert (sent(call), call.model, call.streamed) == (body, "m", True)
    assert call.tokens == (await read(reader, AUDIO, *upload(b"RIFF\r\n\r\n" * 9000))).tokens != b""

    options = '{"kv_cache_report_mode": "full", "k": "\u00e9"}'
    body, headers = upload(b"RIFF", vllm_xargs=options)
    call = await read(reader, AUDIO, body, headers)
    assert sent(call) == body.replace(options.encode(), '{"k":"\u00e9"}'.encode())


async def test_tenants_may_upload_to_a_model_with_no_prefix_cache():
    reader = await reader_with(spec_with(AGENT)._replace(caches_prefixes=False))
    assert not (await read(reader, AUDIO, *upload(b"RIFF", model="m"), salting=TENANT)).edited


@pytest.mark.parametrize("piece", [1, 1000, 5000, 50_000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize(
    "text", ["{}", "{ }\n", json.dumps({"id": "own", "a": "}" * 20_000}) + " \r\n" * 3000], ids=len
)
def test_append(text, piece, encoding):
    data = text.encode(encoding)
    body = [data[at : at + piece] for at in range(0, len(data), piece)]
    assert json.loads(b"".join(append(body, "id", "ours"))) == json.loads(text) | {"id": "ours"}
    assert b"".join(body) == data


@pytest.mark.parametrize("body", [[], [b"[]"], [b'{"a":1'], ["[]".encode("utf-16-be")]])
def test_append_takes_only_an_object(body):
    with pytest.raises(ValueError, match="not a JSON object"):
        append(body, "id", "ours")


def test_edit():
    body = [b'{"a": 1.0, "b": [ 1', b' ], "c": NaN}']
    assert edit(body, {"a": UNSET, "c": "x", "d": None}) == [b'{"b":[ 1 ],"c":"x","d":null}']
    with pytest.raises(ValueError, match="not a JSON object"):
        edit([b"[]"], {})


@pytest.mark.parametrize("key", ["uuid", "\\u0075uid", "uui\\u0064"])
async def test_tenants_cannot_name_each_others_cached_media(reader, key):
    part = f'{{"type": "image_url", "image_url": null, "{key}": "logo"}}'
    call = '{"type": "tool_use", "input": {"uuid": "1", "content": [{"uuid": "2"}]}}'
    body = f'{{"model": "m", "messages": [{{"role": "user", "content": [{part}, {call}]}}]}}'.encode()

    async def parts_for(salting):
        return json.loads(sent(await reader.read(ROUTES[CHAT], [body], {}, salting)))["messages"][0][
            "content"
        ]

    a, again, b, plain = [await parts_for(each) for each in (TENANT, TENANT, Salting(b"secret", "b"), None)]
    assert a == again
    assert len({a[0]["uuid"], b[0]["uuid"], plain[0]["uuid"]}) == 3
    assert a[1] == plain[1] == json.loads(call)


@pytest.mark.parametrize(
    "body",
    [
        b'{"\xff":1,"messages":[]}',
        b'{"model":"m","messages":[{"role":"user","content":[{"uuid":"a","text":"\xff"}]}]}',
        b'{"model":"m","messages":[{"role":"user","content":[{"uuid":%s}]}]}' % (b"1" * 5000),
    ],
    ids=["key", "text", "number"],
)
async def test_json_that_only_the_decoder_accepts_cannot_be_salted(body):
    with pytest.raises(UnsafeBodyError, match="not valid JSON"):
        await read(PromptReader(), CHAT, body, salting=Salting(b"k", "g"))


async def test_odd_parameters_in_a_form():
    path, body = (
        "/v1/audio/transcriptions",
        b"--a\r\nContent-Disposition: x; name*=a; name*0=b\r\n\r\nx\r\n--a--",
    )
    call = await read(PromptReader(), path, body, {b"content-type": b"multipart/form-data; boundary=a"})
    assert b"".join(call.body) == body
    for boundary in (b"boundary*=a; boundary*0=b", b"boundary*=idna''%ff", b"Boundary*0=a"):
        with pytest.raises(UnsafeBodyError, match="boundary"):
            await read(PromptReader(), path, body, {b"content-type": b"multipart/form-data; " + boundary})
