"""Fetches one object over several connections, in order, within a bound.

A part is started only when there is room for all of it, so a connection never waits for the reader, and the crew that
all downloads share cannot be blocked by one that nobody reads.
"""

from __future__ import annotations

import collections
import functools
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator

from fastshard.storage.ranges import PIECE, Remote, fetch
from fastshard.storage.retry import Cancel, Cancelled, origin_of, per_process

CONNECTIONS = 32  # for each process
FIRST_PART = 1 << 20
# Larger parts take less CPU, but fewer fit ahead of the reader. Few are enough where one connection is this fast.
FAR_PART, NEAR_PART, NEAR_RATE = 2 * PIECE, 16 * PIECE, 200e6
GRACE_SECONDS = 0.5  # how long closing waits for what cannot be interrupted: a connect, a call into fsspec
_near: set[str] = set()  # by `origin_of`


class _Crew:
    """Runs jobs in turn on threads that last only while there is work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._threads: list[threading.Thread] = []
        self._working = self._users = 0

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.append(job)
            if self._working < CONNECTIONS:
                thread = threading.Thread(target=self._work, name="fastshard-part", daemon=True)
                thread.start()
                self._working += 1
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._working -= 1
                    return
                job = self._jobs.popleft()
            job()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        """The last to leave waits for the threads and closes the idle connections."""
        with self._lock:
            self._users -= 1
            if self._users:
                return
            threads, deadline = self._threads, time.monotonic() + GRACE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if connections := sys.modules.get("fastshard.storage.connections"):
            connections.hang_up()


crew = per_process(_Crew)


class Download:
    """Asks for one small part at a time until `widen` says how far ahead it may be."""

    def __init__(self, remote: Remote, start: int, stop: int, cancel: Cancel) -> None:
        self._remote, self._stop, self._cancel = remote, stop, cancel
        self._lock = threading.Lock()
        self._parts: collections.deque[queue.SimpleQueue[bytes | Exception | None]] = collections.deque()
        self._position, self._claimed = start, min(start + FIRST_PART, stop)
        self._origin, self._window = origin_of(remote.url), 0
        self._end = 0  # of what is fetched in parts, once the first answer has shown that to be possible

    def widen(self, window: int) -> None:
        self._window = window
        self._claim()

    def pieces(self, answered: Callable[[], None]) -> Generator[bytes]:
        """Calls `answered` once the object's version is known."""
        first_stop = self._claimed

        def plan() -> int:
            answered()
            size = self._remote.version.size
            if size is not None and self._remote.ranged:
                self._end = min(size, self._stop)
                self._claim()
            return first_stop if self._end else self._stop  # without ranges, this one request reads it all

        for piece in self._fetch(self._position, first_stop, plan):
            yield piece
            self._advance(len(piece))
        while self._position < self._end:
            self._claim(needed=True)
            part = self._parts[0]
            with self._cancel.by(functools.partial(part.put, None)):
                while (item := part.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
                    self._advance(len(item))
            self._cancel.check()
            self._parts.popleft()

    def _fetch(self, start: int, stop: int, answered: Callable[[], int] | None = None) -> Generator[bytes]:
        began, received = time.monotonic(), 0
        for piece in fetch(self._remote, start, stop, self._cancel, answered):
            received += len(piece)
            if received > NEAR_RATE * (time.monotonic() - began):
                _near.add(self._origin)
            yield piece

    def _advance(self, size: int) -> None:
        self._position += size
        self._claim()

    def _claim(self, needed: bool = False) -> None:
        with self._lock:
            near = self._origin in _near
            largest = min(NEAR_PART, self._end // 4) if near else min(FAR_PART, self._end // 16)
            size = max(min(largest, self._window // 3) // PIECE, 1) * PIECE
            window = min(self._window, 2 * size) if near else self._window
            while (stop := min(self._claimed + size, self._end)) > self._claimed:
                if stop - self._position > window and (self._parts or not needed):
                    break
                self._start_part(self._claimed, stop)
                self._claimed = stop

    def _start_part(self, start: int, stop: int) -> None:
        part: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()

        def job() -> None:
            try:
                for piece in self._fetch(start, stop):
                    part.put(piece)
                part.put(None)
            except Cancelled:  # put there, its traceback would keep the part alive
                part.put(None)
            except Exception as error:
                part.put(error)

        self._parts.append(part)
        crew().submit(job)
