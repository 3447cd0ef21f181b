"""A `DataLoader` with stages after it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastshard.loader import local
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.stats import Progress, Stats, unpack_keys
from fastshard.pipeline.fluent import FluidInterface
from fastshard.pipeline.pipeline import DataPipeline


class WebLoader(DataPipeline, FluidInterface):
    """Takes `DataLoader`'s arguments. Its stages run in the training process, on the items of all workers.

        WebLoader(dataset.batched(64), batch_size=None, num_workers=4).unbatched().shuffle(1000).batched(64)

    It is no `DataLoader` subclass, because libraries that rebuild those would drop the stages.
    """

    traces_keys = False  # it keeps a trace of its own

    def __init__(self, *args: Any, **kw: Any) -> None:
        super().__init__(DataLoader(*args, **kw))
        self._progress = Progress()

    @property
    def loader(self) -> DataLoader[Any]:
        return self.pipeline[0]

    @property
    def stats(self) -> Stats:
        """The loader's, counted before the stages, plus what those skip."""
        return self.loader.stats

    @property
    def last_keys(self) -> list[Any]:
        return unpack_keys(self._progress.keys)

    def explain(self) -> None:
        self.loader.explain()
        for line in self.program().describe(self.loader.fuse)[1:]:
            print(f"  then, in this process: {line}")

    def _source_length(self) -> int:
        return len(self.loader)

    def __len__(self) -> int:
        if self._declared_length is None and self.nsamples > 0 and self.program().passes is None:
            return self.nsamples
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        progress = self._progress = Progress()
        deliver = local.traced(
            lambda trace: self.iterator().__next__, self.loader.fuse, lambda *counts: self.stats.add_losses(*counts)
        )
        for item, progress.keys, _ in iter(deliver, None):
            yield item
