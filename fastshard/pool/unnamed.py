"""Files without a name, so that nothing of them outlives the processes that hold them."""

from __future__ import annotations

import os
import tempfile


def disk_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def memory_file(label: str, size: int) -> int:
    """A descriptor of `size` zero bytes: in memory, or where the system has no `memfd`, in the temporary folder."""
    fd = os.memfd_create(label) if hasattr(os, "memfd_create") else disk_file()
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd
