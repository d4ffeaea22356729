"""Opens a trace however it is packed: compressed, in a tar or zip file, or in a folder."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from replica.command.errors import UsageError

_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_DAMAGED = (EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)
_CHUNK = 1 << 16


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, *_DAMAGED) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text; save it as UTF-8") from None


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader]:
    """Opened once and never rewound, so that a pipe will do."""
    with reading(path), path.open("rb") as file:
        yield _expanded(file)


def _expanded(file: Any) -> io.BufferedReader:
    start = file.peek(8)
    opener = next((opener for magic, opener in _COMPRESSED.items() if start.startswith(magic)), None)
    return io.BufferedReader(opener(file), _CHUNK) if opener else file


def is_archive(stream: io.BufferedReader) -> bool:
    start = stream.peek(512)
    return _is_zip(stream) or (start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257])


def _is_zip(stream: io.BufferedReader) -> bool:
    return stream.peek(4).startswith(b"PK\x03\x04")


class Bundle:
    """The files of a folder, a tar or a zip."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._openers() as openers:
            # A Mac adds hidden files to whatever it packs.
            self.names = [name for name in openers if not PurePosixPath(name).name.startswith(".")]

    def find(self, last_name: str) -> str | None:
        return next((name for name in self.names if PurePosixPath(name).name == last_name), None)

    def place(self, name: str) -> str:
        return str(self.path / name) if self.path.is_dir() else f"{self.path}:{name}"

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._openers() as openers:
            try:
                file = openers[name]()
            except RuntimeError as error:  # a zip with a password, or packed in a way that Python lacks
                raise UsageError(f"cannot read {self.place(name)}; unpack it first ({error})") from None
            with file:
                yield _expanded(file)

    @contextmanager
    def _openers(self) -> Iterator[dict[str, Callable[[], Any]]]:
        if self.path.is_dir():
            with reading(self.path):
                yield {f.name: partial(f.open, "rb") for f in sorted(self.path.iterdir()) if f.is_file()}
            return
        if not self.path.is_file():
            raise UsageError(f"{self.path}: a tar or zip file cannot be read from a pipe")
        with unpacked(self.path) as stream:
            if _is_zip(stream):
                with zipfile.ZipFile(stream) as zipped:
                    yield {n: partial(zipped.open, n) for n in zipped.namelist() if not n.endswith("/")}
            else:
                with tarfile.open(fileobj=stream, mode="r:") as tar:
                    yield {m.name: partial(tar.extractfile, m) for m in tar if m.isfile()}
