"""Lets the threads that talk to servers come to rest before a fork.

OpenSSL and the resolver take global locks without the GIL, and a child that is forked meanwhile hangs at its first
connection. OpenSSL takes them even while a thread ends, after Python has reported it as joined: just when a program
that has counted its shards starts its workers. No lock of ours is held across the fork; it only comes a little later.
"""

from __future__ import annotations

import os
import re
import threading
import time

_LONGEST_WAIT = 1.0  # seconds
_MOST_NOTED = 4096
_noted: set[int] = set()  # the kernel's ids


def note_thread(thread: threading.Thread | None = None) -> None:
    """Says that a thread, by default this one, may be inside a network library from now until it is gone."""
    if len(_noted) > _MOST_NOTED:
        _activity()
    _noted.add(threading.get_native_id() if thread is None else thread.native_id or 0)


def _activity() -> dict[int, list[bytes]]:
    """The state and the numbers of context switches of each other noted thread. Those that are gone are dropped."""
    found = {}
    for thread in _noted - {threading.get_native_id()}:
        try:
            with open(f"/proc/self/task/{thread}/status", "rb", buffering=0) as status:
                found[thread] = re.findall(rb"(?:\nState|ctxt_switches):\s*(\w+)", status.read())
        except OSError:
            _noted.discard(thread)
    return found


def _let_threads_rest() -> None:
    deadline, before = time.monotonic() + _LONGEST_WAIT, None
    while (now := _activity()) and time.monotonic() < deadline:
        if now == before and all(state[:1] == [b"S"] for state in now.values()):
            return
        before = now
        time.sleep(0.0005)  # one that only waited for the GIL runs now


os.register_at_fork(before=_let_threads_rest, after_in_child=_noted.clear)
