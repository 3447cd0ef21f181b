"""Connects a pipeline's stages and runs them for one epoch."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from fastshard.errors import nothing_gets_through
from fastshard.order._shuffle import mix_seed
from fastshard.pipeline._loops import keyed, through_foreign
from fastshard.pipeline.batching import Batched, Keyed, Unbatched
from fastshard.pipeline.epochs import Epoch, worker_and_count
from fastshard.pipeline.flow import Cached, Detshuffle, Shuffle, Slice
from fastshard.pipeline.fusing import Fusion
from fastshard.pipeline.reading import DIRECT_CHUNK, Chunk
from fastshard.pipeline.schedule import Schedule, Task
from fastshard.pipeline.source import LOOSE_SAMPLES, ShardSource
from fastshard.pipeline.splitting import split_by_node, split_by_worker
from fastshard.pipeline.stage import PipelineStage, SampleStage, is_ours, name_of
from fastshard.pipeline.steps import Evened
from fastshard.pipeline.trace import count_samples, current_trace, keyed_by_loader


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


class Program(Schedule):
    def _samples(self, tasks: Iterable[Task]) -> Iterator[Any]:
        trace = current_trace()

        size = (self.batch_sizes() or [1])[0]

        def chunks() -> Iterator[Chunk]:
            read = 0
            for task in tasks:
                held = (read - trace.dropped) % size
                read += task.chunk.samples - task.delivered
                trace.halve_in, trace.to_discard = task.halve_in, task.delivered
                trace.mark = None if task.halve_in else (task.number, size - held)
                yield task.chunk
            trace.mark = None

        return self.source.samples(chunks())

    def _own_tasks(self, epoch: Epoch) -> Iterator[Task]:
        batch = (self.batch_sizes() or [1])[0]
        size = LOOSE_SAMPLES if self.source.streamed else DIRECT_CHUNK  # a chunk is spooled whole
        return self.tasks(epoch, lambda: -(-size // batch) * batch)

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
        if batcher is None and self.markable:
            batcher = stages.pop()
        items = self._connect(self._samples(tasks), stages, epoch.mixed)
        if self.markable:
            items = itertools.dropwhile(current_trace().discards, items)
        return self._finish(items, batcher)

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
        return Evened(items, steps, functools.partial(self.padding, epoch) if self.pads else None, not self.resizes)

    def padding(self, epoch: Epoch) -> Iterator[Any]:
        """Endless repeats from this lane's share, or from all the data if it has none."""
        trace, uncut = current_trace(), copy.copy(self)
        uncut.stages = [stage for stage in self.stages if not isinstance(stage, (Cached, Slice))]
        stages, batcher = uncut._prepared(None)
        for item in uncut._finish(uncut._one_pass(stages, epoch._replace(padding=True)), batcher):
            trace.repeated += count_samples(trace.key)
            yield item

    def _one_pass(self, stages: list[Any], epoch: Epoch) -> Iterator[Any]:
        if isinstance(self.source, ShardSource):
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
        if isinstance(source, ShardSource):
            buffer = sum(stage.bufsize for stage in self.hoisted)
            kind = "drawn with replacement" if source.resampled else "shuffled" if source.shardshuffle else "in order"
            reservoir = f", through a reservoir of {buffer} references" if buffer else ""
            lines.append(f"    shards {kind}, {source.open_shards(self.shuffled)} open at a time{reservoir}")
            lines += ["    compressed or remote, so read through a spool"] * source.streamed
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
