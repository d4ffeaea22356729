"""A DNS name with an address for each replica, such as a scaled Compose service or a headless Service."""

import asyncio
import socket
from typing import NoReturn
from urllib.parse import urlsplit

from replica.command.urls import server_url
from router.discovery.roster import Roster
from router.discovery.source import Source

POLL_SECS = 2.0
TIMEOUT_SECS = 10.0
DENIALS = 3
"""Answers of "no such name" in a row that we believe. A name server that is starting gives one or two."""


class Name(Source):
    def __init__(self, url: str, roster: Roster) -> None:
        super().__init__(url, roster)
        self._url = urlsplit(url)

    async def run(self) -> NoReturn:
        denials = 0
        while True:
            try:
                async with asyncio.timeout(TIMEOUT_SECS):
                    self.saw(dict.fromkeys(await self._resolve()))
                denials = 0
            except (OSError, UnicodeError) as error:
                denied = getattr(error, "errno", None) in (socket.EAI_NONAME, socket.EAI_NODATA)
                denials = denials + 1 if denied else 0
                # Addresses that the name has given up may pass to someone who should not get prompts.
                if denials >= DENIALS:
                    self.saw({})
                else:
                    self.failed(str(error) or "the name server does not answer")
            await asyncio.sleep(POLL_SECS)

    async def _resolve(self) -> list[str]:
        url = self._url
        records = await asyncio.get_running_loop().getaddrinfo(
            url.hostname, url.port, type=socket.SOCK_STREAM
        )
        addresses = sorted(str(record[4][0]) for record in records)
        # On a dual-stack network each replica has two addresses, and must not count twice.
        hosts = [address for address in addresses if ":" not in address] or [f"[{a}]" for a in addresses]
        return [server_url(f"http://{host}:{url.port}{url.path}") for host in hosts]
