"""`kvroute doctor` as it is typed: on emulated replicas, and on real vLLM."""

import asyncio
import json
import logging
import os

import pytest

from replica.command.errors import UsageError
from router.doctor.command import main
from router.doctor.findings import Report, fault, ok, sum_up
from router.doctor.printing import show
from tests.support.planted import emulated, router_for
from tests.support.routers import run_router


@pytest.fixture
def doctor(capsys, monkeypatch):
    for name in os.environ:
        if name.startswith("KVROUTE_") and not name.startswith("KVROUTE_TEST"):
            monkeypatch.delenv(name)

    async def run(*flags):
        return await asyncio.to_thread(main, [*map(str, flags)], "kvroute doctor"), capsys.readouterr().out

    yield run
    logging.disable(logging.NOTSET)


def statuses(output):
    return {check["name"]: check["status"] for check in json.loads(output)["checks"]}


@pytest.mark.integration
async def test_through_a_router_with_its_admin_key(doctor):
    async with emulated({}) as replicas, router_for(replicas, "--admin-key", "k") as router:
        flags = "--admin-url", router.admin_url, "--admin-key", "k"
        code, output = await doctor(*flags)
        assert (code, output.splitlines()[-1]) == (0, "1 warning.")
        assert "Leave out --tokenizer none" in output
        assert (await doctor(*flags, "--strict"))[0] == 1
        with pytest.raises(UsageError, match="wants its admin key"):
            await doctor(*flags[:2])
        with pytest.raises(UsageError, match="is not a router's admin port"):
            await doctor("--admin-url", router.url)


@pytest.mark.integration
async def test_from_a_routers_config_file_with_no_router(doctor, tmp_path, free_port):
    async with emulated({}) as (replica,):
        dead, config = f"http://127.0.0.1:{free_port}", tmp_path / "router.yaml"
        config.write_text(f"worker_urls: [{replica.url}, {dead}]\ntokenizer: none\n")
        code, output = await doctor("--config", config, "--json")
    assert (code, json.loads(output)["ok"]) == (1, False)
    assert json.loads(output)["checks"][0]["findings"][0]["replicas"] == [dead]
    assert (statuses(output)["events"], statuses(output)["working_set"]) == ("ok", "skipped")


@pytest.mark.integration
async def test_the_file_of_kvroute_up_leads_to_its_router(doctor, tmp_path):
    async with emulated({}) as replicas, router_for(replicas, "--admin-key", "k") as router:
        config, port = tmp_path / "up.yaml", router.admin_url.rpartition(":")[2]
        config.write_text(f"model: m\nreplicas: 1\nvllm_args: -tp 2\nadmin_port: {port}\nadmin_key: k\n")
        code, output = await doctor("--config", config)
    assert (code, output.splitlines()[0]) == (0, f"1 replica, through the router at {router.admin_url}")


@pytest.mark.integration
async def test_with_replicas_in_variables_a_running_router_comes_first(doctor, monkeypatch, free_port):
    async with emulated({}) as (replica,), router_for([replica]) as router:
        monkeypatch.setenv("KVROUTE_WORKER_URLS", replica.url)
        monkeypatch.setenv("KVROUTE_TOKENIZER", "none")
        assert "through the router" in (await doctor("--admin-port", router.admin_url.rpartition(":")[2]))[1]
        assert "checked from here" in (await doctor("--admin-port", free_port))[1]


async def test_with_no_router_it_says_what_to_name(doctor, free_port):
    with pytest.raises(UsageError, match=r"no router answers at .* --worker-urls"):
        await doctor("--admin-port", free_port)


async def test_a_tenants_file_that_would_stop_the_router_is_named(doctor, free_port, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("tenant: {}")
    with pytest.raises(UsageError, match="did you mean tenants"):
        await doctor("--worker-urls", f"http://127.0.0.1:{free_port}", "--tenants-file", file)


def test_the_help_is_about_the_doctor(capsys):
    with pytest.raises(SystemExit):
        main(["--help"], "kvroute doctor")
    text = capsys.readouterr().out
    assert ("--strict" in text, "--worker-urls" in text, "--queue-size" in text) == (True, True, False)


def test_a_fault_of_many_replicas_is_printed_once_and_as_plain_text(capsys):
    findings = [ok("Well.", "r0"), *(fault("[red]m\x1b[2J", "Mend it.", f"r{n}") for n in range(1, 64))]
    show(Report(False, 64, [sum_up("events", findings)]), "here")
    assert [line.split(None, 1) for line in capsys.readouterr().out.splitlines() if line] == [
        ["64", "replicas, here"],
        ["fault", r"events         [red]m\x1b[2J"],
        ["on", "r1, r2, r3, r4, r5, r6 and 57 more"],
        ["fix", "Mend it."],
        ["1", "fault."],
    ]


@pytest.mark.vllm
async def test_real_replicas_are_sound(doctor, vllm_pair):
    with run_router("--worker-urls", *(each.url for each in vllm_pair)) as router:
        code, output = await doctor(
            "--admin-url", router.admin_url, "--json", "--strict", "--timeout-secs", 120
        )
    assert code == 0, output
    passed = {name for name, status in statuses(output).items() if status == "ok"}
    assert passed == {"replicas", "prefix_caching", "cached_tokens", "alike", "tokens", "events"}
    assert "plain text, a first message, a longer chat, a chat with tools" in output


@pytest.mark.vllm
async def test_a_template_that_real_replicas_do_not_have_is_found(doctor, vllm_pair, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    flags = "--worker-urls", vllm_pair[0].url, "--chat-template", template, "--timeout-secs", 120
    code, output = await doctor(*flags)
    assert (code, output.splitlines()[-1]) == (1, "1 fault."), output
    assert "differ on a first message: at token 1 the router has 'user\\nHello." in output
    assert "and the engine 'system\\nYou are" in output
