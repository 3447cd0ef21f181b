"""`len()`: the steps of an epoch, where they are certain and cheap to know."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fastshard.plan.counting import first_unpredictable, items_after, skips
from fastshard.plan.order import Epoch
from fastshard.plan.plan import Plan
from fastshard.plan.shard_source import ShardSource
from fastshard.stages.stage import name_of


class NoLength(Exception):
    """Its text completes "there is no length, because"."""


def certain(items: int, stages: Sequence[Any]) -> int:
    if any(map(skips, stages)):
        raise NoLength("a handler may skip samples")
    if (count := items_after(items, stages)) is None:
        raise NoLength(f"stage {name_of(first_unpredictable(stages))} may change the number of items")
    return count


def _require_counts(plan: Plan, source: ShardSource) -> None:
    if source.resampled:
        raise NoLength("it is endless; epoch_size=N gives it a length")
    if source.streamed:
        try:
            counted = source.has_counts(by_reading=plan.splits)
        except OSError as error:  # list() asks, and leaves a failing server to the handler
            raise NoLength(f"its counts cannot be fetched ({error})") from error
        if not counted:
            raise NoLength("its shards are streams without an index; run 'fastshard index' once")
    elif not (plan.splits or source.is_quick_to_count()):
        raise NoLength("counting its samples would take a long scan; run 'fastshard index' once")


def length_of(plan: Plan, next_epoch: Callable[[], Epoch], workers: int, later: Sequence[Any] = ()) -> int:
    """Under a loader with so many `workers`, counting this process as one, or with 0 under none."""
    is_planned, by_loader = plan.why_opaque(workers) is None, plan.all_stages[len(plan.stages) :]
    if plan.is_short and workers:
        assert plan.limit is not None
        if is_planned:
            return certain(plan.limit * workers, [*by_loader, *later])
        return certain(workers * certain(plan.limit, by_loader), later)
    if plan.limit is not None or plan.passes is None:
        raise NoLength("it repeats, or its length depends on the number of workers")
    if not plan.is_ordered:
        raise NoLength("the number of its samples is not known")
    if plan.may_skip:
        raise NoLength("a handler may skip samples")
    certain(1, [*plan.all_stages, *later])
    lane, readers = plan.lane(), 1 if is_planned else max(1, workers)
    if isinstance(source := plan.source, ShardSource):
        if readers > 1 or (plan.shuffling.whole_shards and plan.splits):
            raise NoLength("the number of its samples is not known")
        if not source.epoch_size:
            _require_counts(plan, source)
    epoch, lengths = next_epoch(), []
    for own in (lane._replace(worker=worker, workers=readers) for worker in range(readers)) if workers else [lane]:
        own_later = later if readers == 1 else ()
        length, steps = plan.items_from(plan.order(epoch).size(own) or 0, own_later), plan.steps(epoch, own, own_later)
        if steps is not None and (steps.pads or steps.trims or plan.halved_batch(epoch, own, own_later)):
            length = steps.common
        lengths.append(length or 0)
    return certain(sum(lengths), () if readers == 1 else later)
