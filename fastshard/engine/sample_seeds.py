"""Seeds each sample by its position, for chunks whose size depends on where the shards are."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fastshard.order._shuffle import mix_seed
from fastshard.stages.handlers import Losses
from fastshard.stages.several import SeveralAtOnce
from fastshard.stages.stage import BuiltIn, is_ours
from fastshard.stages.trace import current_trace


class _Again(BuiltIn):
    """Follows a stage that may have read ahead, and so has left the generators seeded for a later sample."""

    def __init__(self, reseed: Callable[[int], None]) -> None:
        self.seeds: defaultdict[Any, deque[int]] = defaultdict(deque)  # by key, which two shards may share
        self._reseed = reseed

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        trace = current_trace()
        for sample in source:
            if type(trace.key) is str and (seeds := self.seeds.get(trace.key)):
                self._reseed(seeds.popleft())
            yield sample


class SampleSeeds:
    """`stages` take the place of those given. `losses` are the reader's."""

    def __init__(self, stages: Sequence[Any], losses: Losses, reseed: Callable[[int], None]) -> None:
        self.stages: list[Any] = []
        self._later: list[_Again] = []
        self._losses, self._reseed = losses, reseed
        for stage in stages:
            self.stages.append(stage)
            if isinstance(stage, SeveralAtOnce) or not is_ours(stage):
                self._later.append(_Again(reseed))
                self.stages.append(self._later[-1])

    def seeded(self, samples: Iterator[Any], first: int) -> Iterator[Any]:
        """`first` is a seed plus the position of the chunk."""
        losses, first = self._losses, first - self._losses.skipped
        for again in self._later:
            again.seeds.clear()
        for place, sample in enumerate(samples, first):
            self._reseed(seed := mix_seed(place + losses.skipped))
            for again in self._later:
                again.seeds[losses.trace.key].append(seed := mix_seed(seed))
            yield sample
