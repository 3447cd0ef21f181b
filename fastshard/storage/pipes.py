"""`pipe:` URLs: a shell command's output or input.

The command runs in a session of its own, beside a guard: a small shell that kills that session when it reads a line or
the end of its input, as it does when this process dies. The guard holds a copy of our end of the pipe, so the command
is dead before it can meet a broken pipe, or take a partial input for a whole one. Only the process that opened a pipe
uses it; a forked child's descriptors are closed at the fork.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import re
import select
import shlex
import shutil
import signal
import threading
from collections.abc import Container, Mapping, Sequence
from typing import Any

from fastshard.errors import redacted
from fastshard.security import forbid
from fastshard.storage.closing import ClosesOrAborts
from fastshard.storage.processes import Process, close_end, private_pipe

_CAPACITY = 1 << 20  # the most that Linux grants without privileges
_POLL_MS = 200  # how late a read notices close(), if a daemon keeps the pipe open
# $0 is the session. Programs such as `timeout` leave its first process group. All stop before any dies, so that none
# reacts to the death of another.
_GUARD = """read _; kill -s STOP -- -$0
for f in $(grep -ls ") . [0-9]* [0-9]* $0 " /proc/[0-9]*/stat); do f=${f%/stat}; set -- "$@" ${f#/proc/} -${f#/proc/}
done; kill -s STOP -- "$@"; kill -s KILL -- -$0 "$@"
"""
# Unlike pipefail, this changes nothing that the command itself sees, and forgives SIGPIPE (141).
_CHECK_PIPELINE = """trap 'set -- $? "${PIPESTATUS[@]}"; [ $1 = 0 ] || exit $1
for status; do [ $status = 0 ] || [ $status = 141 ] || exit $status; done' EXIT; """
# What feeds these is cut off on purpose, and may report that with any status.
_STOPS_READING = re.compile(r"\|.*(\bhead\b|\bcount=|--occurrence|--fast-read)", re.DOTALL)


def check_command(url: str) -> None:
    forbid(f"the command {redacted(url)!r} may not run")


def open_pipe(url: str, mode: str = "rb", bufsize: int = -1, **kw: Any) -> Pipe:
    check_command(url)
    return Pipe(url, mode)


class Pipe(ClosesOrAborts, io.BufferedIOBase):
    """Reads or writes the command in `url`, and raises OSError if it fails with a status that is not to be ignored.

    A string runs under the shell, and a list of arguments without one. `bufsize` and `timeout` have no effect.

    Closing a reader before the end kills the command quietly, and any thread may do so. A writer's command sees the
    end of its input only on `close()`: `abort()`, an exception in a `with` block and collection kill it.

    >>> with Pipe("pipe:echo hello") as pipe:
    ...     pipe.read()
    b'hello\\n'
    """

    _owner: int | None = None  # for __del__, should __init__ raise

    def __init__(
        self,
        url: str | Sequence[str],
        mode: str = "rb",
        bufsize: int = -1,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        ignore_status: Container[int] = (),
        ignore_errors: bool = False,
        timeout: float | None = None,
    ) -> None:
        if mode[:1] not in ("r", "w"):
            raise ValueError(f"mode must be 'rb' or 'wb', but is {mode!r}")
        if isinstance(url, str):
            command = url.removeprefix("pipe:")
            arguments = _shell(command)
        else:
            arguments = ["/bin/sh", "-c"] * shell + list(map(os.fspath, url))
            command = shlex.join(arguments)
        self.name, self._reading = redacted(f"pipe:{command}"), mode[0] == "r"
        self.ignore_status, self.ignore_errors = ignore_status, ignore_errors
        self._ending, self._using = threading.Lock(), threading.RLock()
        self._stopped = self._unreported = False
        self._start(arguments, env)
        self._owner = os.getpid()
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._stream, fcntl.F_SETPIPE_SZ, _CAPACITY)
        self._ready = select.poll()
        self._ready.register(self._stream, select.POLLIN)

    def _start(self, arguments: list[str], env: Mapping[str, str] | None) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            self._stream, other_end = private_pipe()[:: 1 if self._reading else -1]
            theirs.callback(close_end, other_end)
            on_failure.callback(close_end, self._stream)
            guard_input, self._to_guard = private_pipe()
            theirs.callback(close_end, guard_input)
            on_failure.callback(close_end, self._to_guard)
            self._process = Process(arguments, {0: None, 1: other_end} if self._reading else {0: other_end}, env)
            on_failure.callback(self._process.wait)
            on_failure.callback(os.killpg, self._process.pid, signal.SIGKILL)
            guard = ["/bin/sh", "-c", _GUARD, str(self._process.pid)]
            self._guard = Process(guard, {0: guard_input, 1: self._stream, 2: None})
            on_failure.pop_all()

    def readable(self) -> bool:
        return self._reading

    def writable(self) -> bool:
        return not self._reading

    def read1(self, size: int = -1) -> bytes:
        """What has arrived, up to `size` bytes."""
        data = self._receive(_CAPACITY if size < 0 else size) if size else b""
        if size and not data:
            self._check()
        return data

    def read(self, size: int | None = -1) -> bytes:
        """`size` bytes, or fewer at the end. What a failed command wrote comes first, and its error next."""
        if size is None or size < 0:
            return b"".join(iter(self.read1, b""))
        pieces = [self.read1(size)]
        while pieces[-1] and (size := size - len(pieces[-1])):
            pieces.append(self._receive(size))
        return b"".join(pieces)

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            with self._using:
                self._require_open()
                while rest:
                    rest = rest[self._stream.write(rest) :]
        except BrokenPipeError:
            self._check()
            raise OSError(f"{self.name!r} ended before it had read all of its input") from None
        return len(whole)

    def close(self) -> None:
        try:
            if self._owner == os.getpid() and not self._stopped:
                if not self._reading:
                    self._dismiss_guard()
                    close_end(self._stream)
                    self._check()
                elif self._unreported:
                    self._check()
        finally:
            self.abort()

    def abort(self) -> None:
        """Kills the command and all that it started."""
        self._stopped = True
        if self._owner == os.getpid():
            with self._ending:
                if self._guard.status is None:
                    with contextlib.suppress(BrokenPipeError):
                        self._to_guard.write(b"\n")
                    self._guard.wait()
                self._to_guard.close()
                self._process.kill()
                self._process.wait()
            with self._using:
                self._stream.close()
        super().close()

    def __del__(self) -> None:
        self.abort()

    def _receive(self, size: int) -> bytes:
        self._require_open()  # before the lock, which in a forked child may stay taken
        with self._using:
            self._require_open()
            while not self._ready.poll(_POLL_MS):
                self._require_open()
            data = self._stream.read(min(size, _CAPACITY))
        if not data:
            self._require_open()
            self._process.wait()
            self._unreported = True
        return data

    def _require_open(self) -> None:
        if self._owner != os.getpid():
            raise OSError(f"{self.name!r} belongs to the process that opened it; open it again after the fork")
        if self._stopped:
            raise OSError(f"{self.name!r} was closed")

    def _check(self) -> None:
        self._unreported = False
        status = self._process.wait()
        self._require_open()
        self._dismiss_guard()
        if status and not self.ignore_errors and status not in self.ignore_status:
            ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
            raise OSError(f"{self.name!r} {ending}")

    def _dismiss_guard(self) -> None:
        with self._ending:
            self._guard.kill()
            self._guard.wait()


def _shell(command: str) -> list[str]:
    """A POSIX shell reports only a pipeline's last status, so a pipeline runs in bash where there is one."""
    if "|" in command.replace("||", "") and not _STOPS_READING.search(command) and (bash := shutil.which("bash")):
        return [bash, "--posix", "-c", _CHECK_PIPELINE + command]
    return ["/bin/sh", "-c", command]
