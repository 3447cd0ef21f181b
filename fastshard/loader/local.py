"""An epoch in the training process itself. Each function returns what `next` calls for a delivery."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fastshard.errors import WorkerError, add_note, stray_stop
from fastshard.loader.dealing import batch_length
from fastshard.loader.position import unpack_keys
from fastshard.loader.protocol import Delivery, Seeded
from fastshard.loader.seeding import OwnGenerators, reseed
from fastshard.loader.stats import Stats
from fastshard.loader.work import Work
from fastshard.pipeline.batching import Batched
from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.flow import shuffle_items
from fastshard.pipeline.program import Program
from fastshard.pipeline.schedule import Marks, Task, Tasks
from fastshard.pipeline.trace import Trace, active_trace, count_samples

Next = Callable[[], Delivery]
_MAX_HELD_ERRORS = 100


def _name_sample(error: Exception, trace: Trace) -> None:
    if trace.key is not None and not any("at sample" in note for note in getattr(error, "__notes__", ())):
        add_note(error, f"Raised at sample {trace.key!r:.500}")


def sampled(fetch: Callable[[Any], Any], trace: Trace, indices: Iterator[Any], batching: bool) -> Next:
    def deliver() -> Delivery:
        index = next(indices)
        try:
            if type(index) is Seeded:
                with OwnGenerators(any_thread=True):
                    reseed(index.seed)
                    item = fetch(index := index.indices)
            else:
                item = fetch(index)
        except StopIteration as error:
            raise stray_stop() from error
        except Exception as error:
            _name_sample(error, trace)
            raise
        return item, index if batching or type(index) is list else [index], batch_length(index, batching)

    return deliver


def traced(start: Callable[[], Callable[[], Any]], trace: Trace, count: Callable[..., None], scope: Any = None) -> Next:
    """Runs what `start` returns under `trace` and inside `scope`, and passes the losses to `count`."""
    scope = scope or contextlib.nullcontext()
    token = active_trace.set(trace)
    try:
        with scope:
            fetch = start()
    finally:
        active_trace.reset(token)

    def deliver() -> Delivery:
        token = active_trace.set(trace)
        try:
            with scope:
                item = fetch()
        except Exception as error:
            _name_sample(error, trace)
            raise
        finally:
            active_trace.reset(token)
            if trace.skipped or trace.repeated or trace.filtered:
                count(*trace.take_counts())
        key = trace.key
        return (item, key, count_samples(key)) if type(key) is list else (item, [key], 1)

    return deliver


def whole(work: Work, epoch: Epoch, saved: Any, stats: Stats) -> tuple[Next, Callable[[], Any]]:
    """Also returns the function that reads the dataset's own state."""
    trace, generators = Trace(work.fuse), OwnGenerators() if work.is_seeded() else None
    read_state = []

    def start() -> Callable[[], Any]:
        if generators is not None:
            generators.seed(work.stream_seed(epoch, 0))
        fetch, read = work.whole_fetcher(trace, epoch, saved)
        read_state.append(read)
        return fetch

    return traced(start, trace, stats.add_losses, generators), read_state[0]


def planned(work: Work, program: Program, epoch: Epoch, plan: Tasks, marks: Marks | None, stats: Stats) -> Next:
    chunking = program.chunking()
    generators = OwnGenerators() if work.runs_user_code(program) else None

    def tasks() -> Iterator[Task]:
        dealt = [0]
        for task in plan(lambda: chunking.size_after(dealt[0])):
            dealt[0] += task.chunk.samples
            if generators is not None:
                generators.seed(task.seed)
            yield task

    def start() -> Callable[[], Any]:
        return work.converted(program.run_tasks(tasks(), epoch)).__next__

    source = traced(start, trace := Trace(work.fuse), stats.add_losses, generators)

    def deliver() -> Delivery:
        delivery = source()
        if marks is not None:
            marks.note(trace.mark)
        return delivery

    return deliver


def mixed(source: Next, size: int, seed: int, work: Work, trace: Trace, stats: Stats) -> Next:
    """Shuffles the uncollated samples that `source` delivers, and collates them as `work` says."""
    errors: list[Exception] = []

    def deliveries() -> Iterator[Delivery]:
        # Raised through the reservoir, an error would take all that it holds along.
        while len(errors) < _MAX_HELD_ERRORS:
            try:
                yield source()
            except StopIteration:
                return
            except WorkerError:
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def start() -> Callable[[], Any]:
        def samples() -> Iterator[Any]:
            for item, keys, _ in deliveries():
                keys = unpack_keys(keys)
                if work.batching:
                    for sample, trace.key in zip(item, keys):
                        yield sample
                else:
                    trace.key = keys[0] if len(keys) == 1 else keys
                    yield item

        items = shuffle_items(samples(), size, size, seed=seed)
        if work.batch_size is not None:
            items = Batched(work.batch_size, None, not work.drop_last).bound(halves=True).run(items)
        return work.collated(items).__next__

    next_batch = traced(start, trace, stats.add_losses)

    def deliver() -> Delivery:
        if not errors:
            with contextlib.suppress(StopIteration):
                return next_batch()
        raise errors.pop(0) if errors else StopIteration

    return deliver
