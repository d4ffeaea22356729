"""`kvroute explain`: where a request would go, and where two prompts part."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt, SecretStr

from replica.command.errors import UsageError
from replica.command.options import Options, parse
from replica.command.urls import ServerUrl
from router.insight import layout
from router.insight.asking import NoRouterError, ask, not_an_admin_port

DEFAULT_URL = "http://127.0.0.1:29000"
ASK_SECS = 30.0
MOST_FILE_BYTES = 128 << 20


class ExplainOptions(Options):
    """Show where a request would go and each term of the cost. With two, also where their prompts part."""

    positional = ("file", "file2")
    other_names = {"admin_url": ("--url",)}  # noqa: RUF012

    file: str = Field(title="FILE", description="a request body in JSON; - reads standard input")
    file2: str | None = Field(None, title="FILE2", description="a request that follows it")
    admin_url: ServerUrl | None = Field(None, description=f"the router's admin port (default {DEFAULT_URL})")
    admin_port: int | None = Field(None, ge=1, le=65535, description="the same, on this machine")
    admin_key: SecretStr | None = Field(None, description="its key (default: KVROUTE_ADMIN_KEY)")
    tenant: str | None = Field(None, title="NAME", description="as sent by this tenant")
    path: str | None = Field(None, description="the API, such as /v1/messages (default: told from the body)")
    tokenizer: str | None = Field(
        None, title="NAME_OR_FOLDER", description="compare two bodies here, with no router; `none` for text"
    )
    chat_template: str | None = Field(None, title="FILE", description="with --tokenizer: as given to vLLM")
    block_size: PositiveInt = Field(
        16, title="TOKENS", description="with no router: the replicas' block size"
    )
    as_json: bool = Field(False, description="print JSON")


class Saved(NamedTuple):
    body: dict[str, Any]
    path: str | None


def main(argv: list[str], prog: str) -> int:
    options = parse(ExplainOptions, argv, prog)
    url = options.admin_url or (options.admin_port and f"http://127.0.0.1:{options.admin_port}") or None
    usual = f"http://127.0.0.1:{port}" if (port := os.environ.get("KVROUTE_ADMIN_PORT")) else DEFAULT_URL
    if options.chat_template and options.tokenizer in (None, "none"):
        raise UsageError("--chat-template needs --tokenizer")
    if options.tokenizer and not options.file2:
        raise UsageError("--tokenizer is for comparing two bodies; only a router knows where one would go")
    saved = [_load(name) for name in (options.file, options.file2) if name]
    path = options.path or saved[-1].path
    bodies = [json.dumps(each.body).encode() for each in saved]

    route = pair = None
    if url or not options.tokenizer:
        try:
            route = _ask(url or usual, "/explain", bodies[-1], path, options)
        except NoRouterError:
            if url or not options.file2:
                raise
            print(f"No router is at {usual}, so the prompts are compared as text.", file=sys.stderr)
    if options.file2 and route and not options.tokenizer:
        both = b'{"first":%b,"second":%b}' % tuple(bodies)
        pair = _ask(url or usual, "/explain/pair", both, path, options)
    elif options.file2:
        import asyncio

        pair = asyncio.run(_compare_here(bodies, path, options))

    if options.as_json:
        print(json.dumps((route or {}) | ({"pair": pair} if pair else {}), indent=2))
    else:
        print(
            "\n\n".join([*([layout.pair(pair)] if pair else []), *([layout.route(route)] if route else [])])
        )
    return 0


def _load(name: str) -> Saved:
    """A body, a line of a batch file, or a bare list of messages."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
        if len(data) > MOST_FILE_BYTES:
            raise UsageError(f"{name} is over {MOST_FILE_BYTES >> 20} MiB")
        content = json.loads(data, strict=False)  # takes UTF-16 and byte-order marks too
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        problem = "it should hold one request only" if error.msg == "Extra data" else error.msg.lower()
        problem = problem if error.doc.strip() else "it is empty"
        raise UsageError(f"{name}, line {error.lineno}, column {error.colno}: not JSON ({problem})") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError, ValueError:
        raise UsageError(f"{name} is nested too deeply, or has a number too long to read") from None
    path = None
    if isinstance(content, list) and content and all(isinstance(m, dict) and "role" in m for m in content):
        content = {"messages": content}
    elif isinstance(content, dict) and isinstance(content.get("body"), dict):
        content, path = content["body"], content.get("url")
    if not isinstance(content, dict) or content.keys().isdisjoint(_PROMPT_FIELDS):
        raise UsageError(f"{name} is not a request body: expected an object with messages, prompt or input")
    return Saved(content, path if isinstance(path, str) else None)


_PROMPT_FIELDS = ("messages", "prompt", "input", "text", "token_ids", "input_ids", "query", "documents")


def _ask(url: str, route: str, body: bytes, path: str | None, options: ExplainOptions) -> dict[str, Any]:
    key = options.admin_key.get_secret_value() if options.admin_key else os.environ.get("KVROUTE_ADMIN_KEY")
    query = {"path": path, "tenant": options.tenant}
    answer = ask(url, route, dict[str, Any], key=key, secs=ASK_SECS, body=body, query=query)
    if "exact_tokens" not in answer:
        raise not_an_admin_port(url)
    return answer


async def _compare_here(bodies: list[bytes], path: str | None, options: ExplainOptions) -> dict[str, Any]:
    from router.insight.pairs import api_of, compare_calls
    from router.prompts.call import UnsafeBodyError
    from router.prompts.reader import PromptReader

    reader = PromptReader(deadline=ASK_SECS, chat_template=options.chat_template)
    try:
        source = None if options.tokenizer == "none" else options.tokenizer
        if source and (problem := await reader.load([source], source)):
            raise UsageError(problem)
        first, second = [await reader.read(api_of(body, path), [body], {}, None) for body in bodies]
        if source and first.text and second.text:
            print(f"The prompts cannot be tokenized ({first.fallback}), so this is by text.", file=sys.stderr)
        same = first.model == second.model or None in (first.model, second.model)
        return compare_calls(first, second, options.block_size, same_cache=same)
    except UnsafeBodyError as error:
        raise UsageError(error.message) from None
    except ValueError as error:
        raise UsageError(str(error)) from None
    finally:
        reader.close()
