import json

import pytest

from router.apis.recount import as_computed

DECOY = {"usage": {"cached_tokens": 900, "cache_read_input_tokens": 900}}


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (
            {
                "prompt_tokens": 1000,
                "prompt_tokens_details": {"cached_tokens": 900, "created_cache_tokens": 96},
            },
            {
                "prompt_tokens": 1000,
                "prompt_tokens_details": {"cached_tokens": 100, "created_cache_tokens": 896},
            },
        ),
        (
            {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900}},
            {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 100}},
        ),
        (
            {"input_tokens": 4, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 96},
            {"input_tokens": 4, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 896},
        ),
        (
            {"input_tokens": 100, "cache_read_input_tokens": 900, "cache_creation_input_tokens": None},
            {"input_tokens": 900, "cache_read_input_tokens": 100, "cache_creation_input_tokens": None},
        ),
    ],
)
def test_only_the_usage_changes(usage, expected):
    reply = {"content": [{"input": DECOY}], "usage": usage, "user": json.dumps(DECOY)}
    assert json.loads(as_computed(json.dumps(reply).encode(), 800)) == reply | {"usage": expected}
