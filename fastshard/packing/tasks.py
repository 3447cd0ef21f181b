"""Writes one shard, and runs such tasks on an executor."""

from __future__ import annotations

import errno
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor, as_completed, wait
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from fastshard.packing.items import Item, reason_of
from fastshard.packing.pictures import Recoding
from fastshard.packing.places import Place
from fastshard.packing.resharding import Spooled, SpooledRun
from fastshard.shards.indexing import core_count
from fastshard.shards.writer import TarWriter

# Takes (total, unit, description), and gives an object with update(n).
Progress = Callable[[int | None, str, str], AbstractContextManager[Any]]
Tick = Callable[[int], None]
SHARING = "An executor's workers must see the source, and the folder given as scratch, under the same paths"
_TICK = 64


def no_progress(total: int | None, unit: str, description: str) -> AbstractContextManager[Any]:
    return nullcontext(SimpleNamespace(update=lambda done: None))


def write_shard(
    part: Iterable[Item | Spooled] | SpooledRun, place: Place, name: str, recoding: Recoding, tick: Tick | None = None
) -> int:
    """Writes the shard, its index, and last a receipt, which marks it as done. Returns the number of samples tried."""
    count, receipt = write_items(part.samples() if isinstance(part, SpooledRun) else part, place, name, recoding, tick)
    reasons = {reason for _, reason in receipt["left_out"]}
    if count > 1 and not receipt["samples"] and reasons == {os.strerror(errno.ENOENT)}:
        raise FileNotFoundError(f"{receipt['left_out'][0][0]} and all other files of {name} are gone. {SHARING}")
    place.save(name + ".json", receipt)
    return count


def write_items(
    items: Iterable[Item | Spooled], place: Place, name: str, recoding: Recoding, tick: Tick | None
) -> tuple[int, dict[str, Any]]:
    """Writes an indexed tar file. Returns the number of samples tried, and the receipt."""
    left_out: list[tuple[str, str]] = []
    shapes: Counter[tuple[str, ...]] = Counter()
    notes: dict[str, tuple[int, str]] = {}  # how many samples each concerns, and the key of one
    count, path = 0, place.path(name)
    options = place.store.storage_options
    with TarWriter(path, encoder=False, keep_meta=True, index=True, storage_options=options) as writer:
        for count, item in enumerate(items, 1):
            if tick:
                tick(0 if count % _TICK else _TICK)
            sample, fresh = None, type(item) is Item
            try:
                sample = item.load()
                note = recoding.apply(sample, check=fresh)
            except Exception as error:  # Pillow raises nearly every type on a damaged file
                if isinstance(error, MemoryError) or (sample is None and not fresh):
                    raise
                left_out += [(name, reason_of(error)) for name in item.names()]
                continue
            if note:
                notes[note] = notes.get(note, (0, ""))[0] + 1, sample["__key__"]
            writer.write(sample)
            shapes[tuple(sample)] += 1
    fields: Counter[str] = Counter()
    for shape, samples in shapes.items():
        fields.update(dict.fromkeys(shape[1:], samples))
    if tick:
        tick(count % _TICK)
    receipt = {"samples": shapes.total(), "bytes": place.store.size(path), "fields": fields, "left_out": left_out}
    return count, {**receipt, "notes": notes}


class Runner:
    """Runs tasks on the user's executor, or else on threads.

    Reading, writing, checksums and Pillow all release the GIL, and threads cannot outlive a killed process. Ours get a
    `tick`, through which they report progress and are stopped in mid-shard.
    """

    def __init__(self, executor: Executor | None, workers: int | None, progress: Progress) -> None:
        self._executor, self._progress = executor, progress
        self._workers = workers or min(core_count(), 16)

    def run(self, tasks: Sequence[Callable[..., int]], total: int | None, unit: str, description: str) -> None:
        if not tasks:
            return
        stopped, lock = threading.Event(), threading.Lock()

        def tick(done: int) -> None:
            if stopped.is_set():
                raise CancelledError
            if done:
                with lock:
                    bar.update(done)

        with (
            self._progress(total, unit, description) as bar,
            nullcontext(self._executor) if self._executor else ThreadPoolExecutor(self._workers) as executor,
        ):
            futures = []
            try:
                for task in tasks:
                    futures.append(executor.submit(task) if self._executor else executor.submit(task, tick))
                for future in as_completed(futures):
                    done = future.result()
                    tick(done if self._executor else 0)
            except BaseException as error:
                stopped.set()
                running = [future for future in futures if not future.cancel()]
                if isinstance(error, Exception):
                    wait(running)  # so that nothing is still being written once the error is seen
                raise
