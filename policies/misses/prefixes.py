"""The hottest prefixes of one model: the places where many prompts part."""

from dataclasses import dataclass, field
from itertools import count
from math import exp

from policies.index.keyset import agreeing
from policies.index.recent import Recent
from policies.keys import TOKEN_BYTES, TokenPrompt
from policies.target import Target

MOST_PREFIXES = 48
LONGEST = 1 << 16
"""Tokens. A longer prefix is shown cut to this."""
HEAT_SECS = 900.0
MOST_MATCHES = 512


@dataclass(slots=True, eq=False)
class Prefix:
    number: int
    """Its name for an operator, since a key would confirm a guess at its text."""
    key: int
    blocks: int
    block_size: int
    prompt: TokenPrompt
    """One token longer, since the engine never takes a whole prompt from its cache."""
    tenant: str
    requests: float
    heat: float
    """Its requests, fading with age."""
    where: str | None = None
    text: str | None = None
    holders: dict[str, int] = field(default_factory=dict)
    checked: float = 0.0

    def find_holders(self, targets: list[Target], now: float) -> None:
        held = ((target.name, target.cache.match(self.prompt).cached) for target in targets)
        self.holders, self.checked = {name: tokens for name, tokens in held if tokens}, now

    def describe(self, model: str) -> dict[str, object]:
        return {
            "id": str(self.number),
            "model": model,
            "tenant": self.tenant,
            "tokens": self.blocks * self.block_size,
            "requests": round(self.requests),
            "where": self.where,
            "replicas": [{"name": name, "cached_tokens": tokens} for name, tokens in self.holders.items()],
        } | ({} if self.text is None else {"text": self.text})

    def starts(self, prompt: TokenPrompt) -> bool:
        keys = prompt.keys(self.block_size)
        return len(keys) >= self.blocks and keys[self.blocks - 1] == self.key


class Prefixes:
    def __init__(self) -> None:
        self._prefixes: dict[int, Prefix] = {}
        self._forks: Recent[int, int] = Recent(8192)
        self._numbers = count(1)

    def count(
        self, prompt: TokenPrompt, block_size: int, seen: int, tenant: str, weight: float
    ) -> Prefix | None:
        """A prompt whose first `seen` tokens had come before. Returns a prefix that this made hot."""
        keys = prompt.keys(block_size)
        for prefix in self._prefixes.values():
            if prefix.blocks <= len(keys) and keys[prefix.blocks - 1] == prefix.key:
                prefix.requests += weight
                prefix.heat += weight
        blocks = min(seen, LONGEST) // block_size
        if not blocks or (key := keys[blocks - 1]) in self._prefixes:
            return None
        # Each turn of a conversation leaves the last at a place of its own, and only once.
        forks = (self._forks.get(key) or 0) + 1
        self._forks.put(key, forks)
        heat = (forks + 1) * weight
        if forks < 2:
            return None
        if added := self._add(prompt, blocks, block_size, tenant, heat):
            self._add_trunk(added)
        return added

    def _add(
        self, prompt: TokenPrompt, blocks: int, block_size: int, tenant: str, heat: float
    ) -> Prefix | None:
        if len(self._prefixes) >= MOST_PREFIXES:
            coldest = min(self._prefixes.values(), key=lambda prefix: prefix.heat)
            if coldest.heat >= heat:
                return None
            del self._prefixes[coldest.key]
        key, length = prompt.keys(block_size)[blocks - 1], blocks * block_size + 1
        start = TokenPrompt(
            prompt.tokens[: length * TOKEN_BYTES], prompt.root, min(prompt.exact_length, length)
        )
        self._prefixes[key] = Prefix(next(self._numbers), key, blocks, block_size, start, tenant, heat, heat)
        return self._prefixes[key]

    def _add_trunk(self, branch: Prefix) -> None:
        """What two hot prefixes share is hot, though only one prompt ever parted there."""
        size = branch.block_size
        keys, blocks, requests = branch.prompt.keys(size), 0, 0.0
        for other in self._prefixes.values():
            theirs = other.prompt.keys(other.block_size)
            if other is not branch and theirs[0] == keys[0]:
                shared = agreeing(theirs, 0, keys, 0, min(other.blocks, branch.blocks))
                blocks, requests = max((blocks, requests), (shared, other.requests))
        if blocks and keys[blocks - 1] not in self._prefixes:
            self._add(branch.prompt, blocks, size, branch.tenant, requests + branch.requests)

    def fade(self, elapsed: float) -> None:
        for prefix in list(self._prefixes.values()):
            prefix.heat *= exp(-elapsed / HEAT_SECS)
            if prefix.heat < 1:
                del self._prefixes[prefix.key]

    def tree(self, model: str, targets: list[Target], now: float) -> list[dict[str, object]]:
        """The most requested first. In a large fleet, only the stalest holders are looked up again."""
        stalest = sorted(self._prefixes.values(), key=lambda prefix: prefix.checked)
        for prefix in stalest[: MOST_MATCHES // (len(targets) or 1) + 1]:
            prefix.find_holders(targets, now)
        children: dict[Prefix | None, list[Prefix]] = {}
        prefixes = sorted(self._prefixes.values(), key=lambda prefix: -prefix.blocks)
        for index, prefix in enumerate(prefixes):
            parent = next((other for other in prefixes[index + 1 :] if other.starts(prefix.prompt)), None)
            children.setdefault(parent, []).append(prefix)

        def below(parent: Prefix | None) -> list[dict[str, object]]:
            ranked = sorted(children.get(parent, ()), key=lambda prefix: -prefix.requests)
            return [prefix.describe(model) | {"children": below(prefix)} for prefix in ranked]

        return below(None)
