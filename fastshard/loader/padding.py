"""Equal steps on all ranks, with the padding marked, so that an evaluation counts each sample once."""

from __future__ import annotations

import contextlib
import copy
import itertools
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from fastshard.loader.indices import inner_sampler
from fastshard.loader.sharing import allow_split, base_of, may_end_unevenly
from fastshard.ranks.board import Board, group_board
from fastshard.ranks.equal_steps import UNCOUNTED, EqualSteps
from fastshard.ranks.peers import Channel


class Step(NamedTuple):
    """The first `real` of the batch's `rows` are not padding."""

    batch: Any
    real: int
    rows: int


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _first_length(batch: Any) -> int | None:
    if getattr(batch, "shape", None):
        return len(batch)
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else ()
    return next(filter(None, map(_first_length, parts)), None)


def _real_in(sampler: Any) -> int | None:
    """How many of this rank's indices come before those that a `DistributedSampler` repeats."""
    if type(sampler).__iter__ is not DistributedSampler.__iter__:
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def own_steps(loader: Any, done: int = 0) -> Iterator[Step]:
    """What the loader gives on this rank, after `done` batches."""
    base = base_of(loader)
    is_plain = loader is base or len(loader.pipeline) == 1
    left = _real_in(inner_sampler(base.checkpointer().sampler)) if is_plain else None
    if left is not None:
        left -= done * (base.batch_size or 1)
    for batch in loader:
        rows = len(loader.last_keys)
        if rows <= 1 and base.batch_sampler is None:  # the dataset may have made the batch by itself
            rows = _first_length(batch) or 1
        real = 0 if loader.stats.padded else rows
        if left is not None:
            samples = len(loader.last_keys)
            real, left = real if left >= samples else max(0, left), left - samples
        yield Step(batch, real, rows)


def evened(steps: Iterator[Step], board: Board) -> Iterator[Step]:
    """Repeats a batch for as long as another rank has one. Only the start is a collective call."""
    first = list(itertools.islice(steps, 1))
    starts = from_all_ranks((bool(first), secrets.token_hex(8)))
    having = [rank for rank, (has_batch, _) in enumerate(starts) if has_batch]
    if not having:
        return
    spare = copy.deepcopy(first) or [None]  # type: ignore[list-item]
    if len(having) < len(starts):
        dist.broadcast_object_list(spare, having[0])

    def padding() -> Iterator[Step]:
        return (copy.deepcopy(spare[0])._replace(real=0) for _ in itertools.count())

    channel = Channel(board, starts[0][1], "")
    with contextlib.closing(EqualSteps(itertools.chain(first, steps), UNCOUNTED, padding, channel)) as even:
        yield from even


def padded(loader: Any) -> Iterator[tuple[Any, int]]:
    """Yields `(batch, real)` equally often on all ranks, so that an evaluation can count each sample once.

    A batch's rows from `real` on are padding. All ranks must iterate.

    Args:
        loader: A fastshard `DataLoader` or `WebLoader`.

    Examples:
        >>> loader = fastshard.DataLoader(range(5), batch_size=2)
        >>> sum(len(batch[:real]) for batch, real in fastshard.padded(loader))
        5
    """
    dataset = base_of(loader).dataset
    allow_split(dataset)
    steps, board = own_steps(loader), group_board()
    if board is not None and (may_end_unevenly(dataset) or base_of(loader).checkpointer().work.plan is None):
        steps = evened(steps, board)
    return ((batch, real) for batch, real, _ in steps)
