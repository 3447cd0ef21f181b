"""Work on shards in background threads. They are daemons, so a server that is being retried cannot hold up an exit."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

SCAN_THREADS = 8  # cold disks and network storage answer several requests as fast as one
REMOTE_THREADS = 32


def started(function: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fastshard-scan", daemon=True).start()
    return future


def in_threads(function: Callable[[Any], T], items: Iterable[Any], count: int = SCAN_THREADS) -> Iterator[T]:
    """`map`, `count` items at a time."""
    pending: deque[Future[T]] = deque()
    try:
        for item in items:
            pending.append(started(function, item))
            if len(pending) >= count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except Exception:
        wait(pending)  # so that nothing is still being written once the error is seen
        raise
