"""Writes to any URL so that the object appears only when complete.

What is bound for another machine collects in an unnamed temporary file, and is sent on closing. Until then the store
hears nothing, and a failed attempt can be repeated from the first byte.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any

from fastshard.errors import redacted, without_secrets
from fastshard.storage.closing import ClosesOrAborts
from fastshard.storage.drivers import filesystem
from fastshard.storage.files import local_path
from fastshard.storage.pipes import check_command
from fastshard.storage.publish import PendingFile
from fastshard.storage.schemes import is_http, is_remote, registered_opener, scheme_of

Options = Mapping[str, Any] | None

_BUFFER_SIZE = 1 << 20
# These show an object only once its last part has arrived. Other file systems get a hidden name, and a rename.
_ATOMIC_SCHEMES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oci", "oss"})


def open_upload(url: str | os.PathLike[str], storage_options: Options = None) -> Upload:
    """A binary file for a path or URL, which `close()` publishes and `abort()` discards.

    with open_upload("s3://bucket/notes.txt") as upload:
        upload.write(b"hello")
    """
    if isinstance(url, str) and is_remote(url):
        return RemoteUpload(url, storage_options)
    return LocalUpload(local_path(url) if isinstance(url, str) else os.fspath(url))


class Upload(ClosesOrAborts, io.BufferedIOBase):
    """Only `close()`, or a `with` block that succeeds, publishes. Writing to `stream` saves a call."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name, self.stream, self._owner = name, stream, os.getpid()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            return self.stream.write(data)
        except OSError:
            self.abort()
            raise

    def close(self) -> None:
        try:
            if not self.closed and self._owner == os.getpid():
                self._publish()
        finally:
            self.abort()

    def abort(self) -> None:
        if not self.closed and hasattr(self, "stream"):
            super().close()
            self._discard()

    def __del__(self) -> None:
        self.abort()

    def _publish(self) -> None:
        raise NotImplementedError

    def _discard(self) -> None:
        raise NotImplementedError


class LocalUpload(Upload):
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._pending = PendingFile(path)
        super().__init__(path, self._pending.stream)

    def _publish(self) -> None:
        self._pending.publish()

    def _discard(self) -> None:
        self._pending.discard()


class RemoteUpload(Upload):
    def __init__(self, url: str, storage_options: Options) -> None:
        self._url, self._options = url, storage_options
        self._send = _sender(url)
        if scheme_of(url) == "pipe":
            check_command(url)
        if self._send is _put_object:
            filesystem(url, storage_options)  # a missing package shows now, not after a whole shard
        super().__init__(redacted(url), tempfile.TemporaryFile(buffering=_BUFFER_SIZE))  # noqa: SIM115

    def local_copy(self) -> str:
        """A path from which this process can read what has been written, until the upload is closed."""
        self.stream.flush()
        return _path_of(self.stream)

    def _publish(self) -> None:
        self.stream.seek(0)
        try:
            self._send(self._url, self._options, self.stream)
        except Exception as error:
            kind = type(error) if isinstance(error, OSError) and type(error).__module__ == "builtins" else OSError
            cause = without_secrets(str(error) or type(error).__name__, self._url)
            # A client's own exception may quote the URL whole.
            raise kind(f"cannot write {self.name}: {cause}") from None

    def _discard(self) -> None:
        # Closing the raw file drops the buffer, which a forked child would otherwise write into its parent's file.
        self.stream.raw.close()  # type: ignore[attr-defined]


def remove(url: str, storage_options: Options = None) -> None:
    """Deletes a remote object, if it exists and its store allows that."""
    send = _sender(url)
    with contextlib.suppress(Exception):
        if send is _put_http:
            _request("DELETE", url, storage_options)
        elif send is _put_object:
            files, path = filesystem(url, storage_options)
            files.invalidate_cache(path)
            if files.exists(path):  # a versioned bucket records even the deletion of nothing
                files.rm_file(path)


def _sender(url: str) -> Callable[[str, Options, IO[bytes]], None]:
    if url == "-":
        return _print
    if opener := registered_opener(url):
        return lambda url, options, source: _copy(source, opener(url, "wb", _BUFFER_SIZE))
    return _put_http if is_http(url) else _put_object


def _copy(source: IO[bytes], target: Any) -> None:
    try:
        shutil.copyfileobj(source, target, _BUFFER_SIZE)
    except BaseException:
        # Not close(), which would publish. fsspec's files call it discard.
        with contextlib.suppress(Exception):
            (getattr(target, "abort", None) or target.discard)()
        raise
    target.close()


def _print(url: str, options: Options, source: IO[bytes]) -> None:
    sys.stdout.flush()
    shutil.copyfileobj(source, sys.stdout.buffer, _BUFFER_SIZE)
    sys.stdout.buffer.flush()


def _put_http(url: str, options: Options, source: IO[bytes]) -> None:
    # With the length, a server can tell a cut upload from a whole one.
    _request("PUT", url, options, body=source, headers={"Content-Length": str(os.fstat(source.fileno()).st_size)})


def _put_object(url: str, options: Options, source: IO[bytes]) -> None:
    files, path = filesystem(url, options)
    if scheme_of(url) in _ATOMIC_SCHEMES:
        files.put_file(_path_of(source), path)
        return
    if files.isdir(path):
        raise IsADirectoryError(f"{redacted(url)} is a folder; name a file in it")
    folder, slash, _ = path.rpartition("/")
    hidden = f"{folder}{slash}.fastshard-{os.urandom(8).hex()}.partial"
    try:
        with files.open(hidden, "wb") as target:
            shutil.copyfileobj(source, target, _BUFFER_SIZE)
        files.mv(hidden, path)
    except BaseException:
        with contextlib.suppress(Exception):
            files.rm_file(hidden)
        raise


def _path_of(file: IO[bytes]) -> str:
    return f"/dev/fd/{file.fileno()}"


def _request(method: str, url: str, options: Options, **content: Any) -> None:
    from fastshard.storage.http import request

    request(method, url, options, **content)
