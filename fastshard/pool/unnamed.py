"""Files without a name, so that nothing of them outlives the processes that hold them."""

from __future__ import annotations

import ctypes
import os
import tempfile

# The C library's, since a Python that was built for old systems, as conda's is, has no os.memfd_create.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
_MFD_CLOEXEC = 1


def disk_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def memory_file(label: str, size: int) -> int:
    """A descriptor of `size` zero bytes: in memory, or where the system has no `memfd`, in the temporary folder."""
    fd = _memfd_create(label.encode(), _MFD_CLOEXEC) if _memfd_create else disk_file()
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd
