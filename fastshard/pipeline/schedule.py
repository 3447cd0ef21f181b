"""What a pipeline's stages mean for its plan: what moves into it, and how it is cut, split and entered again."""

from __future__ import annotations

import copy
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fastshard.errors import redacted
from fastshard.order._shuffle import mix_seed
from fastshard.order.shares import Share
from fastshard.pipeline.batching import Batched, Unbatched, Unlisted
from fastshard.pipeline.epochs import Epoch, rank_and_world
from fastshard.pipeline.flow import Cached, Detshuffle, Select, Shuffle, Slice
from fastshard.pipeline.handlers import reraise_exception
from fastshard.pipeline.planner import Block, Planner, chunks_of
from fastshard.pipeline.reading import Chunk
from fastshard.pipeline.source import COUNTS_REMEDY, Lane, ShardSource
from fastshard.pipeline.splitting import split_by_worker, split_samples
from fastshard.pipeline.stage import SampleStage, is_ours
from fastshard.pipeline.steps import batchers, common_steps, keeps_partial
from fastshard.shards.spool import Spool

Self = TypeVar("Self", bound="Schedule")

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
    chunk: Chunk
    seed: int  # for its random draws
    number: int
    halve_in: int = 0  # which of its batches must become two
    delivered: int = 0  # samples of it that were in a batch before the state was saved


# Starts a plan, given the function that says how large each next chunk is.
Tasks = Callable[[Callable[[], int]], Iterator[Task]]


@dataclass
class Marks:
    """Where each worker's latest batch ended, so that an epoch in which samples were dropped can be entered again.

    Chunks go to the workers in turn, and each completes at most one batch. `ends[chunk % workers]` holds that chunk's
    number and how many of its samples the batch took. The epoch's closing batches have no mark, and are replayed.
    """

    ends: list[list[int]]
    batches: int

    @classmethod
    def after(cls, chunks: int, workers: int, size: int) -> Marks:
        """The marks after so many chunks with nothing dropped."""
        marks = cls([[worker, 0] for worker in range(workers)], chunks)
        for number in range(max(0, chunks - workers), chunks):
            marks.ends[number % workers] = [number, size]
        return marks

    def note(self, mark: tuple[int, int] | None) -> None:
        if mark is not None:
            self.ends[mark[0] % len(self.ends)] = list(mark)
            self.batches += 1

    def rest_of(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """The tasks from the earliest mark on, less what was delivered."""
        ends = copy.deepcopy(self.ends)

        def rest(task: Task) -> Task:
            number, delivered = ends[task.number % len(ends)]
            if task.number < number:
                return Task(Chunk(b"", {}), task.seed, task.number)
            return task._replace(delivered=delivered) if task.number == number else task

        return map(rest, tasks)


class Schedule:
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
        if isinstance(self.source, ShardSource) and self.source.epoch_size and (passes != 1 or limit is not None):
            raise ValueError("epoch_size sets the epoch's length, so it cannot be combined with with_epoch or repeat")
        self.hoisted: list[Shuffle] = []
        self.stages: list[Any] = []
        by_offset = hoisting = isinstance(self.source, ShardSource)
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
    def _mixes(self) -> bool:
        return hasattr(self.source, "items_for")

    def _place(self) -> tuple[int, int]:
        if isinstance(self.source, ShardSource):
            return self.source.lane(self.shuffled)[:2]
        return self.source.place() if self._mixes else rank_and_world()

    @property
    def rank(self) -> int:
        return self._place()[0]

    @property
    def world(self) -> int:
        return self._place()[1]

    @property
    def shares_plan(self) -> bool:
        """Whether ranks must agree on the seed and the epoch."""
        if not self._mixes:
            return self.splits
        return any(hasattr(part, "program") and part.program().splits for part in self.source.parts)

    @property
    def splits(self) -> bool:
        """Whether each rank reads its own run of one order."""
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
    def markable(self) -> bool:
        """Whether `Marks` can describe a position. Random draws for a whole batch could not be made again."""
        last = self.all_stages[-1] if self.all_stages else None
        plain = type(last) is Batched and (last.stacks or last.collation_fn is None)
        return plain and self.seekable and self.limit is None and len(self.batch_sizes()) == 1

    @property
    def may_drop(self) -> bool:
        handlers = [getattr(stage, "handler", reraise_exception) for stage in (self.source, *self.stages)]
        return any(isinstance(stage, Select) for stage in self.stages) or set(handlers) != {reraise_exception}

    @property
    def redealable(self) -> bool:
        """Whether what is left of an epoch can be dealt to another number of ranks."""
        source = self.source
        once = bool(source.epoch_size) or (self.passes == 1 and not source.resampled)
        return once and source.nodesplitter is split_samples and source.has_counts(by_reading=True)

    def batch_sizes(self) -> list[int]:
        return [stage.batchsize for stage in batchers(self.all_stages)]

    def identity(self) -> dict[str, Any]:
        """What, with the seed, fixes the order."""
        source = self.source
        identity = {"passes": self.passes, "with_epoch": self.limit}
        if self._mixes:
            return {**identity, **source.identity()}
        if not isinstance(source, ShardSource):
            names = [os.path.basename(redacted(url)) for url in getattr(source, "urls", ())]
            return {**identity, "source": type(source).__name__, "shards": zlib.crc32(ascii(names).encode())}
        return {
            **identity,
            "shard count": len(source.urls),
            **source.fingerprint,
            "nodesplitter": getattr(source.nodesplitter, "__name__", type(source.nodesplitter).__name__),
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
        if not isinstance(source, ShardSource) or self.passes is None or epoch.padding:
            return None
        if not (self.splits or (source.epoch_size and self.world > 1)):
            return None
        if self.limit is not None and self.pads:
            raise ValueError("on several ranks, repeat(nepochs, nbatches) may give unequal steps; use with_epoch(n)")
        if not (source.epoch_size or source.has_counts(by_reading=True)):
            if self.pads:
                raise ValueError(
                    f"the samples in {source!r} are not counted, so the ranks would run out at different steps. "
                    f"{COUNTS_REMEDY}; or pass epoch_size=N, call with_epoch(n), or pass split=True if they need not "
                    "keep step."
                )
            return None
        return None if self.limit is not None else self.planner(epoch).share()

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

    def after(self: Self, chunks: int, workers: int) -> Self:
        """The program for what follows `chunks` chunks."""
        program = copy.copy(self)
        if chunks and self.limit is not None:
            size, _, owed = self.chunking()
            program.limit = self.limit - chunks // workers * size * self.limit // (owed or 1)
        return program

    def tasks(
        self,
        epoch: Epoch,
        next_size: Callable[[], int],
        first: int = 0,
        elsewhere: Callable[[Epoch, int], Iterator[Block]] | None = None,
    ) -> Iterator[Task]:
        """The plan from chunk `first` on. `elsewhere` runs the planner in another process."""
        share, sizes = self.even_share(epoch), self.batch_sizes()
        end = share.samples if share and sizes and self.resizes and share.halves_last(sizes[0]) else None
        seed = mix_seed(epoch.mixed, self.rank, len(epoch.stints), epoch.padding)
        dealt = first * self.chunking().size if first else 0
        spool = Spool() if self.source.streamed and elsewhere is None else None
        blocks = self.planner(epoch).blocks(dealt, spool) if elsewhere is None else elsewhere(epoch, dealt)
        for number, chunk in enumerate(chunks_of(blocks, next_size, spool), first):
            dealt += chunk.samples
            yield Task(chunk, mix_seed(seed, number), number, chunk.samples // sizes[0] if dealt == end else 0)
