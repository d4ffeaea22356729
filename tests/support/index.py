"""Prompts, hand-made events, and a ledger joined to a view."""

import struct

import msgspec

from policies.index.view import CacheView
from policies.keys import TokenPrompt, root_key
from replica.events.ledger import Ledger


def prompt(tokens, salt=None, adapter=None, exact=None):
    tokens = list(tokens)
    packed = struct.pack(f"<{len(tokens)}I", *tokens)
    return TokenPrompt(
        packed, root_key(adapter, salt, text=exact == 0), len(tokens) if exact is None else exact
    )


def stored(hashes, tokens=(), parent=None, block_size=16, **fields):
    event = {"type": "BlockStored", "block_hashes": list(hashes), "parent_block_hash": parent}
    return (
        event
        | {"token_ids": list(tokens), "block_size": block_size, "lora_id": None, "medium": "GPU"}
        | fields
    )


def stub(hashes, **fields):
    return stored(hashes, block_size=0, **{"medium": "CPU"} | fields)


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": "GPU"} | fields


def batch(*events):
    return msgspec.msgpack.encode([1.5, events, 0])


class Index:
    def __init__(self, complete=True):
        self.ledger = Ledger()
        self.view = CacheView()
        self.view.apply(self.ledger.clear(complete))

    def feed(self, payload):
        self.view.apply(self.ledger.apply(payload))

    def tell(self, *events):
        self.feed(batch(*events))
        self.view.check_integrity()

    def match(self, tokens, **how):
        return self.view.match(prompt(tokens, **how))

    def cached(self, tokens, **how):
        return self.match(tokens, **how).cached


def serve(view, request, now=0.0):
    view.release(view.place(request, now), now, computed=True)
