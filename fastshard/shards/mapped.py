"""A large table that workers map instead of copying it."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from multiprocessing import context, reduction
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


class MappedWords:
    """The 64-bit `words` of a file, whose descriptor it owns. If the file has no name, nothing outlives its users."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        weakref.finalize(self, os.close, fd)
        self.words = np.frombuffer(mmap.mmap(fd, 0, access=mmap.ACCESS_READ), np.int64)

    def __deepcopy__(self, memo: object) -> MappedWords:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A descriptor can go only to a process that is being started.
        if context.get_spawning_popen() is not None:
            return _inherited, (reduction.DupFd(self._fd),)
        return mapped_copy, (self.words,)


def _inherited(descriptor: Any) -> MappedWords:
    return MappedWords(descriptor.detach())


def mapped_after(file: IO[bytes], *parts: NDArray[np.int64]) -> MappedWords:
    """What `file` holds once `parts` are appended."""
    for part in parts:
        file.write(part.data)
    file.flush()
    return MappedWords(os.dup(file.fileno()))


def mapped_copy(*parts: NDArray[np.int64]) -> MappedWords:
    with tempfile.TemporaryFile() as file:
        return mapped_after(file, *parts)
