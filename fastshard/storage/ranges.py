"""Reads a range of a remote object to its end, through failures, and makes sure that it stays the same object."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections.abc import Callable, Generator
from typing import NamedTuple

from fastshard.errors import redacted
from fastshard.storage.retry import Backoff, Cancel, Transient

END = sys.maxsize  # as a `stop`: wherever the object ends
PIECE = 1 << 20  # the unit in which bytes change threads; a whole one from HTTP is a memoryview
_CAREFUL_PIECE = 1 << 10  # a failed read loses what it had, so after one the pieces start small


class Version(NamedTuple):
    """What a server says about an object. `tag` and `modified` are digests, and 0 if it said nothing."""

    size: int | None = None
    tag: int = 0
    modified: int = 0

    @classmethod
    def of(cls, size: int | None, tag: object, modified: object) -> Version:
        def digest(value: object) -> int:
            return int(hashlib.sha256(ascii(value).encode()).hexdigest()[:15], 16) if value else 0

        return cls(size, digest(tag), digest(modified))

    @property
    def identity(self) -> int:
        """One number that changes with the object."""
        return (self.size or 0) ^ (self.tag or self.modified)

    def differs(self, other: Version) -> bool:
        if None not in (self.size, other.size) and self.size != other.size:
            return True
        if self.tag and other.tag:  # mirrors agree on the tag more often than on the date
            return self.tag != other.tag
        return bool(self.modified and other.modified) and self.modified != other.modified


class Body(NamedTuple):
    """One answer, from byte `start`. Unless it is `ranged`, it is the whole object."""

    version: Version
    start: int
    ranged: bool
    read: Callable[[int], bytes]


class Remote:
    """An object on a server. `get` and `stat` make one attempt, and raise `Transient` if another may succeed."""

    largest_request = END

    def __init__(self, url: str) -> None:
        self.url = url
        self._seen: list[Version] = []
        self.ranged = True

    def get(self, start: int, stop: int, cancel: Cancel) -> contextlib.AbstractContextManager[Body]:
        raise NotImplementedError

    def stat(self, cancel: Cancel, quick: bool = False) -> Version:
        """With `quick`, asks once for the metadata alone, and does not wait long."""
        raise NotImplementedError

    @property
    def version(self) -> Version:
        """The first one seen."""
        return self._seen[0] if self._seen else Version()

    def check(self, version: Version) -> None:
        if not self._seen:
            self._seen.append(version)
        if self.version.differs(version):
            raise self.changed()

    def changed(self) -> OSError:
        return OSError(
            f"{redacted(self.url)} changed while it was being read. Start again, and give new data new names."
        )


def fetch(
    remote: Remote, start: int, stop: int, cancel: Cancel, answered: Callable[[], int] | None = None
) -> Generator[bytes]:
    """Yields the bytes from `start` to `stop` or the object's end. `answered` may move `stop` after each answer."""
    backoff, piece_size, at = Backoff(remote.url, cancel), PIECE, start
    while at < min(stop, END if remote.version.size is None else remote.version.size):
        cancel.check()
        try:
            with remote.get(at, min(stop, at + remote.largest_request), cancel) as body:
                remote.check(body.version)
                remote.ranged &= body.ranged
                stop = answered() if answered else stop
                position, asked = body.start, at
                while position < stop:
                    piece = body.read(min(piece_size, (at if position < at else stop) - position))
                    cancel.check()  # an interrupted body may look complete
                    if not piece:
                        break
                    position += len(piece)
                    if position > at:
                        at, piece_size = position, min(2 * piece_size, PIECE)
                        backoff.reset()
                        yield piece
                if remote.version.size is None and (at == asked or not body.ranged):
                    if position < at and at > start:
                        raise remote.changed()
                    return
                if at == asked and at < (remote.version.size or 0):
                    raise Transient("the server sent less than it declared")
        except Transient as error:
            if at > start and remote.version == Version():
                raise OSError(
                    f"{redacted(remote.url)}: {error} after {at:,} bytes, and the server gives no ETag, date or size "
                    "by which to continue safely. Try again, or serve it as a static file."
                ) from None
            piece_size = _CAREFUL_PIECE
            backoff.wait(error)
