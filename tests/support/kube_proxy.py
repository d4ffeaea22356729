"""Stands in for a Service: passes each connection to one of its ready pods."""

import asyncio
import random
import socket
import threading
from contextlib import closing, suppress


class Proxy:
    """`backends` gives the addresses and ports that may take a connection now."""

    def __init__(self, address, port, backends):
        self.address, self._backends = address, backends
        self._closing = threading.Event()
        listener = socket.create_server((address, port))
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener)])
        self._thread.start()

    def close(self):
        self._closing.set()
        self._thread.join()

    async def _serve(self, listener):
        with closing(await asyncio.start_server(self._connect, sock=listener)):
            await asyncio.to_thread(self._closing.wait)

    async def _connect(self, reader, writer):
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            if backends := self._backends():
                pod_reader, pod_writer = await asyncio.open_connection(*random.choice(backends))
                with closing(pod_writer):
                    await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))


async def _copy(reader, writer):
    with closing(writer):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
