"""Server-sent events, as far as the APIs need them."""

import msgspec


def data_of(event: bytes) -> bytes:
    """The event's data lines, joined. Empty for a comment or a ping."""
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()


def parse[T](decoder: msgspec.json.Decoder[T], data: bytes) -> T | None:
    try:
        return decoder.decode(data)
    except msgspec.DecodeError, ValueError, RecursionError:
        return None


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), data)
