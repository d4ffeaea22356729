"""torch is imported inside tests, so that collecting them needs neither it nor its two seconds."""

import pytest

from tests.support.vllm import MODEL


@pytest.fixture(scope="session")
def reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
