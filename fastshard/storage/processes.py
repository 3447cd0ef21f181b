"""Starts commands and makes their pipes, while other threads may fork at any moment.

A forked child that kept a pipe's end would hold back its end of file. No lock keeps forks away, since a lock held
across a fork can deadlock with another library's. Instead a child closes every end that is noted here, and an end is
used only if it was noted before any fork. `subprocess` will not do: it waits on a pipe that we cannot note.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import signal
import threading
import time
import weakref
from collections.abc import Mapping

_LONGEST_FORK = 5.0  # seconds; past that, an interrupt has probably kept its end from being noted
_ends: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
_forking: set[int] = set()  # threads
_forks_done = 0


def _after_fork_in_parent() -> None:
    global _forks_done
    _forks_done += 1
    _forking.discard(threading.get_ident())


def _after_fork_in_child() -> None:
    _forking.clear()
    for end in list(_ends):
        end.close()


os.register_at_fork(
    before=lambda: _forking.add(threading.get_ident()),
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)


def private_pipe() -> tuple[io.FileIO, io.FileIO]:
    """A read end and a write end that no forked child holds."""
    deadline = time.monotonic() + _LONGEST_FORK
    while True:
        forks_before = _forks_done
        reading, writing = map(io.FileIO, os.pipe(), "rw")
        _ends.update((reading, writing))
        if time.monotonic() > deadline:
            _forking.clear()
        if not _forking and _forks_done == forks_before:
            return reading, writing
        reading.close()
        writing.close()
        time.sleep(0.001)


def close_end(end: io.FileIO) -> None:
    """Lets go of the pipe first: `close` forgets the descriptor before it closes it, and a fork could fall between."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "rb", buffering=0) as nothing:
        os.dup2(nothing.fileno(), end.fileno(), inheritable=False)
    end.close()


class Process:
    """A program in a session of its own, for any thread. `streams` replaces standard ones; None is /dev/null."""

    def __init__(
        self, arguments: list[str], streams: Mapping[int, io.FileIO | None], env: Mapping[str, str] | None = None
    ) -> None:
        actions: list[tuple[int | str, ...]] = [
            (os.POSIX_SPAWN_DUP2, end.fileno(), fd) if end else (os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0)
            for fd, end in streams.items()
        ]
        actions += [(os.POSIX_SPAWN_CLOSE, fd) for fd in map(int, os.listdir("/dev/fd")) if fd > 2 and _inherits(fd)]
        env, ignored = dict(os.environ if env is None else env), (signal.SIGPIPE, signal.SIGXFSZ)  # by Python
        try:
            pid = os.posix_spawnp(arguments[0], arguments, env, file_actions=actions, setsigdef=ignored, setsid=True)
        except NotImplementedError:  # a Python that was built for an old C library, as conda's is
            if shutil.which(arguments[0], path=env.get("PATH")) is None:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0]) from None
            pid = os.posix_spawnp("setsid", ["setsid", *arguments], env, file_actions=actions, setsigdef=ignored)
            while os.getsid(pid) != pid and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                time.sleep(0.0002)
        self.pid, self._waiting = pid, threading.Lock()
        self.status: int | None = None  # negative for a signal

    def wait(self) -> int:
        with self._waiting:
            if self.status is None:
                try:
                    self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
                except ChildProcessError:  # the program ignores SIGCHLD
                    self.status = 0
            return self.status

    def kill(self) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _inherits(fd: int) -> bool:
    with contextlib.suppress(OSError):
        return os.get_inheritable(fd)
    return False
