"""A tokenizer by name or folder, for counting real text and for choosing one-token words."""

from array import array
from functools import cache

from loadgen.workloads.pieces import Encode
from replica.command.errors import UsageError


@cache
def load_tokenizer(name: str) -> Encode:
    # Imported here: most runs need none of them, and they are slow to load.
    from router.prompts.files import TemplateOptions, describe, locate

    try:
        definition = describe(locate(name), TemplateOptions()).definition
    except Exception as error:  # tokenizers raises the bare class
        raise UsageError(f"--tokenizer: cannot load {name}: {str(error).splitlines()[0]}") from None
    encode = definition.encoder().encode
    return lambda text: array("I", encode(text, False))
