"""A pipeline made ready for one epoch: what moves into the plan, and how the remaining stages are connected."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from fastshard.errors import nothing_gets_through
from fastshard.order._shuffle import mix_seed
from fastshard.order.references import LOOSE_SAMPLES
from fastshard.pipeline._loops import keyed, through_foreign
from fastshard.pipeline.batching import Batched, Keyed, Unbatched, Unlisted
from fastshard.pipeline.epochs import rank_and_world, worker_and_count
from fastshard.pipeline.flow import Cached, Detshuffle, Select, Shuffle, Slice
from fastshard.pipeline.fusing import Fusion
from fastshard.pipeline.reading import DIRECT_CHUNK, Chunk
from fastshard.pipeline.source import Order, ShardSource
from fastshard.pipeline.splitting import split_by_node, split_by_worker
from fastshard.pipeline.stage import PipelineStage, SampleStage, is_ours, name_of
from fastshard.pipeline.trace import current_trace, keyed_by_loader

# Stages that give the same samples whether or not they are restarted between passes over the data.
_STREAMING = (SampleStage, Select, Shuffle, Batched, Unbatched, Unlisted)
_REPLY_BATCHES = 4


class Chunking(NamedTuple):
    """How a plan is cut for workers, on the guess that no stage drops samples."""

    size: int | None  # samples in a chunk; None for loose chunks
    items: int  # the most that go in one reply
    owed: int | None  # samples that a worker needs to reach the dataset's limit

    def size_after(self, dealt: float) -> int | None:
        """The next chunk's size. It stops at the limit, because what a worker leaves unread is lost to the epoch."""
        if self.size is None or self.owed is None or dealt >= self.owed:
            return self.size
        return min(self.size, self.owed - int(dealt))


def invoke(stage: Any, *source: Any) -> Iterator[Any]:
    """Starts a stage; the first has no `source`."""
    if not source and isinstance(stage, (IterableDataset, DataLoader)):
        return iter(stage)
    if isinstance(stage, PipelineStage):
        return iter(stage.run(*source))
    if callable(stage):
        return iter(stage(*source))
    if not source and isinstance(stage, Iterable):
        return iter(stage)
    raise TypeError(f"{stage!r} is not a pipeline stage: expected a function from an iterator to an iterator")


class Program:
    """`passes` is None for endless repetition, `limit` caps the items, and `batcher` is the loader's own batching."""

    def __init__(self, pipeline: Sequence[Any], passes: int | None, limit: int | None, batcher: Batched | None) -> None:
        if not pipeline:
            raise ValueError("the pipeline has no stages")
        self.source, *stages = pipeline
        self.passes, self.limit, self.batcher = passes, limit, batcher
        self.shuffled = any(isinstance(stage, Shuffle) for stage in stages)
        self.hoisted: list[Shuffle] = []
        self.stages: list[Any] = []
        by_offset = hoisting = isinstance(self.source, ShardSource) and not self.source.streamed
        for stage in stages:
            if hoisting and type(stage) in (Shuffle, Detshuffle) and stage.rng is None:
                self.hoisted.append(stage)
            else:
                hoisting = hoisting and is_ours(stage) and isinstance(stage, SampleStage)
                self.stages.append(stage)
        streaming = all(is_ours(stage) and isinstance(stage, _STREAMING) for stage in self.stages)
        batches = any(isinstance(stage, Batched) for stage in self.stages)
        # One plan can then hold all the passes. A finite repeat ends each pass with its own short batch.
        self.continuous = by_offset and (
            passes == 1 or self.source.resampled or (streaming and (passes is None or not batches))
        )
        if any(isinstance(stage, Cached) or (isinstance(stage, Slice) and passes != 1) for stage in self.stages):
            self.continuous = False

    @property
    def plannable(self) -> bool:
        """Whether one plan in the training process can feed all workers."""
        return self.continuous and self.source.workersplitter is split_by_worker

    @property
    def all_stages(self) -> list[Any]:
        return self.stages if self.batcher is None else [*self.stages, self.batcher]

    @property
    def runs_user_code(self) -> bool:
        def is_pure(stage: Any) -> bool:
            if isinstance(stage, Batched):
                return stage.stacks or stage.collation_fn is None
            if isinstance(stage, SampleStage):
                return not stage.runs_user_code
            return isinstance(stage, (Unbatched, Unlisted, Slice))

        return not all(is_ours(stage) and is_pure(stage) for stage in self.all_stages)

    def chunking(self) -> Chunking:
        sizes: list[int] = []
        spans = []
        owed = self.limit
        for stage in self.all_stages:
            if isinstance(stage, Batched):
                sizes.append(stage.batchsize)
                spans.append(math.prod(sizes))
            elif isinstance(stage, (Unbatched, Unlisted)) and sizes:
                sizes.pop()
            if self.limit is not None and stage is not self.batcher:
                owed = self.limit * math.prod(sizes)
        if not spans:
            return Chunking(None if owed is None else LOOSE_SAMPLES // 2, LOOSE_SAMPLES, owed)
        size = math.lcm(*spans) if math.lcm(*spans) <= _REPLY_BATCHES * max(spans) else max(spans)
        most = _REPLY_BATCHES * (1 if sizes else LOOSE_SAMPLES)
        return Chunking(size, min(most, max(1, size // math.prod(sizes))), owed)

    def order(self, seed: int, passes: int | None) -> Order:
        seed = mix_seed(seed, *[stage.seed or 0 for stage in self.hoisted])
        return Order(seed, sum(stage.bufsize for stage in self.hoisted), self.shuffled, passes)

    def chunks(self, seed: int, next_size: Callable[[], int | None]) -> Iterator[Chunk]:
        return self.source.chunks(self.order(seed, self.passes), next_size)

    def _prepared(self, settle: Callable[[Keyed], Keyed] | None) -> tuple[list[Any], Batched | None]:
        stages = Fusion(self.all_stages).rewritten() if current_trace().fuse else list(self.all_stages)
        first = next((position for position, stage in enumerate(stages) if type(stage) is Batched), None)
        if settle is not None and first is not None:
            stages[first] = stages[first].bound(settle=settle)
        return (stages, None) if self.batcher is None else (stages[:-1], stages[-1])

    def _connect(self, items: Iterator[Any], stages: list[Any], seed: int) -> Iterator[Any]:
        for position, stage in enumerate(stages):
            later = [other for other in stages[position + 1 :] if other is not None]
            if stage is None:
                continue
            if type(stage) is Unbatched:
                held = not all(isinstance(other, (SampleStage, Batched)) for other in later)
                stage = Unbatched(held, position == 0 and getattr(self.source, "collate_fn", None) is default_collate)
            elif type(stage) is Detshuffle:
                stage = stage.seeded(seed)
            elif type(stage) is Shuffle:
                # A shuffle that comes before a split must be the same on all sides of it.
                rank = 0 if any(other is split_by_node for other in later) else rank_and_world()[0]
                worker = 0 if any(other is split_by_worker for other in later) else worker_and_count()[0]
                stage = stage.seeded(mix_seed(seed, position, rank, worker))
            if is_ours(stage):
                items = stage.run(items)
            else:
                items = through_foreign(functools.partial(invoke, stage), items, current_trace())
        return items

    def _finish(self, items: Iterator[Any], batcher: Batched | None) -> Iterator[Any]:
        if self.limit is not None:
            items = itertools.islice(items, self.limit)
        return items if batcher is None else batcher.run(items)

    def run_chunks(
        self, chunks: Iterable[Chunk], seed: int, settle: Callable[[Keyed], Keyed] | None = None
    ) -> Iterator[Any]:
        """Runs the stages of a continuous program over the given part of its plan."""
        stages, batcher = self._prepared(settle)
        return self._finish(self._connect(self.source.samples(chunks), stages, seed), batcher)

    def run(self, seed: int) -> Iterator[Any]:
        """Runs the whole program in this process."""
        if self.continuous:
            return self.run_chunks(self.chunks(seed, lambda: DIRECT_CHUNK), seed)
        stages, batcher = self._prepared(None)
        if self.passes == 1:
            return self._finish(self._one_pass(stages, seed), batcher)
        return self._finish(self._repeated(stages, seed), batcher)

    def _one_pass(self, stages: list[Any], seed: int) -> Iterator[Any]:
        if isinstance(self.source, ShardSource):
            items = self.source.one_pass(self.order(seed, 1))
        elif isinstance(self.source, DataLoader) and hasattr(self.source, "last_keys"):
            items = keyed_by_loader(self.source)
        elif getattr(self.source, "traces_keys", False):
            items = invoke(self.source)
        else:
            items = keyed(invoke(self.source), current_trace())
        return self._connect(items, stages, seed)

    def _repeated(self, stages: list[Any], seed: int) -> Iterator[Any]:
        trace = current_trace()
        for number in itertools.count() if self.passes is None else range(self.passes):
            skipped, empty = trace.skipped, True
            for item in self._one_pass(stages, mix_seed(seed, number)):
                empty = False
                yield item
            if empty and trace.skipped > skipped and self.passes is None:
                raise nothing_gets_through()
            if empty:
                return

    def describe(self, fuse: bool) -> list[str]:
        source = self.source
        lines = [name_of(source) if not isinstance(source, ShardSource) else repr(source)]
        if isinstance(source, ShardSource) and source.streamed:
            lines.append("    compressed or remote, so each worker reads whole shards, one after another")
        elif isinstance(source, ShardSource):
            order = self.order(0, 1)
            kind = "drawn with replacement" if source.resampled else "shuffled" if source.shardshuffle else "in order"
            reservoir = f", through a reservoir of {order.buffer} references" if order.buffer else ""
            lines.append(f"    shards {kind}, {source.open_shards(order)} open at a time{reservoir}")
        fusion = Fusion(self.all_stages) if fuse else None
        for position, stage in enumerate(self.all_stages):
            lines.append(repr(stage) if is_ours(stage) else name_of(stage))
            if type(stage) is Shuffle and self.continuous:
                lines.append("    holds whole samples in each worker; straight after WebDataset() it holds references")
            if fusion is not None:
                lines += [f"    {note}" for note in fusion.notes(position)]
        return lines
