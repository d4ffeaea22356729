"""What a replica serves, from its `/v1/models`."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

NO_TOKENIZER = "none"


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Served:
    """Empty for a server that does not say, which is then taken to serve any name."""

    names: tuple[str, ...] = ()
    """The model's name and aliases."""
    adapters: frozenset[str] = frozenset()
    root: str | None = None
    """The hub name or folder that the model came from."""
    max_length: int | None = None
    cards: tuple[dict[str, Any], ...] = field(default=(), compare=False)

    @property
    def model(self) -> str:
        return self.names[0] if self.names else ""

    @property
    def is_sglang(self) -> bool:
        return self.is_owned_by("sglang")

    @property
    def lengths(self) -> dict[str, int | None]:
        """The context of each name, adapters too. A router lists several models, which may differ."""
        return {card["id"]: card.get("max_model_len") for card in self.cards}

    def tokenizer(self, given: list[str]) -> str | None:
        """Where its tokenizer is, going by the entries of `--tokenizer`."""
        sources = {model: source for model, _, source in (entry.rpartition("=") for entry in given)}
        return next(filter(None, map(sources.get, (*self.names, ""))), self.root)

    def is_owned_by(self, owner: str) -> bool:
        return any(card.get("owned_by") == owner for card in self.cards)


def read_models(body: bytes) -> Served:
    try:
        listed = msgspec.json.decode(body, type=_Listing).data
        cards = msgspec.convert(listed, list[_Card])
    except msgspec.DecodeError, UnicodeError:
        return Served()
    models = [card for card in cards if card.parent is None]
    if not models:
        return Served()
    adapters = frozenset(card.id for card in cards if card.parent is not None)
    first = models[0]
    return Served(
        tuple(m.id for m in models), adapters, first.root or first.id, first.max_model_len, tuple(listed)
    )
