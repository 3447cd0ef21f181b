"""A fork comes when no thread of ours is at work inside a network library."""

import hashlib
import os
import threading

import pytest

from fastshard.storage import forks
from fastshard.storage.store import Store


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_a_thread_inside_openssl_but_not_for_an_idle_one(faulty, monkeypatch):
    monkeypatch.setattr(forks, "_LONGEST_WAIT", 999)
    (faulty.root / "a").write_bytes(b"data")
    working, forked, results = threading.Event(), threading.Event(), []

    def work():
        Store().read(f"{faulty.url}/a")
        working.set()
        results.append(hashlib.pbkdf2_hmac("sha256", b"", b"", 500_000))
        forked.wait()

    (thread := threading.Thread(target=work, daemon=True)).start()
    working.wait()
    child = os.fork() or os._exit(len(results))
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
