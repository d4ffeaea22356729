"""Conversations held through the official OpenAI client, with what the router said of each turn."""

from dataclasses import dataclass, field
from itertools import pairwise
from secrets import randbelow

import openai

from tests.support.vllm import BLOCK_SIZE, MODEL


@dataclass
class Turn:
    replica: str
    prompt_tokens: int
    cached_tokens: int
    expected_cached_tokens: int
    token_ids: list[int] = field(repr=False)
    """The prompt's, and then the reply's."""


def client_for(url):
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key="none",
        max_retries=0,
        timeout=300,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


class Chat:
    """It shares no block with any other, so the replicas' caches need not be cold."""

    def __init__(self, *, stream=False):
        self.stream, self.turns = stream, []
        # A digit is a token, so every chat's blocks end at the same places.
        self.messages = [{"role": "system", "content": f"{randbelow(10**10):010}. Answer in a few words."}]

    def say(self, client):
        question = f"Question {len(self.turns)}: name one more river in Europe, and a town that lies on it."
        self.messages.append({"role": "user", "content": question})
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}
        raw = client.chat.completions.with_raw_response.create(
            model=MODEL,
            messages=self.messages,
            max_tokens=4,
            temperature=0,
            extra_body={"min_tokens": 4, "return_token_ids": True},
            **streaming,
        )
        parts = list(raw.parse()) if self.stream else [raw.parse()]
        choices, usage = [choice for part in parts for choice in part.choices], parts[-1].usage
        text = "".join((choice.delta if self.stream else choice.message).content or "" for choice in choices)
        reply_ids = [token for choice in choices for token in getattr(choice, "token_ids", None) or ()]
        assert text
        self.messages.append({"role": "assistant", "content": text})
        turn = Turn(
            raw.headers["x-kvroute-replica"],
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            int(raw.headers["x-kvroute-expected-cached-tokens"]),
            parts[0].prompt_token_ids + reply_ids,
        )
        self.turns.append(turn)
        return turn

    @property
    def hits(self):
        """For each later turn, whether all the whole blocks of the turn before came from the cache."""
        return [
            turn.cached_tokens >= before.prompt_tokens // BLOCK_SIZE * BLOCK_SIZE > 0
            for before, turn in pairwise(self.turns)
        ]
