"""Responses that a replica stores. The id says which replica has it and whose it is, so we keep no table.

vLLM takes a response's id from the request's `request_id`. Ours is `resp_`, then 16 hex digits each
for the target, a nonce, and a MAC of those two and the tenant.
"""

import hmac
import re
import secrets
from collections.abc import Iterable

from xxhash import xxh3_64_hexdigest

from router.apis.base import CUT, Signal, Usage
from router.apis.responses import Responses
from router.fleet.engine import Engine
from router.http.downstream import Request
from router.http.messages import JSON
from router.prompts.bodies.members import append
from router.proxy.errors import RefusedError
from router.tenants.tenant import Tenant

_PATH = re.compile(rb"/v1/responses/([\w-]{1,256})(/cancel)?")
_OUR_ID = re.compile(r"resp_([0-9a-f]{16})([0-9a-f]{16})([0-9a-f]{16})")
# Without a store, vLLM refuses `background` (400). With one, it gets as far as the unknown id (404).
_STORE_TEST = b'{"input":"?","background":true,"store":true,"previous_response_id":"resp_none"}'
_STORE_TEST_SECS = 2.0


class _Stored(Responses):
    """Reading or cancelling one. That it was cancelled or failed is no fault of this call."""

    name = "stored_response"

    def read_event(self, event: bytes) -> tuple[Signal, Usage | None]:
        signal, _ = super().read_event(event)
        return Signal.END if signal in CUT else Signal.OUTPUT if signal is Signal.QUIET else signal, None

    def read_reply(self, body: bytes) -> tuple[Signal, Usage | None]:
        return Signal.END, None


API = _Stored()


def is_path(path: bytes) -> bool:
    return _PATH.fullmatch(path) is not None


def is_route(method: bytes, path: bytes) -> bool:
    found = _PATH.fullmatch(path)
    return found is not None and method == (b"POST" if found[2] else b"GET")


def id_in_path(request: Request) -> str:
    return request.url.partition(b"?")[0].split(b"/")[3].decode()


def with_new_id(body: list[bytes], engine: Engine, tenant: Tenant) -> list[bytes]:
    where, nonce = _tag(engine), secrets.token_hex(8)
    try:
        return append(body, "request_id", f"resp_{where}{nonce}{_mac(where + nonce, tenant)}")
    except ValueError:  # the engine will refuse it too
        return body


def holder(response_id: str, tenant: Tenant, engines: Iterable[Engine]) -> Engine | None:
    """None if the id is not ours and, with no tenants to keep apart, any replica may be asked."""
    found = _OUR_ID.fullmatch(response_id)
    if found and hmac.compare_digest(found[3], _mac(found[1] + found[2], tenant)):
        if engine := next((engine for engine in engines if _tag(engine) == found[1]), None):
            return engine
    elif tenant.salting is None:
        return None
    raise RefusedError(404, f"Response with id '{response_id:.256}' not found.")


async def keeps_responses(engine: Engine, lines: bytes) -> bool:
    """Asked once for each boot, so that bodies are only edited where there is a store."""
    if engine.keeps_responses is None:
        try:
            reply = await engine.replica.upstream.fetch(
                b"POST", b"/v1/responses", lines + JSON, _STORE_TEST_SECS, _STORE_TEST
            )
        except OSError:
            return True
        if reply.status not in (200, 400, 404):
            return True
        engine.keeps_responses = reply.status == 404
    return engine.keeps_responses


def _tag(engine: Engine) -> str:
    return xxh3_64_hexdigest(engine.name.encode())


def _mac(text: str, tenant: Tenant) -> str:
    secret = tenant.salting.secret if tenant.salting else b""
    return hmac.digest(secret, f"response:{text}:{tenant.name}".encode(), "sha256")[:8].hex()
