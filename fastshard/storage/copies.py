"""Copies a stream into a temporary file, for readers that must seek."""

from __future__ import annotations

import math
import tempfile
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

_PIECE = 1 << 20


def fill_copy(copy: IO[bytes], source: Any, scratch: str | None = None, enough: float = math.inf) -> bool:
    """Returns whether `source` ended before `enough` bytes. Its errors pass unchanged.

    `scratch` is the folder of `copy`, if that is not the system's.
    """
    while enough > 0 and (piece := source.read(_PIECE)):
        enough -= len(piece)
        try:
            copy.write(piece)
            copy.flush()
        except OSError as error:
            raise OSError(
                f"a temporary copy is needed, for which {scratch or tempfile.gettempdir()} has no room "
                f"({error.strerror}). Point {'--scratch' if scratch else 'TMPDIR'} at a larger disk"
            ) from None
    return enough > 0


def copy_and_rest(copy: IO[bytes], rest: Any) -> Iterator[bytes]:
    """The pieces of a stream whose start has gone into `copy`, which is closed once it has been read."""
    copy.seek(0)
    for source in copy, rest:
        while piece := source.read(_PIECE):
            yield piece
        copy.close()


class Rewindable:
    """Keeps what is read from a stream that cannot be opened again, until `forget` or `rewound`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._kept: deque[memoryview] | None = deque()
        self._again: deque[memoryview] = deque()

    def read(self, size: int) -> memoryview:
        if self._again:
            piece = self._again.popleft()
            if len(piece) > size:
                self._again.appendleft(piece[size:])
            return piece[:size]
        piece = memoryview(self._stream.read(size))
        if self._kept is not None and piece:
            self._kept.append(piece)
        return piece

    def so_far(self) -> bytes:
        return b"".join(self._kept or ())

    def forget(self) -> None:
        self._kept = None

    def rewound(self) -> Rewindable:
        assert self._kept is not None
        self._again, self._kept = self._kept, None
        return self

    def close(self) -> None:
        self._stream.close()
