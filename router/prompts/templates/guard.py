"""What compiled templates call: checks on their time and memory, and the sandbox's rules made cheap."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from math import inf
from sys import getsizeof
from time import monotonic, thread_time
from types import NoneType
from typing import Any

from jinja2 import Undefined, pass_eval_context
from jinja2.exceptions import SecurityError
from jinja2.filters import do_replace, do_trim, sync_do_join
from jinja2.nodes import EvalContext

from router.prompts.cache import Cache, Value
from router.prompts.pace import TooHeavyError, UnfinishedError
from router.prompts.templates.sandbox import Sandbox, to_json
from router.prompts.templates.survey import GUARDED_METHODS
from router.prompts.tokens.incremental import Piece

# One stands for all: they differ only in their error messages, which we never show.
UNDEFINED = Undefined()

_UNWATCHED_SECS, _WATCHED_SECS = 0.001, 0.003
_MOST_CHARS_ON_LOOP = 1 << 22
_CONTAINERS = (list, tuple, dict)
_SCALARS = (int, float, NoneType, Undefined)


def scalar(value: Any) -> Hashable:
    """As a part of a key: equal only for values that a template cannot tell apart."""
    kind = type(value)
    if kind is str or kind is int or value is None:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is Undefined:
        return (repr(value),)
    raise TypeError


class Namespace:
    """Jinja's, without its slow attribute hook."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(*args, **kwargs)
        for name in self.__dict__:
            if name.startswith("_"):
                raise SecurityError("a private name")

    def __setitem__(self, name: str, value: Any) -> None:
        if name[0] == "_":
            raise SecurityError("a private name")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        raise SecurityError("a namespace is not text")


class Guard:
    """Serves one render at a time. Past a limit it raises TooHeavyError, and the helper takes over."""

    def __init__(self, sandbox: Sandbox, memo: Cache[Value]) -> None:
        self._sandbox = sandbox
        self._memo = memo
        self.start(on_loop=True)

    def start(self, on_loop: bool) -> None:
        self.until = monotonic() + _UNWATCHED_SECS if on_loop else inf
        self._most_chars = _MOST_CHARS_ON_LOOP if on_loop else inf
        self._cpu_until: float | None = None
        self.wrote = False
        """The current pass of a loop has changed an outer namespace."""
        self._hid_state = self._remembered = False

    def check_time(self) -> None:
        """Called once `until` has passed. It counts CPU time, so a busy machine cuts no render short."""
        used = thread_time()
        if self._cpu_until is None:
            self._cpu_until = used + _WATCHED_SECS
        elif used >= self._cpu_until:
            raise UnfinishedError if self._remembered else TooHeavyError
        self.until = monotonic() + self._cpu_until - used

    def _allow(self, chars: float) -> None:
        if chars > self._most_chars:
            raise TooHeavyError
        if monotonic() > self.until:
            self.check_time()

    def grown(self, value: Any) -> Any:
        """Passes a value that the template built, unless it would be huge as text."""
        if isinstance(value, str):
            if len(value) > self._most_chars:
                raise TooHeavyError
        elif isinstance(value, _CONTAINERS):
            chars, left = 0, [value]
            while left:
                inner = left.pop()
                if isinstance(inner, _CONTAINERS):
                    self._allow(chars := chars + len(inner))
                    left += inner.items() if isinstance(inner, dict) else inner
                elif isinstance(inner, str):
                    chars += len(inner)
                elif not isinstance(inner, _SCALARS):
                    self._hid_state = True  # a namespace or a generator, in what could become a loop's item
            self._allow(chars)
        return value

    def remember(self, key: Hashable, item: Any, pieces: list[Piece]) -> Piece:
        """Ends a pass of a loop, and gives its text."""
        text = tuple([part for piece in pieces for part in ((piece,) if isinstance(piece, str) else piece)])
        self._allow(size := sum(map(getsizeof, text)))
        if key is not None and type(item) is dict and not (self.wrote or self._hid_state):
            # The entry holds the item, so that its id stays its own.
            self._memo.put(key, Value((text, item)), size)
            self._remembered = True
        return text

    def concat(self, parts: list[str]) -> str:
        if len(parts) > 1:
            self._allow(sum(map(len, parts)))
        return "".join(parts)

    def multiply(self, left: Any, right: Any) -> Any:
        for sequence, times in ((left, right), (right, left)):
            if isinstance(times, int):
                size = len(sequence) if isinstance(sequence, str | list | tuple) else 0
                self._allow(max(size * times, times.bit_length() << 10))
        return self.grown(left * right)

    def modulo(self, left: Any, right: Any) -> Any:
        if isinstance(left, str):
            self._allow(inf)  # a format can ask for any width
        return left % right

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Namespace:
            return owner.__dict__.get(name, UNDEFINED)
        return self._sandbox.getattr(owner, name)

    def method(self, owner: Any, name: str) -> Any:
        if type(owner) is Namespace:
            raise SecurityError("a namespace has no methods")
        method = self._sandbox.getattr(owner, name)
        if name in GUARDED_METHODS and isinstance(owner, str):
            return partial(self._replace if name == "replace" else self._join, method, owner)
        return method

    def _replace(self, replace: Callable[..., str], text: Any, old: Any, new: Any, *count: Any) -> str:
        self._allow(len(str(text)) + str(text).count(str(old)) * len(str(new)))
        return replace(old, new, *count)

    def _join(self, join: Callable[[list[Any]], str], separator: Any, parts: Iterable[Any]) -> str:
        parts = self._listed(parts)
        self._allow(len(parts) * len(str(separator)))
        return join(parts)

    def _listed(self, values: Iterable[Any]) -> list[Any]:
        listed, chars = [], 0
        for value in values:
            self._allow(chars := chars + (len(value) if isinstance(value, str) else 1))
            listed.append(value)
        return listed

    def filters(self) -> dict[str, Callable[..., Any]]:
        @pass_eval_context
        def replace(context: EvalContext, text: Any, old: Any, new: Any, count: Any = None) -> str:
            return self._replace(partial(do_replace, context, text), text, old, new, count)

        @pass_eval_context
        def join(context: EvalContext, value: Any, d: Any = "", attribute: Any = None) -> str:
            return self._join(lambda parts: sync_do_join(context, parts, d, attribute), d, value)

        def as_list(value: Any) -> list[Any]:
            return list(value) if type(value) is list else self._listed(value)

        return {
            "trim": self._trim,
            "tojson": self._to_json,
            "replace": replace,
            "join": join,
            "list": as_list,
        }

    # These two return the same object on every turn, so that it is neither made nor hashed again.

    def _trim(self, value: Any, chars: str | None = None) -> str:
        if type(value) is not str or chars is not None:
            return do_trim(value, chars)
        if len(value) < 512 or not (value[-1].isspace() or value[0].isspace()):
            return value.strip()
        entry = self._memo.get(value)
        if entry is None:
            self._memo.put(value, entry := Value(value.strip()), 2 * getsizeof(value))
        else:
            entry.used = True
        return entry.value  # type: ignore[no-any-return]

    def _to_json(self, value: Any, *args: Any, **kwargs: Any) -> str:
        if type(value) is int and not (args or kwargs):
            return repr(value)
        key = (id(value), repr((args, kwargs))) if args or kwargs else id(value)
        entry = self._memo.get(key)
        if entry is None:
            indent = args[1] if len(args) > 1 else kwargs.get("indent")
            if len(repr((args, kwargs))) > 128 or (isinstance(indent, int) and indent > 16):
                self._allow(inf)
            text = to_json(value, *args, **kwargs)
            self._allow(len(text))
            # The entry holds the value, so that its id stays its own.
            self._memo.put(key, entry := Value((text, value)), 4 * getsizeof(text))
        else:
            entry.used = True
        return entry.value[0]  # type: ignore[no-any-return]
