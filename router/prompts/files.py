"""Finds a model's tokenizer and templates, and works out all that we need to know of them.

This downloads, parses large files and runs templates, so it runs in a process of its own. Only data files
are read: a repository's code is never fetched or run.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jinja2 import TemplateSyntaxError

from router.prompts.conversation import Json, Style
from router.prompts.templates.template import ContentFormat, find_style
from router.prompts.tokens.definition import Definition, define

_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json", "params.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
# vLLM renders these in code, and ignores their templates.
_OWN_RENDERERS = (
    "GptOss",
    "DeepseekV32",
    "DeepseekV4",
    "KimiK3",
    "MoonshotKimia",
    "Qwen4Moe",
    "Inkling",
    "HYV4VL",
)


class TemplateOptions(NamedTuple):
    """What the replicas were given on their command line."""

    chat_template: str | None = None
    content_format: ContentFormat = "auto"
    arguments: Json | None = None


class ModelSpec(NamedTuple):
    definition: Definition
    templates: dict[str, tuple[str, Style]]
    """Under "default" and, for a model that has one for requests with tools, "tool_use"."""
    defaults: Json
    caches_prefixes: bool = True
    problem: str | None = None
    """Why chats cannot be rendered, though the model has a way to."""
    max_tokens: int | None = None
    """The replicas' context length, if we were told."""


def locate(source: str) -> Path:
    """The tokenizer.json of a file, a folder or a hub name."""
    path = Path(source).expanduser()
    if not path.exists() and not source.startswith(("/", ".", "~")):
        path = _cached(source) or _downloaded(source)
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"there is no {file}")
    return file


def _cached(name: str) -> Path | None:
    """By the cache's documented layout, as the library's own look-up takes 0.2 s to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    home = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    if not (home / "refs/main").is_file():
        return None
    folder = home / "snapshots" / _text(home / "refs/main")
    return folder if all((folder / file).is_file() for file in _FILES[:2]) else None


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=_FILES))


def describe(file: Path, options: TemplateOptions, on_text: Callable[[str], None] | None = None) -> ModelSpec:
    folder = file.parent
    settings = _json(folder / "special_tokens_map.json") | {
        key: value for key, value in _json(folder / "tokenizer_config.json").items() if value is not None
    }
    config = _json(folder / "config.json")
    definition = define(_json(file), settings, config.get("model_type"), on_text)
    defaults = _special_tokens(settings) | (options.arguments or {})
    spec = ModelSpec(definition, {}, defaults, not config.get("is_encoder_decoder"))

    architecture = (config.get("architectures") or [""])[0]
    is_mistral = architecture.startswith(("Mistral", "Mixtral")) and (folder / "params.json").exists()
    if architecture.startswith(_OWN_RENDERERS) or (is_mistral and options.chat_template is None):
        return spec._replace(problem=f"vLLM renders chats for {architecture} without a template")
    try:
        for name, source in _templates(folder, settings, options.chat_template).items():
            if name in ("default", "tool_use"):
                spec.templates[name] = source, find_style(source, options.content_format, defaults)
    except TemplateSyntaxError as error:
        return spec._replace(
            templates={}, problem=f"line {error.lineno} of the chat template: {error.message}"
        )
    return spec


def _json(file: Path) -> Json:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _special_tokens(settings: Json) -> Json:
    extra = settings.get("extra_special_tokens")
    named = settings | extra if isinstance(extra, dict) else settings
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}


def _templates(folder: Path, settings: Json, given: str | None) -> dict[str, str]:
    if given is not None:
        return {"default": given if "{{" in given or "{%" in given else _text(Path(given).expanduser())}
    if (folder / "chat_template.jinja").exists():
        others = {file.stem: _text(file) for file in folder.glob("additional_chat_templates/*.jinja")}
        return {**others, "default": _text(folder / "chat_template.jinja")}
    own = settings.get("chat_template") or {}
    if isinstance(own, list):
        own = {entry["name"]: entry["template"] for entry in own}
    templates = {"default": own} if isinstance(own, str) else dict(own)
    # The processor's template serves requests without tools, and the tokenizer's the rest.
    if processor := _json(folder / "chat_template.json").get("chat_template"):
        return {"tool_use": templates.get("default", processor), **templates, "default": processor}
    return templates


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8")
