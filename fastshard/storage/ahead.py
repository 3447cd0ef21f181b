"""A stream that a background thread fills ahead of its reader."""

from __future__ import annotations

import _thread
import collections
import contextlib
import io
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from fastshard.storage.download import FIRST_PART, GRACE_SECONDS, Download
from fastshard.storage.ranges import PIECE
from fastshard.storage.retry import Cancel


class Pieces:
    """`read` over an iterator of bytes."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece, self._used = pieces, b"", 0

    def read(self, size: int) -> bytes:
        if self._used == len(self._piece):
            self._piece, self._used = next(self._pieces, b""), 0
        data = self._piece[self._used : self._used + size]
        self._used += len(data)
        return data


class Feed:
    """What the thread and the reader share. It knows nothing of the `Stream`, which can therefore be collected."""

    def __init__(self, ahead: int) -> None:
        self.cancel = Cancel()
        self.resources = contextlib.ExitStack()  # the thread leaves them after it has cancelled all else
        self.size: int | None = None
        self.sized = threading.Event()
        self._ahead, self._limit = ahead, FIRST_PART
        self._download: Download | None = None
        self._changed = threading.Condition()
        self._pieces: collections.deque[bytes] = collections.deque()
        self._held = 0
        self._wanted = self._ended = self.closed = False
        self._error: BaseException | None = None

    def report_size(self, size: int | None) -> None:
        self.size = size
        self.sized.set()

    def wait_for_reader(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._wanted or self.closed)

    def share_with(self, download: Download) -> None:
        with self._changed:
            self._download = download
            self._divide()

    def _divide(self) -> None:
        if not self._wanted:
            return
        ours = self._ahead if self._download is None else min(self._ahead // 2, max(self._ahead // 8, 2 * PIECE))
        self._limit = max(ours - PIECE, 1)  # the thread reads a piece whenever it holds less than this
        if self._download is not None:
            self._download.widen(self._ahead - ours + PIECE)  # both sides count the piece that passes between them
        self._changed.notify_all()

    def fill(self, produce: Callable[[Feed], Generator[bytes]]) -> None:
        with self.resources:
            try:
                self._fill(produce(self))
            except BaseException as error:
                self._error = None if self.closed else error  # its traceback holds buffers
            self.sized.set()
            with self._changed:
                self._download, self._ended = None, True
                self._changed.notify_all()

    def _fill(self, pieces: Generator[bytes]) -> None:
        try:
            for piece in pieces:
                with self._changed:
                    if self.closed:
                        return
                    self._pieces.append(piece)
                    self._held += len(piece)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._held < self._limit or self.closed)
                    if self.closed:
                        return
        finally:
            self.cancel.set()
            pieces.close()

    def take(self) -> bytes:
        with self._changed:
            if not self._wanted:
                self._wanted = True
                self._divide()
            self._changed.wait_for(lambda: self._pieces or self._ended or self.closed)
            if self.closed:
                raise ValueError("the stream is closed")
            if self._pieces:
                self._held -= len(self._pieces[0])
                self._changed.notify_all()
                return self._pieces.popleft()
            if self._error is not None:
                raise self._error
            return b""

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._pieces.clear()
            self._changed.notify_all()
        self.sized.set()
        self.cancel.set()


class Stream:
    """The bytes that `produce` yields, none of them empty. An error comes out of `read`, after the bytes before it."""

    def __init__(self, produce: Callable[[Feed], Generator[bytes]], ahead: int) -> None:
        self._feed, self._owner, self._rest = Feed(ahead), os.getpid(), memoryview(b"")
        self._thread = threading.Thread(target=self._feed.fill, args=(produce,), name="fastshard-stream", daemon=True)
        self._thread.start()
        self._abandon = weakref.finalize(self, _abandon, self._feed, self._owner)
        self._abandon.atexit = False

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError("a stream cannot be read after a fork; open it in the process that reads it")

    @property
    def size(self) -> int | None:
        """The stored size of the whole shard, once known. None if it cannot be known, or the shard cannot be opened."""
        self._check_owner()
        self._feed.sized.wait()
        return self._feed.size

    def read(self, size: int) -> memoryview:
        """Up to `size` bytes, which stay valid; none only at the end."""
        self._check_owner()
        rest = self._rest or memoryview(self._feed.take())
        self._rest = rest[size:]
        return rest[:size]

    def close(self) -> None:
        """May be called from any thread; a `read` that waits then raises ValueError."""
        if os.getpid() == self._owner and self._abandon.detach():
            self._rest = memoryview(b"")
            self._feed.close()
            self._thread.join(2 * GRACE_SECONDS)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RawFile(io.RawIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._stream.read(PIECE), b""))

    def close(self) -> None:
        self._stream.close()
        super().close()


def _abandon(feed: Feed, owner: int) -> None:
    # The collector may run in a thread that holds one of our locks, or one of `threading`'s.
    if os.getpid() == owner:
        _thread.start_new_thread(feed.close, ())
