import socket
import tempfile

import httpx
import pytest

from replica.events.sources import EventSource, boot_time, discover, from_flags, named_source


def serving(pages):
    def answer(request):
        page = pages.get(request.url.path)
        if page is None:
            return httpx.Response(404)
        return httpx.Response(200, text=page) if isinstance(page, str) else httpx.Response(200, json=page)

    return httpx.AsyncClient(transport=httpx.MockTransport(answer))


@pytest.mark.parametrize(
    ("url", "configured", "reached", "listens"),
    [
        ("http://gpu:8000", "tcp://*:5557", "tcp://gpu:5557", True),
        ("http://[fd00::1]:8000", "tcp://[::]:5557", "tcp://[fd00::1]:5557", True),
        ("http://gpu:8000", "tcp://127.0.0.1:5557", "tcp://gpu:5557", False),
        ("http://127.0.0.1:8000", "tcp://localhost:5557", "tcp://127.0.0.1:5557", False),
        ("http://127.0.0.1:8000", "tcp://0.0.0.0:5557", "tcp://127.0.0.1:5557", False),
        ("http://gpu:8000", "tcp://10.0.0.9:5557", "tcp://10.0.0.9:5557", False),
    ],
)
async def test_vllm_addresses_are_as_seen_from_here(url, configured, reached, listens):
    config = {"endpoint": configured, "replay_endpoint": configured, "topic": "kv", "hwm": 5}
    sources = await discover(serving({"/kv_event_sources": {"2": config}}), url)
    assert sources == {2: EventSource(reached, reached, "kv")}
    assert sources[2].listens == listens


async def test_an_ipc_endpoint_counts_only_if_it_is_here():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        config = {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}
        client = serving({"/kv_event_sources": {"0": config}})
        assert await discover(client, "http://gpu:8000") == {}
        listener.bind(f"{folder}/events")
        assert await discover(client, "http://gpu:8000") == {0: EventSource(config["endpoint"])}


async def test_sglang_names_its_ranks_by_base_port():
    events = {
        "endpoint_host": "*",
        "endpoint_port_base": 5557,
        "replay_endpoint_port_base": 6000,
        "dp_size": 2,
    }
    assert await discover(serving({"/server_info": {"kv_events": events}}), "http://gpu:8000") == {
        0: EventSource("tcp://gpu:5557", "tcp://gpu:6000"),
        1: EventSource("tcp://gpu:5558", "tcp://gpu:6001"),
    }


@pytest.mark.parametrize(
    "page",
    [
        None,
        "<html>",
        {},
        [],
        {"kv_events": None},
        {"0": {"endpoint": "inproc://x"}},
        {"0": {"endpoint": "tcp://*:0"}},
        {"0": {"endpoint": "ipc://\0"}},
        {"0": {"endpoint": "tcp://*:5557", "publisher": "null"}},
    ],
)
async def test_other_answers_name_no_source(page):
    assert await discover(serving({"/kv_event_sources": page, "/server_info": page}), "http://gpu:8000") == {}


async def test_the_boot_time_comes_from_the_metrics():
    metrics = "# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds 1.79e+09\n"
    assert await boot_time(serving({"/metrics": metrics}), "http://gpu:8000") == 1.79e9
    assert await boot_time(serving({}), "http://gpu:8000") is None


def test_ranks_follow_on_both_ports():
    source = EventSource("tcp://gpu:5557", "tcp://gpu:6000", "kv")
    flags = ("http://gpu:8000", [source.endpoint], [source.replay_endpoint])
    assert from_flags(*flags, None, "kv") == source
    assert from_flags(*flags, 2, "kv") == EventSource("tcp://gpu:5559", "tcp://gpu:6002", "kv")
    with pytest.raises(ValueError, match="one endpoint for each rank"):
        from_flags("http://gpu:8000", ["ipc:///tmp/events"], [], 1)


def test_a_flag_names_each_rank_or_only_the_first():
    url, endpoints = named_source("http://gpu:8000/v1=tcp://*:5557, tcp://other:7000")
    assert url == "http://gpu:8000"
    assert from_flags(url, endpoints, [], None) == EventSource("tcp://gpu:5557")
    assert from_flags(url, endpoints, ["tcp://*:6000"], 1) == EventSource(
        "tcp://other:7000", "tcp://gpu:6001"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tcp://gpu:5557", "URL=ENDPOINT"),
        ("gpu:8000=tcp://gpu:5557", "did you mean http://gpu:8000"),
        ("http://gpu:8000=gpu:5557", "'gpu:5557' is not an event endpoint"),
        ("http://gpu:8000=tcp://gpu:99999", "not an event endpoint"),
        ("http://gpu:8000=tcp://gpu:5557,", "'' is not an event endpoint"),
    ],
)
def test_a_wrong_flag_says_what_is_wrong(text, message):
    with pytest.raises(ValueError, match=message):
        named_source(text)
