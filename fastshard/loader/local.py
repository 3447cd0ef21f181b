"""An epoch in the training process itself. Each function returns what `next` calls for a delivery."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fastshard.loader.dealing import batch_length
from fastshard.loader.mapstyle import index_arrays
from fastshard.loader.protocol import Delivery
from fastshard.loader.seeding import OwnGenerators, reseed
from fastshard.loader.stats import Stats, unpack_keys
from fastshard.loader.work import Work
from fastshard.order._shuffle import mix_seed
from fastshard.pipeline.batching import Batched
from fastshard.pipeline.flow import shuffle_items
from fastshard.pipeline.source import Chunk
from fastshard.pipeline.trace import Trace, active_trace, count_samples

Next = Callable[[], Delivery]


def sampled(work: Work, sampler: Any, indices: Iterator[Any]) -> Next:
    fetcher = work.map_fetcher(Trace(work.fuse))
    fetch, batching = fetcher.fetch, work.batching
    if fetcher.gathers:
        indices = index_arrays(sampler) or indices

    def deliver() -> Delivery:
        index = next(indices)
        try:
            item = fetch(index)
        except StopIteration as error:
            raise RuntimeError("the dataset raised StopIteration, which would end the epoch early") from error
        return item, index if batching or type(index) is list else [index], batch_length(index, batching)

    return deliver


def _traced(start: Callable[[Trace], Callable[[], Any]], fuse: bool, stats: Stats, scope: Any = None) -> Next:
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
        finally:
            active_trace.reset(token)
            if trace.skipped or trace.repeated:
                stats.add_losses(*trace.take_counts())
        key = trace.key
        return (item, key, count_samples(key)) if type(key) is list else (item, [key], 1)

    return deliver


def whole(work: Work, stats: Stats) -> Next:
    return _traced(work.whole_fetcher, work.fuse, stats)


def planned(work: Work, seed: int, stats: Stats) -> Next:
    program = work.program()
    seeded = program.runs_user_code

    def chunks() -> Iterator[Chunk]:
        for number, chunk in enumerate(program.chunks(seed, program.chunking()[0])):
            if seeded:
                reseed(mix_seed(seed, number))
            yield chunk

    def start(trace: Trace) -> Callable[[], Any]:
        return map(work.converter(), program.run_chunks(chunks(), seed)).__next__

    return _traced(start, work.fuse, stats, OwnGenerators() if seeded else None)


def mixed(source: Next, size: int, seed: int, work: Work, stats: Stats) -> Next:
    """Shuffles the uncollated samples that `source` delivers, and collates them as `work` says."""

    def start(trace: Trace) -> Callable[[], Any]:
        def samples() -> Iterator[Any]:
            for item, keys, _ in iter(source, None):
                keys = unpack_keys(keys)
                if work.batching:
                    for sample, trace.key in zip(item, keys):
                        yield sample
                else:
                    trace.key = keys[0] if len(keys) == 1 else keys
                    yield item

        items = shuffle_items(samples(), size, size, seed=seed)
        batcher: Batched | None = work.batcher()
        return map(work.converter(), items if batcher is None else batcher.run(items)).__next__

    return _traced(start, work.fuse, stats)
