"""Connections to one replica: a request out, and its reply handed to a receiver as it arrives."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol, cast
from urllib.parse import urlsplit

import httptools

from router.http.messages import JOINED_BYTES, MAX_HEAD_BYTES, Headers, is_framed
from router.http.moderator import Moderator, Shortcut

CONNECT_SECS = 3.0
WRITE_AT_ONCE = 1 << 20
MAX_FETCH_BYTES = 32 << 20
# A host that vanishes closes nothing. With these, the kernel finds out within 15 s.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 3}.items()
    if hasattr(socket, name)
]


class CutShortError(ConnectionResetError):
    """The server took the connection, and then hung up."""


class Fetched(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class Receiver(Protocol):
    def on_head(self, status: int, headers: Headers) -> None: ...
    def on_data(self, data: bytes) -> None: ...
    def on_end(self) -> None: ...
    def on_break(self, stale: bool) -> None:
        """`stale`: a reused connection closed before a byte came, as when the replica had just expired it."""


class Flowing(Protocol):
    def shortcut(self) -> Shortcut | None:
        """For chunks that `on_data` would only pass on, as things stand."""


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._headers: Headers = {}
        self._head_bytes = 0
        self._in_body = False
        self._unsent: Iterator[memoryview] | None = None
        self._writable = True
        self._flowing: Flowing | None = None  # while a moderator reads for us
        self._between_chunks = False
        self.idle_since = 0.0
        """0 on its first use."""

    def send(self, method: bytes, url: bytes, lines: bytes, body: list[bytes], receiver: Receiver) -> None:
        self._receiver, self._headers, self._head_bytes, self._in_body = receiver, {}, 0, False
        size, upstream = sum(map(len, body)), self._upstream
        length = b"content-length: %d\r\n\r\n" % size
        head = b"".join((method, b" ", upstream.prefix, url, upstream.version_and_host, lines, length))
        if self._transport.is_closing():
            self.connection_lost(None)
        elif size < JOINED_BYTES:
            self._transport.write(b"".join((head, *body)))
        elif size <= WRITE_AT_ONCE:
            self._transport.writelines((head, *body))
        else:  # in slices, so that TLS does not encrypt it all in one stall
            self._transport.write(head)
            self._unsent = (
                memoryview(piece)[at : at + WRITE_AT_ONCE]
                for piece in body
                for at in range(0, len(piece), WRITE_AT_ONCE)
            )
            self._write_more()

    def _write_more(self) -> None:
        if self._unsent and self._writable and not self._transport.is_closing():
            if (piece := next(self._unsent, None)) is None:
                self._unsent = None
            else:
                self._transport.write(piece)
                self._upstream.loop.call_soon(self._write_more)

    def drop(self, receiver: Receiver) -> None:
        """Give up `receiver`'s request, if it is still going. Closing is how vLLM is told to abort."""
        if self._receiver is receiver:
            self._receiver = None
            self.abort()

    def pause(self) -> None:
        if self._receiver:
            self.unbatch()
            self._transport.pause_reading()

    def resume(self) -> None:
        if self._receiver:
            self.unbatch()
            self._transport.resume_reading()

    def flowed(self, moderator: Moderator, receiver: Flowing) -> None:
        """Called for each chunk in mid-stream, where the next may wait a moment."""
        # Under TLS only the transport can read.
        if (
            not self._flowing
            and moderator.count()
            and not self._upstream.tls
            and self._transport.is_reading()
        ):
            self._transport.pause_reading()
            self._descriptor = self._socket.fileno()
            moderator.add(self._descriptor, self)
            self._moderator, self._flowing = moderator, receiver

    def shortcut(self) -> Shortcut | None:
        return self._flowing.shortcut() if self._flowing and self._between_chunks else None

    def delay_acks(self) -> None:
        """Acknowledging each chunk is a fifth of its cost. The kernel goes back to that at any lull."""
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def unbatch(self) -> None:
        if self._flowing:
            self._moderator.remove(self._descriptor)
            self._flowing = None
            if not self._transport.is_closing():
                self._transport.resume_reading()

    def abort(self) -> None:
        self.unbatch()
        self._transport.abort()

    def close(self) -> None:
        self._transport.close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    # The transport's calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket: socket.socket = transport.get_extra_info("socket")
        for level, option, value in _KEEPALIVE:
            self._socket.setsockopt(level, option, value)

    def eof_received(self) -> None:
        if self._receiver and self._in_body and not is_framed(self._headers):
            receiver, self._receiver = self._receiver, None
            receiver.on_end()

    def connection_lost(self, exc: Exception | None) -> None:
        receiver, self._receiver, self._unsent = self._receiver, None, None
        self.unbatch()
        with suppress(AttributeError):
            del self._parser  # it refers back to us
        if receiver:
            receiver.on_break(self.idle_since > 0 and self._head_bytes == 0)

    def data_received(self, data: bytes) -> None:
        if self._receiver is None:
            self.abort()
            return
        if not self._in_body:
            self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self.abort()
        if self._between_chunks and not data.endswith(b"\n"):  # the next one's size has begun
            self._between_chunks = False
        if not self._in_body and self._head_bytes > MAX_HEAD_BYTES:
            self.abort()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._write_more()

    # The parser's calls

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_body:
            headers, name = self._headers, name.lower()
            # Cookies cannot be joined by commas, so a repeat keeps a line of its own.
            headers[name] = b"%b\r\n%b: %b" % (headers[name], name, value) if name in headers else value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self._headers = {}
        elif self._receiver and not self._in_body:
            self._in_body = True
            self._receiver.on_head(status, self._headers)

    def on_body(self, data: bytes) -> None:
        if self._receiver:
            self._receiver.on_data(data)

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_message_complete(self) -> None:
        self._between_chunks = False
        if self._receiver and self._in_body:
            receiver, self._receiver = self._receiver, None
            if self._parser.should_keep_alive() and not self._unsent and self._writable:
                if self._flowing:
                    self.unbatch()
                self._transport.resume_reading()
                self._upstream.keep(self)
            else:
                self.abort()
            receiver.on_end()


class Upstream:
    def __init__(self, url: str, idle_secs: float, tls: ssl.SSLContext | None = None) -> None:
        parts = urlsplit(url)
        self.loop = asyncio.get_running_loop()
        self.prefix = parts.path.encode()
        self.version_and_host = b" HTTP/1.1\r\nhost: %b\r\n" % parts.netloc.encode()
        self.tls = tls
        self._address = (parts.hostname or "", parts.port or 0)
        self._idle_secs = idle_secs
        self._idle: deque[Connection] = deque()

    def reuse(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.idle_since < self.loop.time() - self._idle_secs:
                connection.close()
            elif not connection.is_closing():
                return connection
        return None

    async def connect(self) -> Connection:
        """Raises OSError, of which a timeout is one."""
        try:
            async with asyncio.timeout(CONNECT_SECS):
                _, connection = await self.loop.create_connection(
                    lambda: Connection(self), *self._address, ssl=self.tls
                )
        except UnicodeError:  # as for an empty or overlong label
            raise socket.gaierror(socket.EAI_NONAME, "its host name is not valid") from None
        return connection

    def keep(self, connection: Connection) -> None:
        connection.idle_since = self.loop.time()
        self._idle.append(connection)

    def expire(self, *, everything: bool = False) -> None:
        """vLLM closes idle connections after 5 s, so we let go of ours sooner."""
        oldest = self.loop.time() - self._idle_secs
        while self._idle and (everything or self._idle[0].idle_since < oldest):
            self._idle.popleft().close()

    async def fetch(
        self,
        method: bytes,
        url: bytes,
        lines: bytes,
        timeout: float,
        body: bytes = b"",
        *,
        fresh: bool = False,
    ) -> Fetched:
        """A whole reply. Raises OSError."""
        collector = _Collector(self.loop.create_future())
        async with asyncio.timeout(timeout):
            connection = (None if fresh else self.reuse()) or await self.connect()
            try:
                connection.send(method, url, lines, [body], collector)
                reply = await collector.done
            finally:
                connection.drop(collector)
        if reply is None and collector.stale:
            return await self.fetch(method, url, lines, timeout, body, fresh=True)
        if reply is None:
            raise CutShortError("the reply was cut short")
        return reply


class _Collector:
    def __init__(self, done: asyncio.Future[Fetched | None]) -> None:
        self.done = done
        self.stale = False
        self._head = Fetched(0, {}, b"")
        self._body = bytearray()

    def on_head(self, status: int, headers: Headers) -> None:
        self._head = Fetched(status, headers, b"")

    def on_data(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > MAX_FETCH_BYTES:
            self.on_break(False)

    def on_end(self) -> None:
        if not self.done.done():
            self.done.set_result(self._head._replace(body=bytes(self._body)))

    def on_break(self, stale: bool) -> None:
        self.stale = stale
        if not self.done.done():
            self.done.set_result(None)
