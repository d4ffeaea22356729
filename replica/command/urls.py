"""One spelling for each replica's address, since routers and publishers find each other by it."""

import ipaddress
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator


def server_url(text: str) -> str:
    """`scheme://host:port[/path]`. A trailing `/v1`, as clients are given it, is dropped."""
    try:
        parts = urlsplit(text.strip())
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        raise ValueError(f"{text!r} is not a valid URL; write it like http://127.0.0.1:8000") from None
    if parts.username or parts.password:
        raise ValueError("a server's URL cannot hold a user name or password")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        address = text.rpartition("//")[2].partition("?")[0].partition("#")[0] or "127.0.0.1:8000"
        raise ValueError(f"{text!r} is not the URL of an HTTP server; did you mean http://{address}?")
    if not re.fullmatch(r"[\w.:%-]+", parts.hostname, re.ASCII) or not re.fullmatch(r"[!-~]*", parts.path):
        raise ValueError(f"{text!r} has characters that a URL cannot")
    # Over TLS the name stays, since the certificate has it.
    host = "127.0.0.1" if (parts.scheme, parts.hostname) == ("http", "localhost") else parts.hostname
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}{path}"


ServerUrl = Annotated[str, AfterValidator(server_url)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
