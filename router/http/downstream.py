"""One client connection: whole requests in, one reply at a time out."""

import asyncio
import fcntl
import logging
import termios
from collections import deque
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, cast

import httptools
import msgspec

from router.http.convoy import Rider, Stop
from router.http.messages import JOINED_BYTES, MAX_HEAD_BYTES, STATUS_LINES, Headers, Reply

if TYPE_CHECKING:
    from router.http.server import Server

log = logging.getLogger(__name__)

# Longer than the load balancers in front of us keep theirs, or they would send into a closing socket.
IDLE_SECS = 620.0
# A client that is still sending would get a reset instead of our refusal, so we read on for a while.
LINGER_SECS = 5.0
# At shutdown, an idle connection may have a request on its way.
RETIRE_SECS = 1.0
SLOWEST_BYTES_PER_SEC = 4096
SMALL_PIECE = 4096
LARGE_BODY = 1 << 20
_CHUNK = b"%x\r\n%b\r\n"
NO_ROOM = "The router has no room for more request bodies (--max-buffered-size)."


class Request(msgspec.Struct, eq=False, gc=False):
    began: float = msgspec.field(default_factory=monotonic)
    method: bytes = b""
    url: bytes = b""
    headers: Headers = {}
    body: list[bytes] = []
    size: int = 0
    """Body bytes counted against the server's budget."""
    keep_alive: bool = False
    old: bool = False
    """HTTP/1.0, which has no chunks."""
    reply: Reply | None = None
    """Set when it was settled before its body was read."""
    context: Any = None
    """The handler's own."""


class Source(Protocol):
    """Where a streamed reply comes from."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Downstream(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, server: Server) -> None:
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._incoming: Request | None = None
        self._in_body = False
        self._overhead = 0  # bytes since the last that were body: a head, chunk sizes or trailers
        self._requests: deque[Request] = deque()  # the first is being answered
        self._rider: Rider | None = None
        self._arrival = Stop(server.convoy)  # where the rider waits between requests
        self.convoy = server.convoy
        self._paused = False
        self._deaf = False
        self._chunked = False
        self._source: Source | None = None
        self.read_by = server.now + server.limits.stall_secs
        self.write_by = inf
        self._flush_by = inf

    @property
    def busy(self) -> bool:
        return bool(self._requests) or self._incoming is not None

    @property
    def blocked(self) -> bool:
        """The client is not keeping up with what we write."""
        return self.write_by != inf

    # Answering. A client may leave a turn of the loop before its rider learns of it, so each write checks.

    def send(self, reply: Reply) -> None:
        if self._transport.is_closing():
            return
        framing = b"" if reply.status in (204, 304) else b"content-length: %d\r\n" % len(reply.body)
        head = self._head(reply.status, reply.lines, framing)
        if self._requests[0].method == b"HEAD":
            self._transport.write(head)
        elif len(reply.body) < JOINED_BYTES:
            self._transport.write(head + reply.body)
        else:
            self._transport.writelines((head, reply.body))

    def start_stream(self, status: int, lines: bytes, data: bytes = b"") -> None:
        """`data` is its first part, which shares a packet with the head."""
        if self._transport.is_closing():
            return
        request = self._requests[0]
        self._chunked = not request.old
        request.keep_alive &= self._chunked
        head = self._head(status, lines, b"transfer-encoding: chunked\r\n" * self._chunked)
        self._transport.writelines((head, _CHUNK % (len(data), data) if data and self._chunked else data))

    def pace(self, source: Source | None) -> None:
        """Pause `source` whenever the client falls behind."""
        self._source = source
        if source and self.blocked:
            source.pause()

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(_CHUNK % (len(data), data) if self._chunked else data)

    def for_chunks(self) -> asyncio.WriteTransport | None:
        """Where to write a chunk that has its framing already, if this client takes chunks."""
        return self._transport if self._chunked else None

    def end_stream(self) -> None:
        if self._chunked:
            self.write(b"")

    def break_stream(self) -> None:
        """End without the last chunk, which is how HTTP says that a reply is cut."""
        self._requests[0].keep_alive = False

    def count_body(self, request: Request, size: int) -> bool:
        """Its body has grown to `size`. Whether there is room for that."""
        self._server.buffered += size - request.size
        request.size = size
        return self._server.buffered <= self._server.limits.buffered_bytes

    def drop_body(self, request: Request) -> None:
        self._server.buffered -= request.size
        request.size, request.body = 0, []

    def _head(self, status: int, lines: bytes, framing: bytes) -> bytes:
        request = self._requests[0]
        if self._server.closing or not request.keep_alive:
            request.keep_alive = False
            framing += b"connection: close\r\n"
        elif request.old:
            framing += b"connection: keep-alive\r\n"
        return b"".join((STATUS_LINES[status], lines, framing, b"\r\n"))

    def _queue(self, request: Request) -> None:
        self._incoming, self._in_body, self._overhead, self.read_by = None, False, 0, inf
        self._requests.append(request)
        if self._rider is None:
            self._rider = Rider(self._answer(), self.convoy)
        elif not self._arrival.go():
            self._pause()

    async def _answer(self) -> None:
        """One rider serves all of a connection's requests, as waking it costs less than making another."""
        server, requests = self._server, self._requests
        try:
            while True:
                request = requests[0]
                if request.reply is None:
                    await server.handler.serve(request, self)
                else:
                    self.send(request.reply)
                self.drop_body(requests.popleft())
                if not request.keep_alive:
                    return self._hang_up()
                if self.write_by != inf:  # else pipelined requests would pile up replies without bound
                    self._pause()
                elif self._paused:
                    self._resume()
                if not requests:
                    idle_secs = RETIRE_SECS if server.closing else IDLE_SECS
                    self.read_by = server.now + (server.limits.stall_secs if self._incoming else idle_secs)
                    await self._arrival
        except Exception:
            log.exception("a request met a fault in the router itself")
            self.abort()

    def _pause(self) -> None:
        self._paused = True
        self._transport.pause_reading()

    def _resume(self) -> None:
        self._paused = False
        self._transport.resume_reading()

    # Ending

    def retire(self) -> None:
        if not self.busy:
            self.read_by = min(self.read_by, self._server.now + RETIRE_SECS)

    def expire(self) -> None:
        if self._incoming and not self._requests and not self.blocked:
            self._refuse(408, "The request arrived too slowly.")
        elif self._requests and self.write_by >= self._server.now:
            self.read_by = inf  # we are the ones who stopped reading
        elif not (self._server.closing and self._is_flushing()):
            self.abort()

    def _is_flushing(self) -> bool:
        """Whether its last reply is still on its way, and has time left."""
        now, sock = self._server.now, self._transport.get_extra_info("socket")
        self._flush_by = min(self._flush_by, now + self._server.limits.stall_secs)
        if sock is None or min(self._flush_by, self.write_by) < now:
            return False
        # A TLS transport does not count what it has encrypted, but the kernel then has some too.
        return self._transport.get_write_buffer_size() > 0 or any(
            fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4))
        )

    def abort(self) -> None:
        self._transport.abort()

    def _hang_up(self) -> None:
        self.read_by = self._server.now + (LINGER_SECS if self._deaf else self._server.limits.stall_secs)
        self._discard()
        if not self._deaf:
            self._transport.close()
        elif not self._transport.is_closing():
            self._resume()
            if self._transport.can_write_eof():
                self._transport.write_eof()
        self._deaf = True

    def _discard(self) -> None:
        for request in (*self._requests, self._incoming):
            if request:
                self.drop_body(request)
        self._requests.clear()
        self._incoming = None

    def _refuse(self, status: int, message: str) -> None:
        request = self._incoming or Request()
        self._settle(request, self._server.handler.refuse(request, status, message))

    def _settle(self, request: Request, reply: Reply) -> None:
        """Answer without reading the rest, after which the connection cannot be used."""
        self.drop_body(request)
        request.reply, request.keep_alive, self._deaf = reply, False, True
        self._queue(request)

    # The transport's calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        if len(self._server.connections) > self._server.limits.connections:
            self._refuse(503, "The router has too many open connections (--max-connections).")
        elif self._server.stopped:
            self.retire()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        if self._rider:
            self._rider.cancel()
        self._rider = None
        self._discard()
        del self._parser  # it refers back to us

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError as error:
            if not self._deaf:
                self._refuse(400, f"The request is not valid HTTP: {error}.")
        else:
            if self._overhead > 2 * MAX_HEAD_BYTES and self._incoming and not self._deaf:
                self._refuse(431, f"The request's headers are over {MAX_HEAD_BYTES} bytes.")

    def _decline_upgrade(self, rest: bytes) -> None:
        """llhttp stops before the body of a request that offers an upgrade, as Java's client does for h2c."""
        if self._deaf or self._incoming is None:
            return
        headers = self._incoming.headers
        framing = [
            b"%b: %b\r\n" % (n, headers[n]) for n in (b"content-length", b"transfer-encoding") if n in headers
        ]
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"POST / HTTP/1.1\r\n%b\r\n%b" % (b"".join(framing), rest))

    def pause_writing(self) -> None:
        self.write_by = self._server.now + self._server.limits.stall_secs
        if self._source:
            self._source.pause()

    def resume_writing(self) -> None:
        self.write_by = inf
        if self._source:
            self._source.resume()
        self._read_on()

    def _read_on(self) -> None:
        if len(self._requests) < 2 and not self.blocked:
            self._resume()

    # The parser's calls

    def on_message_begin(self) -> None:
        if self._incoming is None and not self._deaf:
            self._incoming = Request()
            self.read_by = self._server.now + self._server.limits.stall_secs

    def on_url(self, url: bytes) -> None:
        if self._incoming and not self._in_body:
            self._incoming.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._incoming and not self._in_body:  # trailers are dropped
            headers, name = self._incoming.headers, name.lower()
            headers[name] = headers[name] + b", " + value if name in headers else value

    def on_headers_complete(self) -> None:
        request, parser = self._incoming, self._parser
        if request is None or self._in_body:
            return
        self._in_body = True
        request.method, request.keep_alive = parser.get_method(), parser.should_keep_alive()
        headers, limits = request.headers, self._server.limits
        # Only HTTP/1.1 stays open unasked, and the parser is slow to say which it is.
        if not request.keep_alive or b"connection" in headers or b"proxy-connection" in headers:
            request.old = parser.get_http_version() != "1.1"
        coding, length = headers.get(b"transfer-encoding"), int(headers.get(b"content-length", 0))
        if (
            self._overhead
            > MAX_HEAD_BYTES
            < len(request.url) + sum(len(n) + len(v) for n, v in headers.items())
        ):
            self._refuse(431, f"The request's headers are over {MAX_HEAD_BYTES} bytes.")
        elif coding is not None and (request.old or coding.strip().lower() != b"chunked"):
            self._refuse(400, "The only transfer encoding allowed is chunked, over HTTP/1.1.")
        elif reply := self._server.handler.admit(request):
            request.reply = reply
            if length > MAX_HEAD_BYTES or coding or b"expect" in headers:
                self._settle(request, reply)
        elif length > limits.body_bytes or self._server.buffered + length > limits.buffered_bytes:
            self._refuse_body(length)
        elif b"expect" in headers and not (self._requests or request.old):
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._overhead = 0

    def on_body(self, data: bytes) -> None:
        request, server, size = self._incoming, self._server, len(data)
        self._overhead = 0
        if request is None or request.reply:
            return
        request.size += size
        server.buffered += size
        if request.size > server.limits.body_bytes or server.buffered > server.limits.buffered_bytes:
            self._refuse_body(request.size)
            return
        if request.body and len(request.body[-1]) + size < SMALL_PIECE:
            request.body[-1] += data  # tiny chunks would cost many times their size
        else:
            request.body.append(data)
            if request.size > LARGE_BODY:  # the loop would read on for 8 MB before it served anyone else
                self._pause()
                server.loop.call_soon(self._read_on)
        earned, latest = self.read_by + size / SLOWEST_BYTES_PER_SEC, server.now + server.limits.stall_secs
        self.read_by = earned if earned < latest else latest

    def on_message_complete(self) -> None:
        if self._incoming and not self._parser.should_upgrade():
            self._queue(self._incoming)

    def _refuse_body(self, size: int) -> None:
        if size > (most := self._server.limits.body_bytes):
            self._refuse(413, f"The body is over the limit of {most} bytes (--max-payload-size).")
        else:
            self._refuse(503, NO_ROOM)
