"""Downloads a model once, with progress, before the replicas all ask for it."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from replica import cpu
from replica.command.errors import UsageError
from replica.cpu.support import unsupported_model
from replica.launch.arguments import VllmArguments

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


def fetch(model: str, arguments: VllmArguments, *, on_cpu: bool) -> dict[str, Any]:
    """Returns its `config.json`, which is empty if it has none that we can read."""
    revision = arguments.text("--revision")
    folder = _small_files(model, revision)
    if folder is None or (on_cpu and os.environ.get(cpu.NO_MODEL)):
        return {}
    config = _configuration(folder)
    if on_cpu and not config:
        raise UsageError(f"{model} has no readable config.json")
    if on_cpu and (complaint := unsupported_model(model, config)):
        raise UsageError(f"{complaint}, and none is in use")
    # A repository with params.json holds its weights twice, and vLLM picks the copy.
    if not (Path(model).exists() or "--load-format" in arguments or (folder / "params.json").exists()):
        log.info("fetching the weights of %s", model)
        _download(model, revision, ["*.safetensors"], arguments.text("--download-dir"))
    return config


def keeps_states(config: dict[str, Any]) -> bool:
    """Whether it is a hybrid, with layers that keep a recurrent state for each sequence."""
    layers = (config.get("text_config") or config).get("layer_types") or ()
    return "linear_attention" in layers or "mamba" in layers


def other_tokenizer(model: str, arguments: VllmArguments) -> str | None:
    """Where vLLM's tokenizer is, if the model's name alone would lead a router to another."""
    name = arguments.text("--tokenizer")
    revision = arguments.text("--tokenizer-revision") or (None if name else arguments.text("--revision"))
    if revision and (folder := _small_files(name or model, revision)):
        return str(folder)
    return name


def _small_files(name: str, revision: str | None) -> Path | None:
    """The folder of a model's configuration and tokenizer, or None if only vLLM knows how to get it."""
    if Path(name).exists():
        return Path(name)
    if name.startswith(("/", ".", "~")):
        raise UsageError(f"{name} does not exist")
    if ":" in name or os.environ.get("VLLM_USE_MODELSCOPE"):
        return None
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    disable_progress_bars()
    folder = _download(name, revision, _SMALL_FILES)
    enable_progress_bars()
    return folder


def _configuration(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _download(model: str, revision: str | None, patterns: list[str], cache: str | None = None) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                model, revision=revision, cache_dir=cache, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except errors.GatedRepoError:
        raise UsageError(f"{model} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"{model} has no revision {revision}") from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise UsageError(
            f"{model} is neither a folder nor a model on Hugging Face; if it is private, set HF_TOKEN"
        ) from None
    except Exception as error:  # What is already in the cache may be enough for vLLM.
        log.warning("could not download %s, so leaving it to vLLM: %s", model, str(error).partition("\n")[0])
        return None
