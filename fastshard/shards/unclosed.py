"""Decides what becomes of a writer that is dropped, or is still open when the program ends.

Its shard is finished, unless that could pass off part of the data as all of it: after an uncaught exception, when the
program exits with a failing status, or once a later writer has taken the same name.
"""

from __future__ import annotations

import _sitebuiltins
import atexit
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import thread as pools  # its exit hook must be registered before ours, to run after it
from types import FrameType
from typing import Any, NoReturn

_open: dict[str | int, Claim] = {}
_numbers = itertools.count()
_crashed_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Claim:
    """One open shard. `settle` is the writer's method to call at exit, and `name` is None for a stream.

    `files` stay reachable from here, so that the collector cannot close them before the writer that it collects.
    `needs_threads` is for an upload, or for the user's own code.
    """

    def __init__(self, settle: Callable[[], None], name: str | None, files: object, needs_threads: bool) -> None:
        self._key, self._files = next(_numbers) if name is None else name, files
        self._process, self._thread = os.getpid(), threading.current_thread()
        self._earlier_error = getattr(sys, "last_value", None)
        self._child_frame = _bootstrap_frame()
        self.ends_early = self._child_frame is not None
        self.hand_to(settle, needs_threads)
        if self._thread is not threading.main_thread() and not isinstance(threading.excepthook, _NotingCrashes):
            threading.excepthook = _NotingCrashes(threading.excepthook)
        _open[self._key] = self

    def hand_to(self, settle: Callable[[], None], needs_threads: bool) -> None:
        self.settle = weakref.WeakMethod(settle)
        self.ends_early = self.ends_early or needs_threads

    def release(self) -> None:
        if _open.get(self._key) is self:
            del _open[self._key]

    @property
    def is_ours(self) -> bool:
        return self._process == os.getpid()

    def obstacle(self) -> str | None:
        """Why the shard must not be finished now, if so."""
        if _open.get(self._key) is not self:
            return "a later writer took its name"
        uncaught = getattr(sys, "last_value", None) is not self._earlier_error or self._thread in _crashed_threads
        if (
            uncaught
            or _Failure.ended_program
            or (self._child_frame is not None and self._child_frame.f_locals.get("exitcode"))
        ):
            return "the program failed"
        return None


class _NotingCrashes:
    def __init__(self, hook: Callable[[Any], object]) -> None:
        self._hook = hook

    def __call__(self, arguments: Any) -> None:
        if not issubclass(arguments.exc_type, SystemExit):
            _crashed_threads.add(threading.current_thread())
        self._hook(arguments)


class _Failure:
    """Rides on a failing `SystemExit`. If that is freed outside all Python code, then nothing has caught it."""

    ended_program = False

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            _Failure.ended_program = True


def _noting_failure(exit: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Python tells no exit hook the status, so it is noted on the way."""

    @functools.wraps(exit)
    def noting(*args: Any, **kw: Any) -> NoReturn:
        try:
            exit(*args, **kw)
        except SystemExit as error:
            if error.code not in (None, 0):
                vars(error)["_failure"] = _Failure()
            raise

    return noting


def _bootstrap_frame() -> FrameType | None:
    """In a `multiprocessing` child, the frame that catches every exception, and alone knows the exit code."""
    if (process := sys.modules.get("multiprocessing.process")) is None or process.parent_process() is None:
        return None
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_code is not process.BaseProcess._bootstrap.__code__:
        frame = frame.f_back
    return frame


def _settle(claims: list[Claim]) -> None:
    for claim in claims:
        if (settle := claim.settle()) is not None:
            try:
                settle()
            except Exception:  # the other writers must still be finished
                traceback.print_exc()


def _settle_early() -> None:
    """Thread pools refuse work by the time of `atexit`, and multiprocessing's children skip it altogether.

    This hook comes before both, but also before the program's other threads, which may still write, are waited for.
    """
    while any(claim.ends_early and claim.is_ours for claim in list(_open.values())):
        others = [one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread()]
        if not all(thread in pools._threads_queues for thread in others):
            return
        if all(map(_is_idle, others)):
            _settle([claim for claim in list(_open.values()) if claim.ends_early])
            return
        time.sleep(0.005)  # Python would wait for a pool's tasks next


def _is_idle(worker: threading.Thread) -> bool:
    """Whether a pool's thread has no task, and none to come."""
    if not pools._threads_queues[worker].empty():
        return False
    time.sleep(0.001)  # lets it start a task that it has just taken
    frame = sys._current_frames().get(worker.ident or 0)
    return frame is not None and frame.f_code is pools._worker.__code__ and "work_item" not in frame.f_locals


sys.exit = _noting_failure(sys.exit)
_sitebuiltins.Quitter.__call__ = _noting_failure(_sitebuiltins.Quitter.__call__)  # type: ignore[method-assign]
with contextlib.suppress(RuntimeError):  # first imported while the program is ending
    threading._register_atexit(_settle_early)  # type: ignore[attr-defined]
    threading._threading_atexits.insert(0, _settle_early)  # type: ignore[attr-defined]  # again, once pools have ended
weakref.finalize(_NotingCrashes, int)  # registers the exit hook that discards pending files, which must run after ours
atexit.register(lambda: _settle(list(_open.values())))
