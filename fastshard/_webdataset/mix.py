"""The names of `webdataset.mix`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastshard._webdataset import lend_names
from fastshard.datasets.combining import RandomMix, RoundRobin
from fastshard.datasets.mixing import mix

__all__ = [
    "RandomMix",
    "RoundRobin",
    "mix",
    "random_samples",
    "round_robin_longest",
    "round_robin_shortest",
]


def random_samples(
    sources: Sequence[Iterable[Any]], probs: Sequence[float] | None = None, longest: bool = False
) -> Iterator[Any]:
    return iter(RandomMix(sources, probs, longest))


def round_robin_shortest(*sources: Iterable[Any]) -> Iterator[Any]:
    return iter(RoundRobin(sources))


def round_robin_longest(*sources: Iterable[Any]) -> Iterator[Any]:
    return iter(RoundRobin(sources, longest=True))


lend_names(mix, __name__)
