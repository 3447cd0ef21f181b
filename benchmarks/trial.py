"""Runs one job in this process: `python -m benchmarks.trial JOB_AS_JSON RESULT_FILE`."""

import json
import os
import resource
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path

import psutil
import torch

from benchmarks import programs, servers
from benchmarks.contenders import Library
from benchmarks.job import Job
from benchmarks.work import tally
from benchmarks.workloads import WORKLOADS


def run(job: Job) -> dict:
    """Return the job's timings or, for an audit, the work that it delivered."""
    workload = WORKLOADS[job.workload]
    build = partial(getattr(programs, workload.program), Library(job.contender), job, **workload.options)
    torch.manual_seed(0)
    build()  # lazy imports and the program's inputs stay outside the clock
    run_epochs = partial(_audit if job.audit else _time, build, job.epochs)
    if not workload.caches:
        return run_epochs()
    deque(build(), maxlen=0)  # the first epoch, which fills the cache
    os.sync()
    before = servers.data_requests(job.scratch)
    return {**run_epochs(), "data_requests": servers.data_requests(job.scratch) - before}


def _time(build: Callable[[], Iterable], epochs: int) -> dict:
    cpu, start = _cpu_seconds(), time.perf_counter()
    loader = build()
    items, first_batches = 0, []
    for _ in range(epochs):
        iterator = iter(loader)
        items += sum(1 for _ in islice(iterator, 1))
        first_batches.append(time.perf_counter() - start)
        # Only a count: looking inside the items would cost more than the fastest loaders do.
        for _ in iterator:
            items += 1
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "cpu_seconds": _cpu_seconds() - cpu, "first_batch": first_batches[0], "items": items}


def _audit(build: Callable[[], Iterable], epochs: int) -> dict:
    loader = build()
    items, works, epoch_ends = 0, [], []

    def counted() -> Iterable:
        nonlocal items
        for item in loader:
            items += 1
            yield item

    for _ in range(epochs):
        works.append(asdict(tally(counted())))
        epoch_ends.append(time.monotonic())  # the same clock in every process
    return {"works": works, "epoch_ends": epoch_ends, "items": items}


def _cpu_seconds() -> float:
    """Count this process, the workers that have ended and those that still live."""
    total = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(run(Job(**json.loads(sys.argv[1])))))
