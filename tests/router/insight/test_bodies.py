import json

import pytest

from router.insight.bodies import change_between, conversation_digest
from tests.support.misses import Writer, asking, message


@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("system", ["Be brief.", "word " * 20_000, "Reply as {x}. " * 500], ids=len)
def test_a_conversation_keeps_its_digest_as_it_grows_and_its_system_prompt_changes(system, sort_keys):
    writer, digests = Writer(), []
    for words in (40, 40, 2000):
        turns, own = [message("user", writer.text(words))], set()
        for stamp in ("1", "22", "333"):
            body = json.dumps({"messages": [message("system", stamp + system), *turns]}, sort_keys=sort_keys)
            own.add(conversation_digest(body.encode(), b""))
            turns += [message("assistant", writer.text(9)), message("user", writer.text(9))]
        digests += own
    assert len(digests) == len(set(digests)) == 3


@pytest.mark.parametrize(
    "earlier", [b"", b"\x1f\x8b", b"[" * 50_000, b'{"prompt": [%b1]}' % (b"1," * 50_000)], ids=len
)
def test_a_body_that_cannot_be_read_quickly_is_an_unknown_change(earlier):
    assert change_between(earlier, json.dumps(asking("a", "b")).encode(), 0).kind == "unknown"
