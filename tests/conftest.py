"""Fixtures for every test. Helpers that are not fixtures are in tests/support."""

import gc
import logging
import os
from pathlib import Path

import pytest

from tests.support import ports
from tests.support.redis_server import RedisServer
from tests.support.vllm import TOOL_FLAGS, run_vllm, running_replicas


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting garbage during so many imports takes seconds, and finds little."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share servers go to one worker, so that each server starts once.

    The quick ones come last, so that no worker is left alone with a slow one.
    """
    groups, slow = {}, set()
    for item in items:
        groups[item] = "vllm_pair" if "vllm_pair" in item.fixturenames else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(groups[item]))
        if item.get_closest_marker("vllm") or item.get_closest_marker("integration"):
            slow.add(groups[item])
    items.sort(key=lambda item: (groups[item] != "vllm_pair", groups[item] not in slow))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """With vLLM imported, a full collection stops a router in this process for longer than its timeouts."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def same_logging():
    """A command that runs in this process sets up its logs, which would reach whichever test came next."""
    handlers = list(logging.root.handlers)
    yield
    for package in ("replica", "router", "loadgen"):
        logging.getLogger(package).setLevel(logging.NOTSET)
    for handler in logging.root.handlers[:]:
        if type(handler) is logging.StreamHandler and handler not in handlers:
            logging.root.removeHandler(handler)


@pytest.fixture
def free_port():
    """For more than one, call `tests.support.ports.free_port`."""
    return ports.free_port()


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    """A real, empty Redis of this test's own."""
    return redis_server.url


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public traces, templates and captures that are too large to keep here."""
    if not (folder := os.environ.get("KVROUTE_TEST_DATA")):
        pytest.skip("KVROUTE_TEST_DATA is not set")
    assert Path(folder).is_dir(), f"KVROUTE_TEST_DATA names {folder}, which is not a folder"
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def vllm_pair():
    """Two real replicas for the whole run. Their caches are never cold, so tests use unique prompts."""
    if running := running_replicas():
        yield running
    else:
        # In bfloat16 even a greedy reply may change with its batch, or with where its prompt was cut.
        with run_vllm(*TOOL_FLAGS, "--dtype", "float32", count=2) as started:
            yield started
