"""Stages that deal shards to ranks and workers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from fastshard.ranks.place import rank_and_world, worker_and_count


def split_by_node(src: Iterable[Any], group: Any = None) -> Iterator[Any]:
    """A stage that keeps every n-th item, where n is the number of ranks.

    Args:
        src: The items, usually shards.
        group: The process group to split over, if not the default one.
    """
    rank, world_size = rank_and_world(group)
    yield from itertools.islice(src, rank, None, world_size)


def split_by_worker(src: Iterable[Any]) -> Iterator[Any]:
    """A stage that keeps every n-th item, where n is the number of workers. Without it each worker reads all shards.

    Args:
        src: The items, usually shards.
    """
    worker, workers = worker_and_count()
    yield from itertools.islice(src, worker, None, workers)


def split_samples(src: Iterable[Any]) -> Iterable[Any]:
    """Stands for `WebDataset`'s own split, which deals samples and not shards to the ranks."""
    return src


def single_node_only(src: Iterable[Any], group: Any = None) -> Iterator[Any]:
    """A stage that raises on several ranks, which would otherwise all read the same samples.

    Args:
        src: The items, usually shards.
        group: The process group to look at, if not the default one.
    """
    if rank_and_world(group)[1] > 1:
        raise ValueError(
            "on several ranks, pass nodesplitter=fastshard.split_by_node to give each its own shards, "
            "or nodesplitter=None to give each all of them"
        )
    yield from src
