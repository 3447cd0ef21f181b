"""The sources that are no server's: files, FIFOs, standard input, commands and the user's own schemes."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import stat
from collections.abc import Generator, Iterator

from fastshard.storage.ahead import Feed
from fastshard.storage.files import CHANGED, local_path, stamp_of
from fastshard.storage.pipes import Pipe
from fastshard.storage.ranges import END, PIECE
from fastshard.storage.schemes import registered_opener


def file_range(fd: int, start: int, stop: int, most: int = PIECE) -> Iterator[bytes]:
    while start < stop:
        if not (piece := os.pread(fd, min(most, stop - start), start)):
            raise OSError("the file was shortened while it was being read. Copy it again.")
        start += len(piece)
        yield piece


def read_local(url: str, start: int, stop: int, feed: Feed) -> Iterator[bytes]:
    # Descriptor 0, since multiprocessing replaces sys.stdin. Without O_NONBLOCK, opening a FIFO waits for its writer.
    fd = os.dup(0) if url == "-" else os.open(local_path(url), os.O_RDONLY | os.O_NONBLOCK)
    feed.resources.callback(os.close, fd)
    status = os.fstat(fd)
    if url != "-" and stat.S_ISREG(status.st_mode):
        feed.report_size(status.st_size)
        stamp = stamp_of(fd)
        for piece in file_range(fd, start, min(stop, status.st_size)):
            if stamp_of(fd, url) != stamp:
                raise OSError(CHANGED)
            yield piece
        return
    if (start, stop) != (0, END):
        raise ValueError(f"{url} is not a regular file, so it can only be read from start to end")
    feed.report_size(None)
    alarm, bell = map(feed.resources.enter_context, socket.socketpair())
    poll = select.poll()
    for watched in (fd, alarm):
        poll.register(watched, select.POLLIN)
    with feed.cancel.by(lambda: bell.send(b"!")):
        while poll.poll():
            feed.cancel.check()
            if not (piece := os.read(fd, PIECE)):
                return
            yield piece


def read_sequential(url: str, feed: Feed) -> Generator[bytes]:
    """A command's output, or what a scheme of the user's gives."""
    feed.report_size(None)
    opener = registered_opener(url)
    assert opener is not None
    with contextlib.closing(opener(url, "rb", 8192)) as file:
        read, interrupt = (file.read1, file.abort) if isinstance(file, Pipe) else (file.read, lambda: None)
        with feed.cancel.by(interrupt):
            while piece := read(PIECE):
                yield bytes(piece)
        feed.cancel.check()  # a command that was stopped has not ended
