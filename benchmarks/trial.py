"""`python -m benchmarks.trial CONTENDER DESCRIPTOR` imports a contender, then forks for each job that it is sent.

The parent runs no job itself, so each trial starts as a new program does after its imports.
"""

import gc
import importlib
import json
import multiprocessing
import os
import resource
import shutil
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import count, islice
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch

from benchmarks import programs, servers
from benchmarks.contenders import PEERS, SUBJECT, Library
from benchmarks.job import LOG, Job
from benchmarks.work import tally
from benchmarks.workloads import WORKLOADS


def serve(contender: str, connection: Connection) -> None:
    """Answer each job with its exit status and its result."""
    if contender in PEERS:
        socket.getaddrinfo = _refuse_network
        module, arguments = importlib.import_module(f"benchmarks.peers.{PEERS[contender].module}"), ()
    else:
        module, arguments = programs, (Library(contender),)

    def trial(job: Job, result: Path) -> None:
        connection.close()
        with Path(job.scratch, LOG).open("w") as log:
            for stream in sys.stdout, sys.stderr:
                os.dup2(log.fileno(), stream.fileno())
        os.environ["XDG_CACHE_HOME"] = job.scratch  # empty, so that no trial gains from an earlier one's index
        workload = WORKLOADS[job.workload]
        build = partial(getattr(module, workload.program), *arguments, job, **workload.options)
        result.write_text(json.dumps(run(build, job)))

    with suppress(EOFError):
        while job := connection.recv():
            result = Path(job.scratch, "result.json")
            process = multiprocessing.get_context("fork").Process(target=trial, args=(job, result))
            process.start()
            process.join()
            connection.send((process.exitcode, None if process.exitcode else json.loads(result.read_text())))


def run(build: Callable[[], Iterable], job: Job) -> dict:
    """Return the job's timings or, for an audit, the work that it delivered."""
    torch.manual_seed(0)
    build()  # lazy imports, conversions and the program's inputs stay outside the clock
    gc.collect()  # touches every object, so that copying the parent's pages stays outside it too
    workload = WORKLOADS[job.workload]
    run_epochs = partial(_audit, build, job.epochs) if job.audit else partial(_time, build, job)
    if workload.timed == "later" and job.contender == SUBJECT and not job.audit:  # no peer keeps anything
        deque(build(), maxlen=0)
    if not workload.caches:
        return run_epochs()
    deque(build(), maxlen=0)  # the first epoch, which fills the cache
    os.sync()
    before = servers.data_requests(job.scratch)
    return {**run_epochs(), "data_requests": servers.data_requests(job.scratch) - before}


def _refuse_network(host: str, *arguments: object, **options: object) -> None:
    """Python's HTTP clients all start here, so this stops any version check that `environments.OFFLINE` misses."""
    raise PermissionError(f"a peer may contact no host, but looked up {host}")


def _time(build: Callable[[], Iterable], job: Job) -> dict:
    cpu, start = _cpu_seconds(), time.perf_counter()
    loader = build()
    items, first_batches = 0, []
    for done in count(1):
        if WORKLOADS[job.workload].timed == "first":
            shutil.rmtree(Path(job.scratch, "fastshard"), ignore_errors=True)
        iterator = iter(loader)
        items += sum(1 for _ in islice(iterator, 1))
        first_batches.append(time.perf_counter() - start)
        # Only a count: looking inside the items would cost more than the fastest loaders do.
        for _ in iterator:
            items += 1
        if done % job.epochs == 0 and (seconds := time.perf_counter() - start) >= job.seconds:
            break
    cpu = _cpu_seconds() - cpu
    return {"seconds": seconds, "cpu_seconds": cpu, "first_batch": first_batches[0], "items": items, "epochs": done}


def _audit(build: Callable[[], Iterable], epochs: int) -> dict:
    start = time.monotonic()  # the same clock in every process
    loader = build()
    items, works, epoch_ends = 0, [], []

    def counted() -> Iterable:
        nonlocal items
        for item in loader:
            items += 1
            yield item

    for _ in range(epochs):
        works.append(asdict(tally(counted())))
        epoch_ends.append(time.monotonic())
    return {"works": works, "start": start, "epoch_ends": epoch_ends, "items": items}


def _cpu_seconds() -> float:
    """Count this process, the workers that have ended and those that still live."""
    total = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
