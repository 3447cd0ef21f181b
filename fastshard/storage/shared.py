"""Answers that one process fetches for all those with the same cache folder, such as the ranks on a machine."""

from __future__ import annotations

import collections
import contextlib
import errno
import fcntl
import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fastshard.cachefolder import cache_share
from fastshard.storage.cache import SUFFIX, make_room
from fastshard.storage.publish import PendingFile
from fastshard.storage.retry import per_process

_LARGE = 16 << 10  # smaller answers are too many to tidy up after each
_LONGEST_WAIT = 360.0  # seconds; outlasts a quota's window, but not a process that has been stopped
_locks = per_process(lambda: collections.defaultdict[object, threading.Lock](threading.Lock))


def one_thread(key: object) -> contextlib.AbstractContextManager[object]:
    """A lock for `key`. A forked child has its own."""
    return _locks()[key]


def fetched_once(key: str, fetch: Callable[[], bytes], changes: bool = False) -> bytes:
    """The answer for `key`. One that `changes` is shared only with those who ask while it is being fetched."""
    if (share := cache_share("answers")) is None:
        return fetch()
    path = Path(share.path, hashlib.sha256(os.fsencode(key)).hexdigest() + SUFFIX)
    since = time.time() if changes else -math.inf
    with one_thread(path), one_process(path.with_suffix(".lock")):
        with contextlib.suppress(OSError):
            stored = path.read_bytes() if since < path.stat().st_mtime <= time.time() + 1 else b""
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        answer = fetch()
        with contextlib.suppress(OSError):
            with PendingFile(path) as file:
                file.write(hashlib.sha256(answer).digest() + answer)
            if len(answer) > _LARGE:
                make_room(path.parent, share.limit)
        return answer


@contextlib.contextmanager
def one_process(path: Path) -> Iterator[None]:
    """Where locks or the folder are not to be had, each process fetches for itself. No child inherits `lockf`."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # the data may be private
            file = held.enter_context(open(path, "ab"))
            held.callback(_remove, path)
            deadline = time.monotonic() + _LONGEST_WAIT
            while not _locked(file.fileno()) and time.monotonic() < deadline:
                time.sleep(0.01)
        yield


def _locked(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
