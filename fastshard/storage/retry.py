"""When to try again, when to give up, and how another thread calls it all off."""

from __future__ import annotations

import contextlib
import os
import random
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

from fastshard.errors import redacted

RETRY_SECONDS = 90.0  # without progress; outlasts a server's restart or a spell of throttling
UNREACHABLE_SECONDS = 2.0  # a host that has never answered is more likely misspelt than restarting
QUOTA_SECONDS = 3600.0  # of waiting for a quota, as long as the server says when it is renewed
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
_jitter = random.SystemRandom()  # leaves the seeded generator alone
answered: set[str] = set()  # the hosts and buckets that this process has reached, by `origin_of`
T = TypeVar("T")


class Transient(OSError):
    """A failure that may pass, but not within `pause` seconds."""

    pause = 0.0


class Unreachable(Transient):
    """There is no such host, or it has refused every connection so far."""


class Throttled(Transient):
    """A quota is used up, and the server has said that it is renewed in `pause` seconds."""


class GaveUp(OSError):
    """A failure that may pass has lasted too long."""


class Cancelled(Exception):
    """The stream was closed. No reader ever sees this."""


class Cancel:
    """Lets one thread interrupt what others wait for."""

    def __init__(self) -> None:
        self._event, self._lock = threading.Event(), threading.Lock()
        self._interrupts: list[Callable[[], object]] = []

    def set(self) -> None:
        with self._lock:
            self._event.set()
            for interrupt in self._interrupts:
                with contextlib.suppress(OSError, ValueError, RuntimeError):  # it has just ended by itself
                    interrupt()

    def check(self) -> None:
        if self._event.is_set():
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.check()

    @contextlib.contextmanager
    def by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """During the block, `set` calls `interrupt`."""
        with self._lock:
            self.check()
            self._interrupts.append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                self._interrupts.remove(interrupt)


class Backoff:
    """Counts from the first of a run of failures."""

    def __init__(self, url: str, cancel: Cancel) -> None:
        self._url, self._cancel = url, cancel
        self.reset()

    def reset(self) -> None:
        self._failures, self._since, self._throttled = 0, 0.0, 0.0

    def wait(self, error: Transient) -> None:
        """Pauses before the next attempt, or raises if there is to be none."""
        if isinstance(error, Throttled):
            return self._wait_for_quota(error)
        if not self._failures:
            self._since = time.monotonic()
        spent = time.monotonic() - self._since
        left = (UNREACHABLE_SECONDS if isinstance(error, Unreachable) else RETRY_SECONDS) - spent
        pause = min(FIRST_PAUSE * 2 ** min(self._failures, 20), LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
        self._failures += 1
        if left <= 0 and self._failures > 1:
            raise GaveUp(
                f"{redacted(self._url)}: {error}; gave up after {self._failures} attempts in {spent:.0f} s. "
                "Check the address, the network and the server."
            )
        self._cancel.sleep(min(max(pause, error.pause), left))

    def _wait_for_quota(self, error: Throttled) -> None:
        self._failures, self._throttled = 0, self._throttled + error.pause
        if self._throttled > QUOTA_SECONDS:
            raise GaveUp(
                f"{redacted(self._url)}: {error}, and its waits add up to {self._throttled:,.0f} s. "
                "Try later, or with an account that has a higher limit."
            )
        if error.pause > LONGEST_PAUSE:  # one text for each host, so that Python shows it once
            message = f"{redacted(origin_of(self._url) + '/')} limits requests, so reading waits until it allows more"
            warnings.warn(f"{message}. A token may raise the limit.", RuntimeWarning, stacklevel=1)
        self._cancel.sleep(error.pause)


def origin_of(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])


def retried(url: str, attempt: Callable[[], T], cancel: Cancel | None = None) -> T:
    backoff = Backoff(url, cancel or Cancel())
    while True:
        try:
            return attempt()
        except Transient as error:
            backoff.wait(error)


@contextlib.contextmanager
def translating(translate: Callable[[Exception], Exception]) -> Iterator[None]:
    """Replaces a library's error without chaining it, since it may quote a signed URL and may not pickle."""
    try:
        yield
    except Cancelled:
        raise
    except Exception as error:
        ours = translate(error)
        try:
            raise ours from None
        finally:
            ours.__context__ = None


def without_queries(text: object) -> str:
    """`redacted`, for a library's text, which may quote a path and query without the host."""
    return re.sub(r"\?[^\s'\"]+", "?...", redacted(text))


def status_error(url: str, status: int, pause: float = 0.0, said: str = "") -> OSError:
    """`pause` is the wait that the server asked for, and `said` its own words."""
    from http.client import responses

    answer = f"the server answered {status} {responses.get(status, '')}".rstrip() + f" ({said})" * bool(said)
    if status in (408, 425, 429) or (status >= 500 and status not in (501, 505)):
        error = (Throttled if status == 429 and pause > 0 else Transient)(answer)
        error.pause = pause
        return error
    if status in (404, 410):
        return FileNotFoundError(f"{redacted(url)}: {answer}. Check the name.")
    if status in (401, 403, 407):
        return PermissionError(
            f"{redacted(url)}: {answer}. Check the credentials or headers in storage_options; "
            "a signed URL may have expired."
        )
    return OSError(f"{redacted(url)}: {answer}. Check that the URL names a file, and that the server allows this.")


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """One `make()` for each process. A child keeps its parent's alive and untouched: its locks may be held."""
    made: dict[int, T] = {}
    return lambda: made[pid] if (pid := os.getpid()) in made else made.setdefault(pid, make())
