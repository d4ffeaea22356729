"""How a command asks a running router, on its admin port."""

from typing import Any

import httpx
import msgspec

from replica.command.errors import UsageError
from router.insight.layout import printable

CONNECT_SECS = 5.0


class NoRouterError(UsageError):
    pass


def ask[T](
    url: str,
    route: str,
    shape: type[T],
    *,
    key: str | None,
    secs: float,
    query: dict[str, Any],
    body: bytes = b"",
) -> T:
    """A POST. Values in `query` that are None are left out."""
    headers = {"content-type": "application/json"}
    if key := key and key.strip():
        if not (key.isascii() and key.isprintable()):
            raise UsageError("the admin key is one line of printable ASCII")
        headers["authorization"] = f"Bearer {key}"
    try:
        reply = httpx.post(
            url + route,
            content=body,
            params={name: value for name, value in query.items() if value is not None},
            headers=headers,
            timeout=httpx.Timeout(secs, connect=CONNECT_SECS),
            trust_env=url.startswith("https:"),
            verify=url.startswith("https:"),  # loading the certificates is most of a command's time
        )
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
        cause = str(error).rpartition("] ")[2] or "timed out"
        raise NoRouterError(
            f"no router answers at {url} ({cause}); --admin-url names its admin port"
        ) from None
    except httpx.HTTPError as error:
        raise UsageError(f"{url} gave no answer ({type(error).__name__})") from None
    if reply.status_code == 401:
        raise UsageError(f"{url} wants its admin key: set KVROUTE_ADMIN_KEY or give --admin-key")
    try:
        if reply.is_success:
            return msgspec.json.decode(reply.content, type=shape)
        raise UsageError(printable(reply.json()["error"]["message"]))
    except ValueError, LookupError, TypeError, msgspec.DecodeError:
        raise not_an_admin_port(url) from None


def not_an_admin_port(url: str) -> UsageError:
    return UsageError(f"{url} is not a router's admin port, which is 29000 by default")
