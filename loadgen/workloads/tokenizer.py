"""A tokenizer by name or folder, for counting real text and for choosing one-token words."""

from functools import cache

from loadgen.workloads.pieces import Encode
from replica.command.errors import UsageError


@cache
def load_tokenizer(name: str) -> Encode:
    # Imported here: most runs need neither, and both are slow to load.
    from tokenizers import Tokenizer

    from router.prompts.files import locate

    try:
        tokenizer = Tokenizer.from_file(str(locate(name)))
    except Exception as error:  # tokenizers raises the bare class
        raise UsageError(f"--tokenizer: cannot load {name}: {str(error).splitlines()[0]}") from None
    tokenizer.no_truncation()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
