"""Equal steps on all ranks, with the padding marked, so that an evaluation counts each sample once."""

from __future__ import annotations

import contextlib
import copy
import itertools
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fastshard.loader.indices import inner_sampler
from fastshard.loader.sharing import (
    allow_split,
    base_of,
    is_wrapper,
    may_end_unevenly,
    real_indices,
    regroups,
    without_repeated_indices,
)
from fastshard.loader.transfer import moved
from fastshard.ranks.board import Board, group_board
from fastshard.ranks.equal_steps import UNCOUNTED, EqualSteps
from fastshard.ranks.peers import Channel
from fastshard.stages.chain import taken_out


class Step(NamedTuple):
    """The first `real` of the batch's `rows` are not padding."""

    batch: Any
    real: int
    rows: int


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _lengths(batch: Any) -> Iterator[int]:
    """Those of its tensors and arrays."""
    if getattr(batch, "shape", None):
        yield len(batch)
    elif isinstance(batch, (Mapping, list, tuple)):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _lengths(part)


def _rows(batch: Any, samples: int, is_collated: bool) -> int:
    if samples <= 1 and not is_collated:  # the dataset may have made the batch by itself
        return next(filter(None, _lengths(batch)), 1)
    if isinstance(batch, list) and len(batch) == samples:  # perhaps the samples themselves
        return samples
    # A collate_fn may make several rows of each sample.
    rows, *others = set(_lengths(batch)) or [samples]
    return rows if not others and rows > samples > 0 and rows % samples == 0 else samples


def own_steps(loader: Any, done: int = 0) -> Iterator[Step]:
    """What the loader gives on this rank, after `done` batches."""
    base = base_of(loader)
    left = None if regroups(loader) else real_indices(inner_sampler(base.checkpointer().sampler))
    if left is not None:
        left -= done * (base.batch_size or 1)
    for batch in loader:
        samples = len(loader.last_keys)
        rows = _rows(batch, samples, base.batch_sampler is not None)
        real = 0 if loader.stats.padded else rows
        if left is not None:
            real, left = real if left >= samples else max(0, left) * rows // samples, left - samples
        yield Step(batch, real, rows)


class Start(NamedTuple):
    """A rank's `steps`, and a `spare` to pad with, which is None if no rank has a batch. `name` is all ranks' own."""

    steps: Iterator[Step]
    spare: Step | None
    name: str


def start_together(loader: Any, done: int = 0) -> Start:
    """A collective call, in which a rank without a batch is given another's."""
    steps, device = own_steps(loader, done), base_of(loader)._target_device
    first = list(itertools.islice(steps, 1))
    spare: list[Any] = [copy.deepcopy(first[0]) if first else None]
    # NCCL works on the current device, which the program need not have set.
    with torch.cuda.device(device) if device is not None and device.type == "cuda" else contextlib.nullcontext():
        starts = from_all_ranks((bool(first), secrets.token_hex(8)))
        having = [rank for rank, (has_batch, _) in enumerate(starts) if has_batch]
        if 0 < len(having) < len(starts):
            spare = spare if device is None else moved(spare, "cpu")
            dist.broadcast_object_list(spare, having[0])
            spare = spare if device is None else moved(spare, device)
    steps = itertools.chain(taken_out(first), steps) if first else steps
    return Start(steps, spare[0] and spare[0]._replace(real=0), starts[0][1])


def evened(loader: Any, board: Board, done: int = 0) -> Iterator[Step]:
    """`own_steps`, then one batch again while another rank has one. Only the start is a collective call."""
    base = base_of(loader)
    tracker = base.checkpointer().tracker
    tracker.evens_inside = not is_wrapper(base.dataset)
    try:
        steps, spare, name = start_together(loader, done)
        if spare is None:
            return
        channel = Channel(board, name, "")
        even = EqualSteps(steps, UNCOUNTED, lambda: map(copy.deepcopy, itertools.repeat(spare)), channel)
        with contextlib.closing(even):
            yield from even
    finally:
        tracker.evens_inside = True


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
    loader, board = without_repeated_indices(loader) if regroups(loader) else loader, group_board()
    if board is not None and (may_end_unevenly(dataset) or base_of(loader).checkpointer().work.plan is None):
        steps = evened(loader, board)
    else:
        steps = own_steps(loader)
    return ((batch, real) for batch, real, _ in steps)
