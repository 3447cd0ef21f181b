"""Opens a URL as a stream of bytes, and undoes a shard's compression."""

from __future__ import annotations

import importlib
import os
import stat
import sys
from collections.abc import Callable
from typing import IO, Any

from fastshard.errors import redacted
from fastshard.storage.files import local_path
from fastshard.storage.urls import scheme_of

HTTP_TIMEOUT = 60
COMPRESSED_SUFFIXES = (".gz", ".tgz", ".bz2", ".xz")
_MAGIC_SIZE = 10


class Pipe:
    """A shell command's output or input. Its exit status is checked at the end; stopping early is quiet."""

    def __init__(self, url: str, mode: str = "rb", bufsize: int = -1) -> None:
        import subprocess

        self._url, self._reading = url, mode.startswith("r")
        ends: dict[str, Any] = {"stdout" if self._reading else "stdin": subprocess.PIPE}
        self._process = subprocess.Popen(url.removeprefix("pipe:"), shell=True, **ends)
        self._stream: Any = self._process.stdout or self._process.stdin

    def _check(self) -> None:
        if status := self._process.wait():
            raise OSError(f"{redacted(self._url)!r} exited with status {status}")

    def read(self, size: int | None = -1) -> bytes:
        data = self._stream.read(size)
        if size is None or size < 0 or len(data) < size:
            self._check()
        return data

    def write(self, data: bytes) -> int:
        return self._stream.write(data)

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        if self._stream.closed:
            return
        self._stream.close()
        if self._reading:
            self._process.terminate()
            self._process.wait()
        else:
            self._check()

    def __enter__(self) -> Pipe:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _open_http(url: str, mode: str, bufsize: int) -> IO[bytes]:
    import urllib.request

    if mode != "rb":
        raise ValueError(f"cannot write to {redacted(url)}; use a 'pipe:' command that uploads its input")
    return urllib.request.urlopen(url, timeout=HTTP_TIMEOUT)


gopen_schemes: dict[str, Callable[..., Any]] = {"pipe": Pipe, "http": _open_http, "https": _open_http}


def gopen(url: str | os.PathLike[str], mode: str = "rb", bufsize: int = 8192, **kw: Any) -> Any:
    """Opens a path, `-`, or a URL with a scheme in `gopen_schemes`, which maps to `open(url, mode, bufsize)`."""
    url = os.fspath(url)
    if mode not in ("rb", "wb"):
        raise ValueError(f"mode must be 'rb' or 'wb', but is {mode!r}")
    if url == "-":
        return open((sys.stdin if mode == "rb" else sys.stdout).fileno(), mode, closefd=False)
    scheme = _scheme(url)
    if scheme is None:
        return open(local_path(url), mode)
    if scheme not in gopen_schemes:
        raise ValueError(
            f"cannot open {redacted(url)}: no reader for {scheme!r}. Use a command, as in 'pipe:aws s3 cp URL -', "
            "or add one to fastshard.gopen_schemes."
        )
    return gopen_schemes[scheme](url, mode, bufsize, **kw)


def _scheme(url: str) -> str | None:
    prefix, colon, _ = url.partition(":")
    scheme = prefix if colon and prefix in gopen_schemes else scheme_of(url)
    return None if scheme in (None, "file") or os.path.exists(url) else scheme


def is_remote(url: str) -> bool:
    return url == "-" or (":" in url and _scheme(url) is not None)


def named_as_stream(url: str) -> bool:
    return url.endswith(COMPRESSED_SUFFIXES) or is_remote(url)


def is_stream(url: str) -> bool:
    """Whether the shard can only be read from start to end. One that cannot be opened fails later, in its turn."""
    if named_as_stream(url):
        return True
    try:
        if not stat.S_ISREG(os.stat(local_path(url)).st_mode):
            return True
        with open(local_path(url), "rb", buffering=0) as file:
            return _decompressor(file.read(_MAGIC_SIZE)) is not None
    except OSError:
        return False


def _decompressor(magic: bytes) -> str | None:
    if magic.startswith(b"\x1f\x8b"):
        return "gzip"
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return "bz2"
    return "lzma" if magic.startswith(b"\xfd7zXZ\0") else None


class _Rewound:
    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = start, rest

    def read(self, size: int) -> bytes:
        if not self._start:
            return self._rest.read(size)
        data, self._start = self._start[:size], self._start[size:]
        return data


def decompressed(stream: IO[bytes]) -> Any:
    """`stream`, through gzip, bzip2 or xz if it starts as one of them does."""
    magic = b""
    while len(magic) < _MAGIC_SIZE and (piece := stream.read(_MAGIC_SIZE - len(magic))):
        magic += piece
    whole, module = _Rewound(magic, stream), _decompressor(magic)
    return whole if module is None else importlib.import_module(module).open(whole)
