"""Writes samples to one tar file, or to a numbered series of them."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from fastshard.codecs.encoder import EncoderSpec, make_encoder
from fastshard.errors import redacted
from fastshard.shards.destinations import Destination, compressor_for, numbered
from fastshard.shards.packing import OWNER, SamplePacker
from fastshard.shards.unclosed import Claim
from fastshard.storage.closing import ClosesOrAborts
from fastshard.storage.streams import is_remote
from fastshard.tar._header import HeaderWriter
from fastshard.tar.ending import ending

if TYPE_CHECKING:
    from typing_extensions import Self

Target = str | os.PathLike[str] | IO[bytes]

# 2000-01-01. Fixed, so that repeat runs give the same bytes; not 0, which makes GNU tar warn on extracting.
_DEFAULT_MTIME = 946_684_800


class _Closing(ClosesOrAborts):
    """Also ends a writer that its user leaves open."""

    def __enter__(self) -> Self:
        return self

    def __del__(self) -> None:
        self._settle()

    def _open_shard(self) -> TarWriter | None:
        """The archive that this writer is responsible for, if it is open."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        raise NotImplementedError

    def _settle(self) -> None:
        shard = self._open_shard()
        if shard is None or not shard._claim.is_ours:
            return
        obstacle = shard._claim.obstacle() or ("a thread was still writing" if shard._busy else None)
        if obstacle is None and shard._offset:
            try:
                self.close()
                return
            except Exception as error:
                if shard.closed and not shard._failed:  # the shard is saved; its index or `post` failed
                    raise
                obstacle = f"closing it failed ({type(error).__name__}: {error})"
        self.abort()
        if shard._offset:
            outcome = "has no end marker" if shard._destination is None else "was not saved"
            message = f"{shard._name} {outcome}: its writer was left open, and {obstacle}. Use a with block."
            warnings.warn(message, RuntimeWarning, stacklevel=3)


class TarWriter(_Closing):
    """Writes samples to one POSIX tar file, which appears under its name when the writer is closed.

    Args:
        fileobj: A path, a URL, or a binary stream, which is left open.
        user: Each member's owner; `bigdata` by default, as in webdataset.
        group: Each member's group, with the same default.
        mode: Each member's permissions.
        compress: `"gz"` or True, `"bz2"`, `"xz"`, `"zst"` or False; each format carries a checksum. The default follows
            the name's suffix, unless a command names a compressor itself, as `pipe:gzip > a.tar.gz` does.
        encoder: True encodes fields by extension, and False takes only bytes. A dict gives functions by extension, such
            as `{**fastshard.codecs.make_handlers(), "csv": f}`, and a function encodes whole samples.
        keep_meta: Also stores the fields whose name starts with `_`.
        mtime: Each member's time, in whole seconds since 1970. The default is 2000-01-01, so that runs repeat.
        format: Unused.
        index: Writes a sidecar index on closing, from checksums taken while writing. It needs a path, an fsspec URL or
            an unsigned HTTP URL.
        storage_options: Credentials or headers for a URL.

    Examples:
        >>> with TarWriter(io.BytesIO()) as writer:
        ...     writer.write({"__key__": "0001", "txt": "a cat", "cls": 7})
        6
    """

    # For __del__, should __init__ raise.
    closed = True

    def __init__(
        self,
        fileobj: Target,
        user: str = OWNER,
        group: str = OWNER,
        mode: int = 0o444,
        compress: bool | str | None = None,
        encoder: EncoderSpec = True,
        keep_meta: bool = False,
        mtime: float | None = None,
        format: Any = None,
        *,
        index: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        headers = HeaderWriter(user, group, mode, _DEFAULT_MTIME if mtime is None else int(mtime))
        self._packer = SamplePacker(make_encoder(encoder), headers, keep_meta, index)
        self._compressor = compressor_for(compress, fileobj)
        self._destination: Destination | None = None
        if isinstance(fileobj, (str, os.PathLike)):
            self._destination = Destination(fileobj, index, storage_options)
            self.stream: IO[bytes] = self._destination.upload.stream
        elif index:
            raise ValueError("index=True needs a path or a URL, not a stream; pass one, or leave out index")
        elif isinstance(fileobj, io.TextIOBase) or not hasattr(fileobj, "write"):
            raise TypeError(f"expected a path, a URL or a stream opened with 'wb', got {fileobj!r}")
        else:
            self.stream = fileobj
        self._name = redacted(getattr(fileobj, "name", "the stream") if self._destination is None else fileobj)
        self._write = partial(_write_fully, self.stream) if isinstance(self.stream, io.RawIOBase) else self.stream.write
        self._offset = 0
        self._last_key: str | None = None
        self._failed = self._busy = self._is_part = False
        name = None if self._destination is None else self._destination.name
        self._claim = Claim(self._settle, name, (self.stream, self._destination), is_remote(name or ""))
        self.closed = False

    def write(self, obj: Mapping[str, Any]) -> int:
        """Adds a sample and returns the size of its encoded fields. A refused sample leaves the writer as it was.

        Args:
            obj: The fields, and a string under `__key__`.
        """
        key, pieces, size, checksum = self._packer.pack(obj, self._last_key)
        self._put(pieces, key, checksum)
        return size

    def close(self) -> None:
        """Ends the archive and gives the file its name."""
        if self.closed and not self._failed:
            return
        self._put([ending(self._offset)], None)
        self._claim.release()
        if self._destination is not None:
            self._destination.write_index()

    def abort(self) -> None:
        """Discards the file. A stream is left without its end marker, so that readers see that it is incomplete."""
        self.closed = True
        self._claim.release()
        if self._destination is not None:
            self._destination.upload.abort()

    def _open_shard(self) -> TarWriter | None:
        return None if self.closed or self._is_part else self

    def _put(self, pieces: list[bytes], key: str | None, checksum: int | None = None) -> None:
        """Writes the pieces of the sample `key`, or with None those that end the archive."""
        if self._failed:
            raise OSError(f"{self._name} is lost, because an earlier write to it failed; write it again")
        if self.closed:
            raise ValueError(f"the writer of {self._name} is closed")
        self._busy, self.closed = True, key is None
        try:
            for piece in pieces:
                self._write(piece if self._compressor is None else self._compressor.compress(piece))
                self._offset += len(piece)
            self._last_key = key
            if checksum is not None and self._destination is not None:
                self._destination.checksums.append(checksum)
            if key is None:
                self._commit()
        except BaseException:
            # Part of a sample may be out, so the archive must never be completed.
            self._failed = True
            self.abort()
            raise
        self._busy = False

    def _commit(self) -> None:
        if self._compressor is not None:
            self._write(self._compressor.flush())
        if self._destination is not None:
            self._destination.publish()
        elif hasattr(self.stream, "flush"):
            self.stream.flush()


class ShardWriter(_Closing):
    """Writes samples to numbered shards, each of which appears when it is complete.

    Its attributes `fname`, `count` and `size` describe the current shard, `shard` is the next one's number, and `total`
    counts all samples.

    Args:
        pattern: A path or URL with a place for the number: `%d`, `%s` or a padded form such as `%05d`. In a URL or a
            command, `%%` is one percent sign, and escapes such as `%20` stay as they are.
        maxcount: Starts a new shard once this one has so many samples.
        maxsize: Or so many bytes of fields, not counting tar headers or the shard's compression.
        post: Is called with the name of each finished shard, after its index is written.
        start_shard: The first shard's number.
        verbose: Prints a line for each shard; to standard error with `opener` or a `pipe:` command.
        opener: Turns a shard's name into a binary stream, which is closed before `post`.
        **kw: Those of `TarWriter`, such as `index=True`.

    Examples:
        >>> with ShardWriter("labels-%05d.tar", maxcount=10, verbose=0) as writer:
        ...     for index in range(25):
        ...         size = writer.write({"__key__": f"{index:08d}", "cls": index % 10})
    """

    # For __del__, should __init__ raise.
    _in_shard = False

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        maxcount: float = 100_000,
        maxsize: float = 3e9,
        post: Callable[[str], object] | None = None,
        start_shard: int = 0,
        verbose: int = 1,
        opener: Callable[[str], Target] | None = None,
        **kw: Any,
    ) -> None:
        self.pattern = os.fspath(pattern)
        numbered(self.pattern, start_shard)
        if not (maxcount > 0 and maxsize > 0):
            raise ValueError(f"maxcount and maxsize must be positive, got {maxcount} and {maxsize}")
        self.maxcount = maxcount
        self.maxsize = maxsize
        self.post = post
        self.verbose = verbose
        self.opener = opener
        self.kw = kw
        self.shard = start_shard
        self.count = self.size = self.total = 0
        self.closed = False
        self._last_key: str | None = None
        self._opened = contextlib.ExitStack()
        self.next_stream()

    def write(self, obj: Mapping[str, Any]) -> int:
        """Adds a sample and returns the size of its encoded fields. A refused sample leaves the writer as it was.

        Args:
            obj: The fields, and a string under `__key__`.
        """
        # Packed before rolling over, so that a refused sample does not start an empty shard.
        key, pieces, size, checksum = self.tarstream._packer.pack(obj, self._last_key)
        if not self._in_shard or self.count >= self.maxcount or self.size >= self.maxsize:
            self.next_stream()
        self.tarstream._put(pieces, key, checksum)
        self._last_key = key
        self.count += 1
        self.total += 1
        self.size += size
        return size

    def next_stream(self) -> None:
        """Finishes the current shard and starts the next. A shard without a sample is not finished, but used."""
        if self.closed:
            raise ValueError(f"the writer of {redacted(self.pattern)} is closed")
        if self._in_shard and not self.tarstream._offset and self._started_as == (self.pattern, self.shard, self.kw):
            return
        self.finish()
        self.fname: str = numbered(self.pattern, self.shard)
        if self.verbose:
            line = f"# writing {redacted(self.fname)} {self.count} {self.size / 1e9:.1f} GB {self.total}"
            # A command, or an opener's stream, may be writing the shard to standard output.
            print(line, file=sys.stderr if self.opener or self.fname.startswith("pipe:") else sys.stdout)
        target = self.fname if self.opener is None else self.opener(self.fname)
        # Closing a BytesIO would throw its content away.
        if hasattr(target, "close") and not isinstance(target, io.BytesIO):
            self._opened.callback(self._release, target)
        self._whole = False
        self.tarstream: TarWriter = TarWriter(target, **self.kw)
        self.tarstream._is_part = self._in_shard = True
        self.tarstream._claim.hand_to(self._settle, needs_threads=bool(self.post or self.opener))
        self.shard += 1
        self._started_as: tuple[str, int, dict[str, Any]] = self.pattern, self.shard, dict(self.kw)
        self.count = self.size = 0

    def finish(self) -> None:
        """Finishes the current shard. The next sample starts a new one."""
        if not self._in_shard:
            return
        # What an opener has created cannot be taken back, and a writer without any sample still leaves its archive.
        is_needless = not self.tarstream._offset and self.opener is None and (self.total or not self.closed)
        if is_needless and not self.tarstream._failed:
            self.tarstream.abort()
            self._in_shard = False
            self.shard -= self.shard == self._started_as[1]
            return
        with self._opened:
            self.tarstream.close()
            self._whole = True
        self._in_shard = False
        if self.post is not None:
            self.post(self.fname)

    def close(self) -> None:
        """Finishes the last shard."""
        self.closed = True
        self.finish()

    def abort(self) -> None:
        """Discards the current shard. The finished ones stay."""
        self.closed = True
        self._in_shard = False
        with self._opened:
            self.tarstream.abort()

    def _open_shard(self) -> TarWriter | None:
        return self.tarstream if self._in_shard and not self.tarstream.closed else None

    def _release(self, stream: Any) -> None:
        # Closing an upload or a pipe would publish part of a shard.
        (stream.close if self._whole else getattr(stream, "abort", stream.close))()


def _write_fully(stream: IO[bytes], data: bytes) -> None:
    # An unbuffered stream may take only part of what it is given.
    rest = memoryview(data)
    while rest:
        rest = rest[stream.write(rest) :]
