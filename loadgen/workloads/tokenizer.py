"""A tokenizer by name or folder, for counting real text and for choosing one-token words."""

from functools import cache
from pathlib import Path

from loadgen.workloads.pieces import Encode
from replica.command.errors import UsageError


@cache
def load_tokenizer(name: str) -> Encode:
    # Imported here: most runs need neither, and both are slow to load.
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    try:
        local = path.exists() or Path(name).is_dir()
        tokenizer = Tokenizer.from_file(str(path) if local else hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # tokenizers raises the bare class
        raise UsageError(f"--tokenizer: cannot load {name}: {str(error).splitlines()[0]}") from None
    tokenizer.no_truncation()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
