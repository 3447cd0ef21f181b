"""Framed messages and descriptors over a socket pair."""

from __future__ import annotations

import array
import errno
import io
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from fastshard.errors import WorkerError
from fastshard.pool.pickling import ResultPickler

_PREFIX = 8
_FD_SPACE = socket.CMSG_SPACE(253 * 4)  # the most that Linux passes at once
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)


class Channel:
    """One end. On a non-blocking socket, what does not fit waits in `unsent` for `flush`."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.fds: deque[int] = deque()
        self.unsent = bytearray()
        self._received = bytearray()
        self._scratch = [memoryview(bytearray(1 << 17))]

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        payload = self._dumps(message)
        self.unsent += len(payload).to_bytes(_PREFIX, "little")
        self.unsent += payload
        while fds:
            try:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
                del self.unsent[: self.socket.sendmsg([self.unsent], rights, _NO_SIGPIPE)]
                break
            except OSError as error:
                # All of a user's descriptors in flight share one limit; the parent's next read frees some.
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(0.01)
        self.flush()

    def _dumps(self, message: Any) -> bytes:
        # torch's own pickle of an index that is a view of a tensor would carry that whole tensor.
        ResultPickler(file := io.BytesIO(), 5).dump(message)
        return file.getvalue()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, _NO_SIGPIPE)]
        except BlockingIOError:
            pass

    def read(self) -> list[Any]:
        """Reads once, and returns the messages that this completes. Raises `ConnectionError` at the end."""
        size, rights, flags, _ = self.socket.recvmsg_into(self._scratch, _FD_SPACE, _CLOSE_ON_EXEC)
        for _, _, fds in rights:
            self.fds.extend(array.array("i", fds))
        if flags & _TRUNCATED:
            raise WorkerError("too many files are open to receive a batch. Close some, or raise 'ulimit -n'.")
        if not size:
            raise ConnectionResetError
        received = self._received
        received += self._scratch[0][:size]
        messages = []
        while len(received) >= (end := _PREFIX + int.from_bytes(received[:_PREFIX], "little")):
            messages.append(pickle.loads(received[_PREFIX:end]))
            del received[:end]
        return messages

    def close(self) -> None:
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())
