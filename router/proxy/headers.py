"""Which headers cross the router, in each direction, and the few that it adds."""

import os
import re
from binascii import hexlify
from itertools import chain

from router.fleet.engine import Engine
from router.http.messages import HOP_HEADERS, Headers, Reply, bearer_line, header_lines
from router.settings import Settings

_REQUEST_ID = re.compile(rb"[!-~]{1,128}")
CREDENTIALS = {b"authorization", b"x-api-key"}
_OURS = {b"x-request-id", b"x-kvroute-replica", b"x-kvroute-expected-cached-tokens", b"x-kvroute-held-ms"}
_OURS |= {b"x-kvroute-sliced-tokens"}
_CORS = {
    b"access-control-allow-origin",
    b"access-control-allow-credentials",
    b"access-control-expose-headers",
}


def _some_ids() -> list[bytes]:
    """Of 32 hex digits."""
    return hexlify(os.urandom(16 * 256), b" ", 16).split()


class HeaderRules:
    def __init__(self, settings: Settings) -> None:
        self._id_headers = [name.lower().encode() for name in settings.request_id_headers]
        self._origins = {origin.encode() for origin in settings.cors_allowed_origins}
        self._new_ids = chain.from_iterable(iter(_some_ids, None))
        key = settings.replica_key
        self._auth = bearer_line(key)
        # We must be able to read the reply, so the replica is not invited to compress it.
        self._kept_from_replica = HOP_HEADERS | {b"accept-encoding", b"x-request-id"}
        if key or settings.tenants_file:
            self._kept_from_replica |= CREDENTIALS
        self._kept_from_client = HOP_HEADERS | _OURS | (_CORS if self._origins else set())

    def request_id(self, headers: Headers) -> bytes:
        for name in self._id_headers:
            if name in headers and _REQUEST_ID.fullmatch(headers[name]):
                return headers[name]
        return next(self._new_ids)

    def for_replica(
        self, headers: Headers, request_id: bytes, engine: Engine | None = None, edited: bool = False
    ) -> bytes:
        dropped = self._kept_from_replica | {b"content-encoding"} if edited else self._kept_from_replica
        rank = engine.rank_line if engine and b"x-data-parallel-rank" not in headers else b""
        return b"".join(
            (header_lines(headers, dropped), self._auth, rank, b"x-request-id: ", request_id, b"\r\n")
        )

    def for_client(self, headers: Headers, asked: Headers) -> bytes:
        lines = header_lines(headers, self._kept_from_client)
        return lines + self.cors(asked) if self._origins else lines

    def cors(self, asked: Headers) -> bytes:
        origin = asked.get(b"origin")
        if origin is None or not self._origins & {origin, b"*"}:
            return b""
        return b"access-control-allow-origin: %b\r\nvary: origin\r\n" % origin

    def preflight(self, asked: Headers) -> Reply | None:
        """None where the replicas decide."""
        if not self._origins:
            return None
        if not (allowed := self.cors(asked)):
            return Reply(400, b"Disallowed CORS origin")
        allowed += b"access-control-allow-methods: GET, POST\r\naccess-control-max-age: 600\r\n"
        if headers := asked.get(b"access-control-request-headers"):
            allowed += b"access-control-allow-headers: %b\r\n" % headers
        return Reply(204, lines=allowed)
