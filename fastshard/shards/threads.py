"""Work on shards in background threads. They are daemons, so a server that is being retried cannot hold up an exit."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

SCAN_THREADS = 8  # cold disks and network storage answer several requests as fast as one
REMOTE_THREADS = 32
QUICK_SECONDS = 0.0005  # a few times what a thread costs
THREADED_AFTER_SLOW = 64  # calls; on a slow disk, one in this many is then waited for alone


def started(function: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fastshard-scan", daemon=True).start()
    return future


class Scans:
    """Calls that are started ahead of need, in threads only while that pays.

    A small shard in the page cache is scanned in less time than a thread takes to start and to pass the GIL back and
    forth. So after a call that needed little CPU, the next ones wait until their results are asked for. Two slow
    ones in a row, from their size or their disk, send the rest to threads again.
    """

    def __init__(self) -> None:
        self._cheap = False
        self._owed_to_threads = self._slow_in_a_row = 0
        self._waiting: dict[Callable[[], Any], Future[Any] | None] = {}

    def start(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Returns a function that gives the result, once."""
        call = functools.partial(function, *arguments)
        if self._cheap and not self._owed_to_threads:
            self._waiting[call] = None
            return functools.partial(self._result, call)
        self._owed_to_threads = max(0, self._owed_to_threads - 1)
        return started(self._costed, call).result

    def _costed(self, call: Callable[[], T]) -> T:
        start = time.thread_time()  # the wall clock would count the wait for the GIL
        result = call()
        self._cheap = time.thread_time() - start < QUICK_SECONDS
        return result

    def _result(self, call: Callable[[], T]) -> T:
        if (future := self._waiting.pop(call)) is not None:
            return future.result()
        start = time.perf_counter()
        result = call()
        self._slow_in_a_row = self._slow_in_a_row + 1 if time.perf_counter() - start > QUICK_SECONDS else 0
        if self._slow_in_a_row > 1:  # a single one may only have lost its core
            self._owed_to_threads = THREADED_AFTER_SLOW
            self._waiting = {call: future or started(self._costed, call) for call, future in self._waiting.items()}
        return result


def _in_order(start: Callable[[Any], Callable[[], T]], items: Iterable[Any], count: int) -> Iterator[T]:
    """The items' results, with `count` of them started ahead. `start` returns a function that gives the result."""
    pending: deque[Callable[[], T]] = deque()
    for item in items:
        pending.append(start(item))
        if len(pending) >= count:
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


def scanned_ahead(function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """`in_threads` for a function that only reads, and mostly from a local disk."""
    return _in_order(functools.partial(Scans().start, function), items, SCAN_THREADS)


def in_threads(function: Callable[[Any], T], items: Iterable[Any], count: int = SCAN_THREADS) -> Iterator[T]:
    """`map`, `count` items at a time."""
    latest: deque[Future[T]] = deque(maxlen=count)

    def start(item: Any) -> Callable[[], T]:
        latest.append(started(function, item))
        return latest[-1].result

    try:
        yield from _in_order(start, items, count)
    except Exception:
        wait(latest)  # so that nothing is still being written once the error is seen
        raise
