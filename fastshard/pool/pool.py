"""Worker processes, seen from the parent.

Invariants: every command gets exactly one reply, in order. The parent never blocks on a write. Closing a worker's
channel asks it to leave; closing its lifeline, which the parent's death also does, kills it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import socket
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from fastshard.errors import WorkerError, add_note
from fastshard.pool._memory import Slot
from fastshard.pool.channel import Channel
from fastshard.pool.failure import Failure
from fastshard.pool.pickling import Shipped
from fastshard.pool.transport import Reply
from fastshard.pool.worker import Link, run_worker

STALL_SECONDS = 60.0
CHECK_SECONDS = 0.25  # a dead worker's socket stays open if it forked, so its process is checked too
PROMPT_EXIT_SECONDS = 0.5
GRACE_SECONDS = 5.0  # killing a worker inside a task could leave a user's lock held or a file half written


class _Worker:
    def __init__(self, index: int, context: Any, job: Shipped) -> None:
        self.index = index
        self.replies: deque[Reply] = deque()
        self.slots: dict[int, Slot] = {}
        self.owed = 0
        self.unwanted = 0
        near, far = socket.socketpair()
        self.lifeline, far_lifeline = socket.socketpair()
        near.setblocking(False)
        self.channel = Channel(near)
        _workers.add(self)
        self.process = context.Process(
            target=run_worker, args=(index, far, far_lifeline, job), name=f"fastshard-{index}", daemon=True
        )
        with far, far_lifeline:
            try:
                self.process.start()
            except BaseException:
                self.disown()
                raise

    def hang_up(self) -> None:
        self.channel.close()
        self.replies.clear()
        self.slots.clear()

    def disown(self) -> None:
        self.hang_up()
        self.lifeline.close()


_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()


def _disown_workers() -> None:
    # A copy of the parent's ends in a forked child would hide the parent's death from those workers.
    for worker in list(_workers):
        worker.disown()


os.register_at_fork(after_in_child=_disown_workers)


def _reap(workers: list[_Worker], seconds: float) -> list[_Worker]:
    """Waits for workers to exit, and returns those that have not."""
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.process.join(max(0.0, deadline - time.monotonic()))
    remaining = [worker for worker in workers if worker.process.exitcode is None]
    for worker in workers:
        if worker not in remaining:
            worker.disown()
    return remaining


def _kill_after_grace(workers: list[_Worker]) -> None:
    for worker in _reap(workers, GRACE_SECONDS):
        worker.process.kill()
        _reap([worker], GRACE_SECONDS)


def _dismiss(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.hang_up()
    if busy := _reap(workers, PROMPT_EXIT_SECONDS):
        with contextlib.suppress(RuntimeError):  # at exit no thread starts, and none is needed
            threading.Thread(target=_kill_after_grace, args=(busy,), daemon=True).start()
    workers.clear()


class Pool:
    """Runs `job(link)` in each of `size` processes, until it is closed or collected."""

    def __init__(self, context: Any, size: int, job: Callable[[Link], None], role: str = "worker") -> None:
        self.size, self._role = size, role
        self._workers: list[_Worker] = []
        self._by_fd: dict[int, int] = {}
        self._poll = select.poll()
        self._broken: WorkerError | None = None
        self._checked = time.monotonic()
        self._warned = False
        self.close = weakref.finalize(self, _dismiss, self._workers, os.getpid())
        self.close.atexit = False  # multiprocessing ends its daemon processes itself
        try:
            for index in range(size):
                self._workers.append(worker := _Worker(index, context, Shipped(job)))
                self._by_fd[worker.channel.socket.fileno()] = index
                self._poll.register(worker.channel.socket, select.POLLIN)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                add_note(error, "Each worker needs four file descriptors. Raise 'ulimit -n', or lower num_workers.")
            raise

    @property
    def processes(self) -> list[BaseProcess]:
        """The workers' process objects, in order. A closed pool has none."""
        return [worker.process for worker in self._workers]

    def send(self, index: int, command: Any) -> None:
        worker = self._workers[index]
        with contextlib.suppress(ConnectionError):  # the next read finds the death
            worker.channel.send(command)
        worker.owed += 1
        if worker.channel.unsent:
            self._poll.modify(worker.channel.socket, select.POLLIN | select.POLLOUT)

    def abandon_replies(self) -> None:
        """Discards the replies to all commands sent so far."""
        if self._broken is not None:
            raise self._broken
        for worker in self._workers:
            worker.replies.clear()
            worker.unwanted = worker.owed

    def wait_until_idle(self, timeout: float) -> None:
        """Waits for the replies to all commands sent so far, and discards them."""
        for worker in self._workers:
            worker.unwanted = 0
            while worker.owed:
                self.receive((worker.index,), timeout)

    def receive(self, candidates: Sequence[int], timeout: float) -> tuple[int, Reply]:
        """The next reply of the first of `candidates` that has one. A `timeout` of 0 waits for ever."""
        if self._broken is not None:
            raise self._broken
        started = now = time.monotonic()
        while True:
            if now - self._checked >= CHECK_SECONDS:
                self._checked = now
                self._pump(0)
                for worker in self._workers:
                    if worker.process.exitcode is not None:
                        self._report_death(worker)
            for index in candidates:
                if self._workers[index].replies:
                    return index, self._workers[index].replies.popleft()
            if timeout and now - started >= timeout:
                raise WorkerError(f"DataLoader timed out after {timeout} seconds. {self._describe(candidates[0])}")
            if now - started >= STALL_SECONDS and not self._warned:
                self._warned = True
                report = self._describe(candidates[0])
                warnings.warn(
                    f"No batch has come for {STALL_SECONDS:g} seconds. {report}", RuntimeWarning, stacklevel=2
                )
            self._pump(min(CHECK_SECONDS, started + timeout - now) if timeout else CHECK_SECONDS)
            now = time.monotonic()

    def _pump(self, seconds: float) -> None:
        for fd, events in self._poll.poll(seconds * 1000):
            worker = self._workers[self._by_fd[fd]]
            try:
                if events & ~select.POLLOUT:
                    self._read(worker)
                else:
                    worker.channel.flush()
                    if not worker.channel.unsent:
                        self._poll.modify(fd, select.POLLIN)
            except ConnectionError:
                self._report_death(worker)
            except BaseException as error:
                # A message may be half read, so nothing after it can be trusted.
                self._broken = WorkerError(f"the loader's workers were stopped by an earlier {error!r}")
                self.close()
                raise

    def _read(self, worker: _Worker) -> None:
        for message in worker.channel.read():
            reply = Reply(message, worker.channel, worker.slots)
            worker.owed -= 1
            if worker.unwanted and not isinstance(reply.note[0], Failure):
                worker.unwanted -= 1
            else:
                worker.replies.append(reply)

    def _describe(self, index: int) -> str:
        worker = self._workers[index]
        report = "It does not answer, so it is stopped, still starting, or in native code that holds the GIL."
        with contextlib.suppress(OSError):
            worker.lifeline.settimeout(CHECK_SECONDS)
            worker.lifeline.send(b"?")
            report = worker.lifeline.recv(1 << 17).decode(errors="replace")
        return f"The loader is waiting for {self._role} {index} (pid {worker.process.pid}). {report}"

    def _report_death(self, worker: _Worker) -> None:
        worker.process.join(PROMPT_EXIT_SECONDS)
        code = worker.process.exitcode
        if code is None or code >= 0:
            fate = f"exited unexpectedly with code {code}. Its own output, above, may say why."
        else:
            name = next((known.name for known in signal.Signals if known == -code), str(-code))
            fate = f"was killed by signal {name}."
            if name == "SIGKILL":
                fate += " If memory ran out, lower num_workers, batch_size or prefetch_factor."
        self._broken = WorkerError(f"DataLoader {self._role} {worker.index} (pid {worker.process.pid}) {fate}")
        self.close()
        raise self._broken from None
