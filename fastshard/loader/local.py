"""An epoch in the training process itself. Each function returns what `next` calls for a delivery."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fastshard.errors import WorkerError, add_note, stray_stop
from fastshard.loader.dealing import batch_length
from fastshard.loader.mapstyle import index_arrays
from fastshard.loader.protocol import Delivery
from fastshard.loader.seeding import OwnGenerators, reseed
from fastshard.loader.stats import Stats, unpack_keys
from fastshard.loader.work import Work
from fastshard.order._shuffle import mix_seed
from fastshard.pipeline.batching import Batched
from fastshard.pipeline.flow import shuffle_items
from fastshard.pipeline.reading import Chunk
from fastshard.pipeline.trace import Trace, active_trace, count_samples

Next = Callable[[], Delivery]
_MAX_HELD_ERRORS = 100


def _name_sample(error: Exception, trace: Trace) -> None:
    if trace.key is not None and not any("at sample" in note for note in getattr(error, "__notes__", ())):
        add_note(error, f"Raised at sample {trace.key!r:.500}")


def sampled(work: Work, sampler: Any, indices: Iterator[Any]) -> Next:
    fetcher = work.map_fetcher(trace := Trace(work.fuse))
    fetch, batching = fetcher.fetch, work.batching
    if fetcher.gathers:
        indices = index_arrays(sampler) or indices

    def deliver() -> Delivery:
        index = next(indices)
        try:
            item = fetch(index)
        except StopIteration as error:
            raise stray_stop() from error
        except Exception as error:
            _name_sample(error, trace)
            raise
        return item, index if batching or type(index) is list else [index], batch_length(index, batching)

    return deliver


def traced(
    start: Callable[[Trace], Callable[[], Any]], fuse: bool, count: Callable[..., None], scope: Any = None
) -> Next:
    """Runs what `start` returns under a trace of its own, inside `scope`, and passes its losses to `count`."""
    trace = Trace(fuse)
    scope = scope or contextlib.nullcontext()
    token = active_trace.set(trace)
    try:
        fetch = start(trace)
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
            if trace.skipped or trace.repeated:
                count(*trace.take_counts())
        key = trace.key
        return (item, key, count_samples(key)) if type(key) is list else (item, [key], 1)

    return deliver


def whole(work: Work, stats: Stats) -> Next:
    return traced(work.whole_fetcher, work.fuse, stats.add_losses)


def planned(work: Work, seed: int, stats: Stats) -> Next:
    program = work.program()
    chunking = program.chunking()
    generators = OwnGenerators() if work.runs_user_code(program) else None

    def chunks() -> Iterator[Chunk]:
        dealt = [0]
        for number, chunk in enumerate(program.chunks(seed, lambda: chunking.size_after(dealt[0]))):
            dealt[0] += chunk.samples
            if generators is not None and generators.active:
                reseed(mix_seed(seed, number))
            yield chunk

    return traced(
        lambda _: work.converted(program.run_chunks(chunks(), seed)).__next__, work.fuse, stats.add_losses, generators
    )


def mixed(source: Next, size: int, seed: int, work: Work, stats: Stats) -> Next:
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

    def start(trace: Trace) -> Callable[[], Any]:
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
            items = Batched(work.batch_size, None, not work.drop_last).run(items)
        return work.collated(items).__next__

    next_batch = traced(start, work.fuse, stats.add_losses)

    def deliver() -> Delivery:
        if not errors:
            with contextlib.suppress(StopIteration):
                return next_batch()
        raise errors.pop(0) if errors else StopIteration

    return deliver
