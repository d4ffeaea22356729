"""What `kvroute up` takes, and how the router's share of it reaches the router."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt, SecretStr

from replica.command.errors import UsageError
from replica.command.options import flag, variable
from replica.launch.engine import Engine
from replica.launch.plan import EngineOptions, Plan
from router.settings import Port, Settings, is_template


class UpOptions(Settings, EngineOptions):
    """Starts one vLLM replica per GPU and the router in front of them, and keeps them running.

    With no GPU, it starts two replicas on the CPU. SIGHUP restarts the router alone.
    """

    replicas: PositiveInt | None = Field(None, title="N", description="default: as many as the GPUs can hold")
    port: Port = Field(8000, description="port for clients")
    log_dir: Path | None = Field(None, description="for the replicas' logs (default: ~/.cache/kvroute/PORT)")


def router_settings(options: UpOptions, plan: Plan, engines: Sequence[Engine]) -> dict[str, Any]:
    """What the user set, over what follows from the engines."""
    given = {
        name: getattr(options, name) for name in options.model_fields_set if name in Settings.model_fields
    }
    settings = _tokens(plan) | given
    settings["worker_urls"] = [*(engine.url for engine in engines), *options.worker_urls]
    for name, endpoints in (
        ("kv_event_source", [engine.event_endpoint for engine in engines]),
        ("kv_event_replay_source", [engine.replay_endpoint for engine in engines]),
    ):
        ours = [
            f"{engine.url}={endpoint}"
            for engine, endpoint in zip(engines, endpoints, strict=True)
            if endpoint
        ]
        settings[name] = [*ours, *getattr(options, name)]
    if options.redis_url:
        settings["redis_url"] = SecretStr(options.redis_url)
    # The router now stands where vLLM would have, so it must ask for the same keys.
    if not (options.api_key or options.tenants_file):
        settings["api_key"] = [SecretStr(key) for key in plan.arguments.api_keys()]
    if engines[0].api_key:
        settings["worker_api_key"] = SecretStr(engines[0].api_key)
    return settings


def _tokens(plan: Plan) -> dict[str, Any]:
    """vLLM's flags that change a prompt's tokens. The router's have the same names."""
    arguments = plan.arguments
    template = arguments.text("--chat-template")
    if template and not is_template(template):  # one of vLLM's built-in ones, which we do not have
        return {"tokenizer": "none"}
    found = {
        "chat_template": template,
        "chat_template_content_format": arguments.text("--chat-template-content-format"),
        "default_chat_template_kwargs": arguments.json("--default-chat-template-kwargs"),
        "tokenizer": plan.other_tokenizer and f"{plan.served_name}={plan.other_tokenizer}",
    }
    return {name: value for name, value in found.items() if value}


def as_flags_and_environment(settings: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Secrets go in the environment: any user of the machine can read a command line."""
    ours = {variable(name) for name in (*Settings.model_fields, "config")}
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    flags = []
    for name, value in sorted(settings.items()):
        values = value if isinstance(value, list) else [] if value is None else [value]
        if any(isinstance(each, SecretStr) for each in values):
            secrets = [each.get_secret_value() for each in values]
            if isinstance(value, list) and any(" " in secret for secret in secrets):
                raise UsageError(f"{flag(name)} cannot hold a space")
            environment[variable(name)] = " ".join(secrets)
        elif isinstance(value, bool):
            if value != Settings.model_fields[name].default:
                flags.append(flag(name if value else f"no_{name}"))
        elif value == [] and Settings.model_fields[name].default:
            flags.append(flag(name))
        else:
            flags += [
                f"{flag(name)}={json.dumps(each) if isinstance(each, dict) else each}" for each in values
            ]
    return flags, environment
