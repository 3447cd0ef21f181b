"""`python -m benchmarks.jobs.trial CONTENDER DESCRIPTOR` imports a contender, and forks for each job it is sent."""

import gc
import importlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection

from benchmarks.jobs.job import Job, amounts, check

WARM_UP = 0.25  # of the timed seconds; in it the batches run out that were made before the first


def run(program: Callable[[Job], Iterable], job: Job) -> dict:
    """The steady rate, until the time is up or the batches end."""
    os.environ["XDG_CACHE_HOME"] = job.scratch  # empty, so that no trial gains from an earlier one
    gc.collect()
    batches = iter(program(job))
    batch = next(batches)
    first = start = now = time.perf_counter()
    if not isinstance(batch, float | int):
        check(job, batch)
    useful = padded = 0.0
    for batch in batches:
        now = time.perf_counter()
        if start - first < WARM_UP * job.seconds:
            start = now
            continue
        amount, with_padding = (batch, batch) if isinstance(batch, float | int) else amounts(job.program, batch)
        useful, padded = useful + amount, padded + with_padding
        if now - start >= job.seconds:
            break
    if not useful:
        raise ValueError("the batches ended during the warm-up; raise --scale or lower --seconds")
    return {"rate": useful / (now - start), "padding": 1 - useful / padded}


def serve(contender: str, connection: Connection) -> None:
    module = importlib.import_module(f"benchmarks.jobs.programs.{contender}")

    def trial(job: Job) -> None:
        connection.send(run(getattr(module, job.program), job))

    connection.send("ready")
    with suppress(EOFError):
        while job := connection.recv():
            process = multiprocessing.get_context("fork").Process(target=trial, args=(job,))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(1)
            connection.send("ready")


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
