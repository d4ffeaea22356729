"""What the user tells `kvroute up` or vLLM arrives in the router's own settings."""

import os
from pathlib import Path
from unittest import mock

import pytest

from replica.command.errors import UsageError
from replica.command.options import parse
from replica.launch.arguments import VllmArguments
from replica.launch.models import other_tokenizer
from replica.launch.plan import Plan
from router.settings import Settings
from router.up.options import UpOptions, as_flags_and_environment, router_settings


def handed_over(*argv):
    """The router's flags, and the settings that it makes of them and of its environment."""
    options = parse(UpOptions, ["org/model", *argv], "up")
    arguments = VllmArguments(options.vllm_args)
    plan = Plan(
        Path("vllm"), options.model, other_tokenizer(options.model, arguments), arguments, [("0",)], 0
    )
    engine = plan.engine(0, Path("/private"), ("127.0.0.1", 9001))
    flags, environment = as_flags_and_environment(router_settings(options, plan, [engine]))
    with mock.patch.dict(os.environ, environment, clear=True):
        return flags, parse(Settings, flags, "serve")


def test_the_replicas_and_their_sockets():
    _, settings = handed_over("--worker-urls", "http://127.0.0.1:9002")
    assert settings.worker_urls == ["http://127.0.0.1:9001", "http://127.0.0.1:9002"]
    assert settings.kv_event_source == ["http://127.0.0.1:9001=ipc:///private/0-events"]
    assert settings.kv_event_replay_source == ["http://127.0.0.1:9001=ipc:///private/0-replay"]


def test_settings_of_every_type_and_source(monkeypatch, tmp_path):
    (tmp_path / "up.yaml").write_text("replicas: 3\nqueue_size: 7\nrequest_id_headers: [a, b]")
    monkeypatch.setenv("KVROUTE_CONFIG", str(tmp_path / "up.yaml"))
    monkeypatch.setenv("KVROUTE_MAX_HOLD_SECS", "0")
    _, settings = handed_over(
        "--policy=random", "--access-log", "--max-payload-size=1MiB", "--tokenizer=/a b"
    )
    assert (settings.queue_size, settings.request_id_headers, settings.max_hold_secs) == (7, ["a", "b"], 0)
    assert (settings.policy, settings.access_log, settings.max_payload_size) == ("random", True, 1 << 20)
    assert settings.tokenizer == ["/a b"]


def test_no_secret_is_on_the_command_line():
    flags, settings = handed_over(
        *("--api-key", "hush1", "hush2", "--admin-key=hush3", "--salt-secret=hush 4"),
        *("--redis-url=redis://:hush5@127.0.0.1:1", "--redis-password=hush6"),
    )
    assert "hush" not in " ".join(flags)
    assert [key.get_secret_value() for key in settings.api_key] == ["hush1", "hush2"]
    assert settings.salt_secret.get_secret_value() == "hush 4"
    assert settings.redis_url == "redis://:hush5@127.0.0.1:1"


def test_a_key_is_never_split_into_two_weaker_ones():
    with pytest.raises(UsageError, match="--api-key cannot hold a space"):
        handed_over("--api-key", "a b")


def test_vllm_flags_that_change_tokens_reach_the_router():
    _, settings = handed_over(
        *(
            "--",
            "--chat_template={{messages}}",
            "--tokenizer",
            "org/other",
            "--served-model-name",
            "chat",
            "alias",
        ),
        *(
            "--chat-template-content-format",
            "string",
            "--default-chat-template-kwargs.enable_thinking",
            "false",
        ),
    )
    assert (settings.chat_template, settings.chat_template_content_format) == ("{{messages}}", "string")
    assert settings.tokenizer == ["chat=org/other"]
    assert settings.default_chat_template_kwargs == {"enable_thinking": False}


def test_a_key_in_vllms_environment_guards_the_router_too(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hush")
    assert [key.get_secret_value() for key in handed_over()[1].api_key] == ["hush"]
