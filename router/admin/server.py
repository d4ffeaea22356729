"""The admin listener and who may use it."""

import hmac
import socket
from base64 import b64decode
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from replica.command.urls import is_loopback
from router.settings import Settings

OPEN_PATHS = frozenset({"/metrics", "/health", "/liveness", "/readiness"})


class AdminError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def json_reply(content: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), status=status, content_type="application/json")


class AdminServer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.app = web.Application(middlewares=[self._guard], client_max_size=settings.max_payload_size)
        self._runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=1, auto_decompress=False)

    async def listen(self, sock: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, sock).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in OPEN_PATHS:
                self._authorize(request)
            return await handler(request)
        except AdminError as error:
            reply = json_reply({"error": {"message": str(error), "code": error.status}}, error.status)
            if error.status == 401:
                reply.headers["www-authenticate"] = 'Basic realm="kvroute"'  # so that a browser asks
            return reply

    def _authorize(self, request: web.Request) -> None:
        # Any web page can make the operator's browser call this port, also under a name of its own.
        origin = request.headers.get("origin")
        if origin is not None and origin.partition("://")[2] != request.host:
            raise AdminError(403, "Requests from other web pages are refused.")
        if key := self._settings.admin_key:
            if not hmac.compare_digest(
                _presented(request).encode(errors="replace"), key.get_secret_value().encode()
            ):
                raise AdminError(401, "Send the admin key as a bearer token, or as the password.")
        elif not self._settings.admin_is_local:
            raise AdminError(403, "The admin port is not on loopback, so this needs --admin-key to be set.")
        elif not is_loopback(request.url.host or ""):
            raise AdminError(403, "Without --admin-key, call the admin port as localhost or 127.0.0.1.")


def _presented(request: web.Request) -> str:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip()
    try:
        return b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return ""
