"""For vLLM's `--middleware`: its key covers only some paths, and `/invocations` would run anyone's prompt.

vLLM may be in an environment of its own, so this folder goes on its path, and we import nothing of ours.
A chart can read only its own files, so it has a copy, which a test keeps equal.
"""

import hmac
import os
from typing import Any

_READING = (None, "GET", "HEAD", "OPTIONS")
"""Probes and metrics stay open. vLLM itself guards the few such paths that hold prompts."""


class Lock:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("method") in _READING or _has_key(scope):
            await self._app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b'{"error":"Unauthorized"}'})


def _has_key(scope: dict[str, Any]) -> bool:
    given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")[2]
    keys = scope["app"].state.args.api_key or [os.environ["VLLM_API_KEY"]]
    return any(hmac.compare_digest(given, key.encode()) for key in keys)
