"""What runs in a worker process, around its job."""

from __future__ import annotations

import _thread
import contextlib
import gc
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from fastshard.pool import arena
from fastshard.pool._memory import die_on_hangup, keep_freed_memory
from fastshard.pool.channel import Channel
from fastshard.pool.collate import redirect_stock_collation
from fastshard.pool.failure import Failure
from fastshard.pool.pickling import Shipped
from fastshard.pool.transport import Packer


class Dismissed(BaseException):
    """The parent closed the pool. Not an `Exception`, so that it passes through handlers and user code."""


class Link:
    """A job's connection to the parent. Every command received must get exactly one reply."""

    def __init__(self, worker: int, channel: Channel) -> None:
        self.worker = worker
        self.packer = Packer(channel)
        self.current_sample: Callable[[], Any] = lambda: None
        self._channel = channel
        self._commands: deque[Any] = deque()
        self._busy_since = time.perf_counter()

    def receive(self) -> Any:
        try:
            while not self._commands:
                self._commands.extend(self._channel.read())
        except ConnectionError:
            raise Dismissed from None
        self._busy_since = time.perf_counter()
        return self._commands.popleft()

    def reply(self, note: Any) -> None:
        """Sends what was added to `packer`, with `note` and the seconds spent on this command."""
        try:
            self.packer.send((note, time.perf_counter() - self._busy_since))
        except ConnectionError:
            raise Dismissed from None

    def failure(self, error: BaseException) -> Failure:
        sample = self.current_sample()
        where = f"in DataLoader worker {self.worker}"
        return Failure(error, where if sample is None else f"{where}, at sample {sample!r:.500}")


def _describe_on_request(lifeline: socket.socket, link: Link, main_thread: int) -> None:
    with contextlib.suppress(OSError):
        while lifeline.recv(1):
            stack = "".join(traceback.format_stack(sys._current_frames()[main_thread]))
            report = f"Its current sample is {link.current_sample()!r:.500} and its stack is:\n{stack[-30000:]}"
            lifeline.sendall(report.encode(errors="backslashreplace"))


def run_worker(worker: int, end: socket.socket, lifeline: socket.socket, job: Shipped) -> None:
    # Ctrl-C reaches the whole process group; the parent alone reports it. SIG_IGN would pass to subprocesses.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    gc.freeze()  # a collection would write to, and so copy, every object inherited by fork
    for inherited in (end, lifeline):
        inherited.setblocking(True)
        inherited.set_inheritable(False)
    link = Link(worker, Channel(end))
    die_on_hangup(lifeline.fileno())
    _thread.start_new_thread(_describe_on_request, (lifeline, link, threading.get_ident()))
    torch.set_num_threads(1)
    keep_freed_memory()
    arena.install(shared=True)
    redirect_stock_collation()
    with contextlib.suppress(Dismissed):
        try:
            job.open()(link)
        except Exception as error:
            failure = link.failure(error)
            while True:
                link.reply(failure)
                link.receive()
