"""Audits and times one contender through one interface, in a fork of the harness."""

import contextlib
import multiprocessing
import os
import resource
import signal
import tempfile
import time
import traceback
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import Library
from benchmarks.wide import corpora
from benchmarks.wide.rows import Row, batched, build

PROBES = 61  # numbers compared in each array; a prime, so that they fall in different columns
AUDITED_SHARDS = 64  # at most

Audit = dict[int, tuple[list[str], list[float]]]  # by sample: what must be equal, and what must be close


class CellError(Exception):
    """A contender failed, or delivered other samples than were due."""


@dataclass(frozen=True)
class Cell:
    lib: Library
    row: Row
    interface: str
    shards: list[str]
    workers: int
    seconds: float

    def run(self, scratch: str, deadline: float) -> tuple[dict, Audit]:
        """Return the timing and the audit."""
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=self._report, args=(sender, scratch))
        process.start()
        sender.close()
        try:
            result = receiver.recv() if receiver.poll(deadline) else f"no result within {deadline:g} s"
        except EOFError:
            result = "the process died"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        if isinstance(result, str):
            raise CellError(result)
        return result

    def _report(self, sender: Connection, scratch: str) -> None:
        os.setpgid(0, 0)
        torch.set_num_threads(1)  # as in a worker; spinning threads would count against the incumbent's transforms
        os.environ["XDG_CACHE_HOME"] = scratch
        try:
            audit = self._audit()  # first, so that lazy imports are not timed
            sender.send((self._time(scratch), audit))
        except Exception as error:
            traceback.print_exc()
            sender.send(f"{type(error).__name__}: {error}")

    def _audit(self) -> Audit:
        """Look into the samples of the first shards, one for each worker at least."""
        shards = self.shards[: max(self.workers, min(len(self.shards) // 8, AUDITED_SHARDS))]
        audit: Audit = {}
        for item in build(self.lib, replace(self.row, start_method=None), self.interface, shards, self.workers):
            for place, number in enumerate(_numbers([item[-1]])):
                leaves = list(_leaves(item, place if batched(self.row, self.interface) else None))
                audit[number] = [exact for exact, _ in leaves], [value for _, values in leaves for value in values]
        if sorted(audit) != list(corpora.numbers(self.row.samples, len(self.shards), 0, len(shards))):
            raise CellError(f"the audit got other samples than its {len(shards)} shards hold")
        return audit

    def _time(self, scratch: str) -> dict:
        """Every epoch is a first one: a new dataset, new workers, and no remembered scans."""
        epochs, seconds, cpu_seconds = 0, 0.0, 0.0
        # One more epoch only if it should end within the time.
        while not epochs or seconds + seconds / epochs < self.seconds:
            os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=scratch)
            if self.row.cold:
                corpora.evict(self.shards)
            cpu_start, start = _cpu_seconds(), time.perf_counter()
            # Copied, since a kept tensor would keep its batch's shared memory.
            labels = [_plain(item[-1]) for item in build(self.lib, self.row, self.interface, self.shards, self.workers)]
            seconds += time.perf_counter() - start
            cpu_seconds += _cpu_seconds() - cpu_start
            epochs += 1
            if sorted(_numbers(labels)) != list(range(self.row.samples)):
                raise CellError(f"an epoch did not deliver each of the {self.row.samples:,} samples once")
        return {"epochs": epochs, "seconds": seconds / epochs, "cpu_seconds": cpu_seconds / epochs}


def difference(ours: Audit, theirs: Audit, tolerance: float) -> str | None:
    """Say where two audits of the same samples first differ."""
    for number, (exact, close) in ours.items():
        if exact != theirs[number][0]:
            return f"sample {number} is {exact}, but the incumbent's is {theirs[number][0]}"
        if not (gap := np.abs(np.subtract(close, theirs[number][1])).max(initial=0)) <= tolerance:
            return f"sample {number} differs from the incumbent's by {gap:.3g}"
    return None


def _leaves(value: Any, place: int | None) -> Iterator[tuple[str, list[float]]]:
    """Walk a sample, or the one at `place` of a collated batch."""
    if isinstance(value, dict):
        for name in sorted(value):
            yield name, []
            yield from _leaves(value[name], place)
    elif isinstance(value, list | tuple) and (place is None or not isinstance(value[0], str | bytes)):
        for part in value:
            yield from _leaves(part, place)
    elif hasattr(leaf := value if place is None else value[place], "dtype"):
        flat = np.asarray(leaf).ravel()
        probes = flat[np.linspace(0, flat.size - 1, min(flat.size, PROBES), dtype=int)]
        yield (f"{leaf.dtype}{list(leaf.shape)}", probes.tolist()) if leaf.ndim else (repr(leaf.item()), [])
    else:
        yield f"bytes with CRC {zlib.crc32(leaf)}" if isinstance(leaf, bytes) else repr(leaf), []


def _numbers(labels: Iterable) -> list[int]:
    return [int(number) for label in labels for number in np.ravel(_plain(label))]


def _plain(label: Any) -> Any:
    return label if type(label) in (int, list) else label.tolist()


def _cpu_seconds() -> float:
    """Of this process and of its workers, whose time is known only once they have ended."""
    for worker in multiprocessing.active_children():
        worker.join()
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
