"""A pipeline made ready for one epoch: what moves into the plan, and how the remaining stages are connected."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from fastshard.errors import nothing_gets_through, redacted
from fastshard.order._shuffle import mix_seed
from fastshard.order.shares import Share
from fastshard.pipeline._loops import keyed, through_foreign
from fastshard.pipeline.batching import Batched, Keyed, Unbatched, Unlisted
from fastshard.pipeline.epochs import Epoch, rank_and_world, worker_and_count
from fastshard.pipeline.flow import Cached, Detshuffle, Select, Shuffle, Slice
from fastshard.pipeline.fusing import Fusion
from fastshard.pipeline.handlers import reraise_exception
from fastshard.pipeline.planner import Planner
from fastshard.pipeline.reading import DIRECT_CHUNK, Chunk
from fastshard.pipeline.source import Lane, ShardSource
from fastshard.pipeline.splitting import split_by_node, split_by_worker, split_samples
from fastshard.pipeline.stage import PipelineStage, SampleStage, is_ours, name_of
from fastshard.pipeline.steps import Evened, batchers, common_steps, keeps_partial
from fastshard.pipeline.trace import count_samples, current_trace, keyed_by_loader

# Stages that give the same samples whether or not they are restarted between passes over the data.
_STREAMING = (SampleStage, Select, Shuffle, Batched, Unbatched, Unlisted)
_REPLY_BATCHES, _REPLY_SAMPLES = 4, 256


class Chunking(NamedTuple):
    """How a plan is cut for workers, on the guess that no stage drops samples."""

    size: int  # samples in a chunk
    items: int  # the most that go in one reply
    owed: int | None  # samples that a worker needs to reach the dataset's limit

    def size_after(self, dealt: float) -> int:
        """The next chunk's size. It stops at the limit, because what a worker leaves unread is lost to the epoch."""
        return self.size if self.owed is None or dealt >= self.owed else min(self.size, self.owed - int(dealt))


class Task(NamedTuple):
    """A chunk, the seed for its random draws, and which of its batches is to be halved, if any."""

    chunk: Chunk
    seed: int
    halve_in: int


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

    def __init__(
        self,
        pipeline: Sequence[Any],
        passes: int | None,
        limit: int | None,
        batcher: Batched | None,
        seed_is_chosen: bool,
    ) -> None:
        if not pipeline:
            raise ValueError("the pipeline has no stages")
        self.source, *stages = pipeline
        self.passes, self.limit, self.batcher = passes, limit, batcher
        self.shuffled = any(isinstance(stage, Shuffle) for stage in stages)
        self.seed_is_chosen = seed_is_chosen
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
        if any(isinstance(stage, (Cached, Slice)) for stage in self.stages):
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
                return type(stage) is Batched and (stage.stacks or stage.collation_fn is None)
            if isinstance(stage, SampleStage):
                return not stage.runs_user_code
            return isinstance(stage, (Unbatched, Unlisted, Slice))

        return not all(is_ours(stage) and is_pure(stage) for stage in self.all_stages)

    @property
    def rank(self) -> int:
        return self.source.lane(self.shuffled).rank if isinstance(self.source, ShardSource) else rank_and_world()[0]

    @property
    def world(self) -> int:
        return self.source.lane(self.shuffled).world if isinstance(self.source, ShardSource) else rank_and_world()[1]

    @property
    def splits(self) -> bool:
        """Whether the ranks share one plan."""
        source = self.source
        shares = isinstance(source, ShardSource) and source.nodesplitter is split_samples and not source.resampled
        return shares and self.world > 1

    @property
    def resizes(self) -> bool:
        return keeps_partial(self.all_stages)

    @property
    def pads(self) -> bool:
        return self.source.split is not True

    @property
    def seekable(self) -> bool:
        """Whether each chunk gives its own items, as long as no sample is dropped."""
        return all(is_ours(s) and (isinstance(s, (SampleStage, Select)) or type(s) is Batched) for s in self.all_stages)

    @property
    def may_drop(self) -> bool:
        handlers = [getattr(stage, "handler", reraise_exception) for stage in (self.source, *self.stages)]
        return any(isinstance(stage, Select) for stage in self.stages) or set(handlers) != {reraise_exception}

    @property
    def redealable(self) -> bool:
        """Whether what is left of an epoch can be dealt to another number of ranks."""
        source = self.source
        once = bool(source.epoch_size) or (self.passes == 1 and not source.resampled)
        return once and source.nodesplitter is split_samples

    def batch_sizes(self) -> list[int]:
        return [stage.batchsize for stage in batchers(self.all_stages)]

    def identity(self) -> dict[str, Any]:
        """What, with the seed, fixes the order."""
        source = self.source
        identity = {"passes": self.passes, "with_epoch": self.limit}
        if not isinstance(source, ShardSource):
            names = [os.path.basename(redacted(url)) for url in getattr(source, "urls", ())]
            return {**identity, "source": type(source).__name__, "shards": zlib.crc32(ascii(names).encode())}
        return {
            **identity,
            "shard count": len(source.urls),
            "shards": source.fingerprint,
            "shardshuffle": source.shardshuffle,
            "resampled": source.resampled,
            "epoch_size": source.epoch_size,
            "interleave": source.open_shards(self.shuffled),
            "shuffle": [[stage.bufsize, stage.seed] for stage in self.hoisted],
        }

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
            return Chunking(self.source.loose_chunk, self.source.loose_chunk, owed)
        size = math.lcm(*spans) if math.lcm(*spans) <= _REPLY_BATCHES * max(spans) else max(spans)
        return Chunking(size, min(_REPLY_BATCHES if sizes else _REPLY_SAMPLES, max(1, size // math.prod(sizes))), owed)

    def _reading_lane(self) -> Lane:
        """With a chosen seed and no splitter, readers get one order, which a later stage of the user's may split."""
        source = self.source
        lane = source.lane(self.shuffled)
        if self.seed_is_chosen and not source.resampled:
            lane = lane._replace(
                rank=lane.rank if source.nodesplitter else 0, worker=lane.worker if source.workersplitter else 0
            )
        return lane

    def planner(self, epoch: Epoch) -> Planner:
        epoch = epoch._replace(seed=mix_seed(epoch.seed, *[stage.seed or 0 for stage in self.hoisted]))
        buffer = sum(stage.bufsize for stage in self.hoisted)
        return Planner(
            self.source, epoch, self._reading_lane(), self.shuffled, buffer, self.passes if self.continuous else 1
        )

    def even_share(self, epoch: Epoch) -> Share | None:
        """This lane's share, if its steps must be made equal to those of other ranks."""
        source = self.source
        if not isinstance(source, ShardSource) or self.limit is not None or self.passes is None or epoch.padding:
            return None
        if not (self.splits or (source.epoch_size and self.world > 1)):
            return None
        if source.streamed and not source.epoch_size and self.pads:
            raise ValueError(
                "compressed and remote shards cannot be cut into equal runs, so the ranks would run out at different "
                "steps. Pass epoch_size=N, call with_epoch(n), or pass split=True if they need not keep step."
            )
        if source.streamed or any(isinstance(stage, Slice) for stage in self.stages):
            return None
        return self.planner(epoch).share()

    def common_steps(self, epoch: Epoch) -> int | None:
        share = self.even_share(epoch)
        if share is None or not (self.pads or not self.resizes):
            return None
        return common_steps(share, self.all_stages) * (1 if self.continuous else self.passes or 1)

    def seek(self, epoch: Epoch, items: int, workers: int) -> tuple[int, int]:
        """The whole chunks that the first `items` can be skipped as, and the items in them. The rest is replayed."""
        chunking = self.chunking()
        chunks = items // chunking.items
        if chunking.owed is not None:
            chunks = min(chunks // workers, (chunking.owed - 1) // chunking.size) * workers
        elif (share := self.even_share(epoch)) is not None:
            chunks = min(chunks, max(0, share.samples - 1) // chunking.size)
        return chunks, chunks * chunking.items

    def after(self, chunks: int, workers: int) -> Program:
        """The program for what follows `chunks` chunks."""
        program = copy.copy(self)
        if chunks and self.limit is not None:
            size, _, owed = self.chunking()
            program.limit = self.limit - chunks // workers * size * self.limit // (owed or 1)
        return program

    def tasks(self, epoch: Epoch, next_size: Callable[[], int], first: int = 0) -> Iterator[Task]:
        share, sizes = self.even_share(epoch), self.batch_sizes()
        end = share.samples if share and sizes and self.resizes and share.halves_last(sizes[0]) else None
        seed = mix_seed(epoch.mixed, self.rank, len(epoch.stints), epoch.padding)
        dealt = first * self.chunking().size if first else 0
        for number, chunk in enumerate(self.planner(epoch).chunks(next_size, dealt), first):
            dealt += chunk.samples
            yield Task(chunk, mix_seed(seed, number), chunk.samples // sizes[0] if dealt == end else 0)

    def _samples(self, tasks: Iterable[Task]) -> Iterator[Any]:
        trace = current_trace()

        def chunks() -> Iterator[Chunk]:
            for chunk, _, trace.halve_in in tasks:
                yield chunk

        return self.source.samples(chunks())

    def _own_tasks(self, epoch: Epoch) -> Iterator[Task]:
        batch = (self.batch_sizes() or [1])[0]
        return self.tasks(epoch, lambda: -(-DIRECT_CHUNK // batch) * batch)

    def _prepared(self, settle: Callable[[Keyed], Keyed] | None) -> tuple[list[Any], Batched | None]:
        stages = Fusion(self.all_stages).rewritten() if current_trace().fuse else list(self.all_stages)
        first = next((position for position, stage in enumerate(stages) if type(stage) is Batched), None)
        if first is not None:
            stages[first] = stages[first].bound(settle=settle, halves=True)
        return (stages, None) if self.batcher is None else (stages[:-1], stages[-1])

    def _connect(self, items: Iterator[Any], stages: list[Any], seed: int) -> Iterator[Any]:
        transposed = getattr(self.source, "collate_fn", None) is default_collate
        for position, stage in enumerate(stages):
            later = [other for other in stages[position + 1 :] if other is not None]
            if stage is None:
                continue
            if isinstance(stage, Batched):
                transposed = stage.collation_fn is default_collate
            elif type(stage) is Unbatched:
                stage = Unbatched(not all(isinstance(other, (SampleStage, Batched)) for other in later), transposed)
                transposed = False
            elif type(stage) in (Shuffle, Detshuffle) and stage.seed is not None:
                stage = stage.seeded(seed)
            elif type(stage) is Shuffle:
                # A shuffle that comes before a split must be the same on all sides of it.
                rank = 0 if any(other is split_by_node for other in later) else self.rank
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

    def run_tasks(
        self, tasks: Iterable[Task], epoch: Epoch, settle: Callable[[Keyed], Keyed] | None = None
    ) -> Iterator[Any]:
        """Runs the stages over the given part of the plan."""
        stages, batcher = self._prepared(settle)
        return self._finish(self._connect(self._samples(tasks), stages, epoch.mixed), batcher)

    def run(self, epoch: Epoch) -> Iterator[Any]:
        """Runs the whole program in this process."""
        if (trace := current_trace()).epoch is None:
            trace.passes = 0  # without our loader, all of a thread's iterations share one trace
        steps = self.common_steps(epoch)
        if self.continuous:
            items = self.run_tasks(self._own_tasks(epoch), epoch)
        else:
            stages, batcher = self._prepared(None)
            items = self._finish(
                self._one_pass(stages, epoch) if self.passes == 1 else self._repeated(stages, epoch), batcher
            )
        if steps is None:
            return items
        return Evened(items, steps, functools.partial(self._padding, epoch) if self.pads else None, not self.resizes)

    def _padding(self, epoch: Epoch) -> Iterator[Any]:
        trace, epoch = current_trace(), epoch._replace(padding=True)
        for item in self.run_tasks(self._own_tasks(epoch), epoch):
            trace.repeated += count_samples(trace.key)
            yield item

    def _one_pass(self, stages: list[Any], epoch: Epoch) -> Iterator[Any]:
        if isinstance(self.source, ShardSource) and self.source.streamed:
            items = self.source.stream(epoch.mixed, self._reading_lane())
        elif isinstance(self.source, ShardSource):
            items = self._samples(self._own_tasks(epoch))
        elif isinstance(self.source, DataLoader) and hasattr(self.source, "last_keys"):
            items = keyed_by_loader(self.source)
        elif getattr(self.source, "traces_keys", False):
            items = invoke(self.source)
        else:
            items = keyed(invoke(self.source), current_trace())
        return self._connect(items, stages, epoch.mixed)

    def _repeated(self, stages: list[Any], epoch: Epoch) -> Iterator[Any]:
        trace = current_trace()
        for number in itertools.count() if self.passes is None else range(self.passes):
            skipped, empty = trace.skipped, True
            for item in self._one_pass(stages, epoch._replace(seed=mix_seed(epoch.seed, number))):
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
            buffer = sum(stage.bufsize for stage in self.hoisted)
            kind = "drawn with replacement" if source.resampled else "shuffled" if source.shardshuffle else "in order"
            reservoir = f", through a reservoir of {buffer} references" if buffer else ""
            lines.append(f"    shards {kind}, {source.open_shards(self.shuffled)} open at a time{reservoir}")
        if self.splits:
            lines.append(f"    this is rank {self.rank} of {self.world}")
        fusion = Fusion(self.all_stages) if fuse else None
        for position, stage in enumerate(self.all_stages):
            lines.append(repr(stage) if is_ours(stage) else name_of(stage))
            if type(stage) is Shuffle and self.continuous:
                lines.append("    holds whole samples in each worker; straight after WebDataset() it holds references")
            if fusion is not None:
                lines += [f"    {note}" for note in fusion.notes(position)]
        return lines
