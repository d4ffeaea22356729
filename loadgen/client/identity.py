"""The headers that say whose a request is: its session's id and its tenant's key."""

from collections.abc import Sequence
from itertools import cycle

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import piece_id

_OTHERS = "*"
_MOST_TENANTS = 100_000


class Identities:
    def __init__(self, salt: str, tenant_keys: Sequence[str]) -> None:
        """`tenant_keys` are as `TENANT=KEY`."""
        pairs = [text.partition("=")[::2] for text in tenant_keys]
        self._salt = salt
        self._keys: dict[str, str | None] = {name: key for name, key in pairs if name != _OTHERS}
        self._spare = cycle([key for name, key in pairs if name == _OTHERS])

    def headers(self, request: Request) -> dict[str, str]:
        headers = {}
        if request.session is not None:
            # Salted like the prompts, or a router would lean to where an earlier run had the session.
            headers["X-Session-Id"] = f"{piece_id(self._salt, request.tenant, request.session):016x}"
        if request.tenant and request.tenant not in self._keys and len(self._keys) < _MOST_TENANTS:
            self._keys[request.tenant] = next(self._spare, None)
        if key := self._keys.get(request.tenant):
            headers["Authorization"] = f"Bearer {key}"
        return headers
