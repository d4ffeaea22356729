import subprocess
import sys

import pytest

from replica.command.errors import UsageError
from replica.command.options import parse, variable
from replica.command.urls import server_url
from replica.publish import PublishOptions
from replica.serve import ServeOptions
from router.settings import Settings
from router.up.options import UpOptions

CONFIG = "# ours\nport: 1\nadmin-port: 2\npolicy: random\nworker_urls:\n  - http://a:1\n  - http://b:2/v1/\n"


def settings(*argv):
    return parse(Settings, [str(word) for word in argv], "kvroute serve")


def test_flags_outrank_variables_which_outrank_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "c.yaml").write_text(CONFIG)
    monkeypatch.setenv("KVROUTE_PORT", "3")
    monkeypatch.setenv("KVROUTE_ADMIN_PORT", "4")
    found = settings("--config", path, "--port", 5)
    assert (found.port, found.admin_port, found.policy) == (5, 4, "random")
    assert found.worker_urls == ["http://a:1", "http://b:2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (clean := tmp_path / "clean.yaml").write_text(CONFIG)
    (saved := tmp_path / "saved.yaml").write_bytes(CONFIG.replace("\n", "  \r\n").encode(encoding))
    assert settings("--config", saved) == settings("--config", clean)


def test_values_in_a_file_keep_their_spelling(tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "admin_key: 0123\napi_key: [no, 1_000, 12:30, 2024-01-01]\nport: 080\naccess_log: yes\n"
        "default_chat_template_kwargs: {enable_thinking: false, depth: 2}"
    )
    found = settings("--config", path)
    keys = [key.get_secret_value() for key in (found.admin_key, *found.api_key)]
    assert keys == ["0123", "no", "1_000", "12:30", "2024-01-01"]
    assert (found.port, found.access_log) == (80, True)
    assert found.default_chat_template_kwargs == {"enable_thinking": False, "depth": 2}


@pytest.mark.parametrize(
    "text", ["http://a:1 http://b:2", "http://a:1,http://b:2", '["http://a:1", "http://b:2"]']
)
def test_a_list_of_urls_in_a_variable(monkeypatch, text):
    monkeypatch.setenv("KVROUTE_WORKER_URLS", text)
    assert settings().worker_urls == ["http://a:1", "http://b:2"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--polcy random", "--polcy is not a flag; did you mean --policy?"),
        ("--policy roundrobin", "--policy: 'roundrobin' is not a policy; did you mean round_robin?"),
        ("--worker-urls a:80", "did you mean http://a:80?"),
        ("--worker-urls htp://a:80", "did you mean http://a:80?"),
        ("--worker-urls http://a:99999", "is not a valid URL"),
        ("--worker-urls http://me:pw@a", "cannot hold a user name"),
        ("--log-level inf", "did you mean info?"),
        ("--port 70000", "--port: input should be less than or equal to 65535"),
        ("--max-hold-secs nan", "--max-hold-secs"),
        ("--config /no/such.yaml", "cannot read /no/such.yaml"),
        ("--api-key", "--api-key: expected at least one argument"),
        ("--chat-template no.jinja", "'no.jinja' is neither a file nor a template"),
        ("stray", "unexpected argument 'stray'"),
    ],
)
def test_a_wrong_flag_is_named(argv, message):
    with pytest.raises(UsageError) as raised:
        settings(*argv.split())
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("polcy: random", "polcy is not a setting; did you mean policy?"),
        ("port: many", "c.yaml: port: input should be a valid integer"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("a: 1\n\tb: 2", "line 2: found character '\\t' that cannot start any token; the file has tabs"),
        ("a: 1\nb:\xa02\nc: 3", "the file has no-break spaces"),
        ("api_key:", "api_key: it is empty"),
        ("port: 1\napi_key: ${KEY}", "line 2: ${KEY} is not filled in"),
        ("- port", "should hold `key: value` lines"),
    ],
)
def test_a_wrong_config_key_is_named(tmp_path, text, message):
    (path := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError) as raised:
        settings("--config", path)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("KVROUTE_API_KEY", "", "KVROUTE_API_KEY: it is empty"),
        ("KVROUTE_API_KEYS", "k", "did you mean KVROUTE_API_KEY"),
        ("KVROUTE_api_key", "k", "did you mean KVROUTE_API_KEY"),
        ("KVROUTE_TENANT_FILE", "t.yaml", "did you mean KVROUTE_TENANTS_FILE"),
    ],
)
def test_a_slip_in_a_variable_does_not_leave_the_router_open(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message):
        settings()


@pytest.mark.parametrize("model", [Settings, UpOptions, ServeOptions, PublishOptions])
def test_the_variables_of_other_commands_are_not_taken_for_slips(monkeypatch, model):
    for other in (UpOptions, ServeOptions, PublishOptions):
        for name in other.model_fields.keys() - model.model_fields.keys():
            monkeypatch.setenv(variable(name), "1")
    assert parse(model, ["--redis-url=redis://127.0.0.1"], "any").log_level == "info"


def test_the_variables_that_kubernetes_makes_of_a_service_are_not_settings(monkeypatch):
    for service in ("KVROUTE", "KVROUTE_ADMIN", "KVROUTE_REDIS"):
        monkeypatch.setenv(f"{service}_PORT", "tcp://10.0.0.1:80")
        monkeypatch.setenv(f"{service}_SERVICE_HOST", "10.0.0.1")
    assert settings() == Settings()


def test_a_file_may_have_paths_from_home_and_a_level_in_capitals(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "c.yaml").write_text("tenants_file: ~/t.yaml\nworker_ca_path: [~/c.yaml]\nlog_level: DEBUG")
    found = settings("--config=~/c.yaml")
    assert (found.tenants_file, found.worker_ca_path) == (tmp_path / "t.yaml", [tmp_path / "c.yaml"])
    assert found.log_level == "debug"


@pytest.mark.integration
def test_output_that_nobody_reads_is_no_traceback():
    command = [sys.executable, "-m", "loadgen", "simulate", "--requests=1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_flag_meant_for_vllm_is_shown_where_it_goes():
    with pytest.raises(UsageError, match="put it after --, with the arguments for `vllm serve`"):
        parse(UpOptions, ["org/model", "--tensor-parallel-size", "2"], "kvroute up")
    with pytest.raises(UsageError, match="did you mean --replicas"):
        parse(UpOptions, ["--replica", "2"], "kvroute up")


def test_the_command_prints_one_line_and_no_traceback():
    ran = subprocess.run([sys.executable, "-m", "router", "serv"], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (2, "kvroute: 'serv' is not a command; did you mean serve?\n")


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("http://LOCALHOST:8000/v1", "http://127.0.0.1:8000"),
        (" https://a.example/pool/1/ ", "https://a.example:443/pool/1"),
        ("https://localhost:1", "https://localhost:1"),
        ("http://[::1]:9", "http://[::1]:9"),
    ],
)
def test_a_server_has_one_spelling(text, url):
    assert server_url(text) == url
