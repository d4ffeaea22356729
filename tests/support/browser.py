"""A real Chromium, driven over its DevTools protocol."""

import os
import shutil
import tempfile
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import aiohttp

from tests.support.processes import Process
from tests.support.waiting import eventually_async

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server"),
    *("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--remote-debugging-port=0"),
)


class Page:
    def __init__(self, socket):
        self.problems = []
        """Exceptions, failed loads and breaches of the content security policy."""
        self.urls = []
        self.prompts = 0
        self._password = None
        self._socket, self._ids = socket, count(1)

    async def call(self, method, **params):
        sent = await self._send(method, **params)
        while (message := await self._socket.receive_json(timeout=120)).get("id") != sent:
            await self._on_event(message.get("method"), message.get("params"))
        assert "error" not in message, message
        return message["result"]

    async def type_when_asked(self, password):
        """Into the browser's own prompt."""
        self._password = password
        await self.call("Fetch.enable", handleAuthRequests=True)

    async def view(self, width, height=800, scheme="light", scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        await self.call("Emulation.setDeviceMetricsOverride", **size)
        await self.call(
            "Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}]
        )
        await self.run("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    async def run(self, script):
        reply = await self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    async def text(self, selector="body"):
        return await self.run(f"document.querySelector({selector!r})?.innerText ?? ''")

    async def shows(self, selector, text):
        async def check():
            assert text in await self.text(selector), self.problems
            return True

        await eventually_async(check, timeout=60, interval=0.1)

    async def _send(self, method, **params):
        await self._socket.send_json({"id": (sent := next(self._ids)), "method": method, "params": params})
        return sent

    async def _on_event(self, method, params):
        if method == "Runtime.exceptionThrown":
            self.problems.append(params["exceptionDetails"])
        elif method == "Log.entryAdded" and params["entry"]["level"] == "error":
            self.problems.append(params["entry"])
        elif method == "Network.requestWillBeSent":
            self.urls.append(params["request"]["url"])
        elif method == "Fetch.requestPaused":
            await self._send("Fetch.continueRequest", requestId=params["requestId"])
        elif method == "Fetch.authRequired":
            self.prompts += 1
            typed = {"response": "ProvideCredentials", "username": "", "password": self._password}
            await self._send(
                "Fetch.continueWithAuth", requestId=params["requestId"], authChallengeResponse=typed
            )


@asynccontextmanager
async def open_page():
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    assert program, "no Chromium on PATH; run scripts/tools/chromium.sh"
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # it will not start otherwise
    with (
        tempfile.TemporaryDirectory(prefix="kvroute-browser-", ignore_cleanup_errors=True) as profile,
        Process([program, *FLAGS, *as_root, f"--user-data-dir={profile}", "about:blank"]),
    ):
        port, *_ = await eventually_async(
            lambda: Path(profile, "DevToolsActivePort").read_text().split(), 120
        )
        async with aiohttp.ClientSession() as http:

            async def tab():
                async with http.get(f"http://127.0.0.1:{port}/json") as reply:
                    return next((each for each in await reply.json() if each["type"] == "page"), None)

            address = (await eventually_async(tab, 120))["webSocketDebuggerUrl"]
            async with http.ws_connect(address, max_msg_size=0) as socket:
                page = Page(socket)
                for domain in ("Runtime", "Log", "Network"):
                    await page.call(f"{domain}.enable")
                yield page
