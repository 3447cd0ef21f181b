"""Loads a few real samples for `explain`, and says where each step on their images ran and how long it took."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import TensorDataset

from fastshard.datasets.nested import nested_in
from fastshard.engine.seeding import reseed
from fastshard.engine.whole import Evening, run_whole
from fastshard.loader.work import Kind, Work
from fastshard.plan.order import Epoch
from fastshard.plan.shard_source import ShardSource
from fastshard.stages.fields import Decode
from fastshard.stages.stage import runs_user_code
from fastshard.stages.trace import Enclosure, current_trace
from fastshard.vision.fetch import Event, active_fetch

ITEMS = 4
PATIENCE = 60  # seconds


class _Trial(torch.utils.data.Dataset):
    """Its one item is the report. It runs in a worker, since loading may open files or use up a stream."""

    def __init__(self, dataset: Any, kind: Kind, has_plan: bool) -> None:
        self.source, self.kind, self.has_plan = dataset, kind, has_plan

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> list[str]:
        fetch, root = active_fetch.get(), Event("")
        assert fetch is not None
        # Epochs are counted in memory that is shared with the parent, so the nested datasets are told theirs.
        epochs = {found.epoch_counter.id: itertools.repeat(Epoch(0, 0)) for found in nested_in(self.source)}
        current_trace().enclosure = Enclosure(True, epochs)
        try:
            for fetch.event in Event("imports and compiling"), root:
                reseed(0)
                for _ in itertools.islice(self._items(), ITEMS):
                    pass
        except Exception as error:
            return [f"loading a sample failed: {error!r}"]
        lines = list(_lines(root.parts, 1))
        if not any(line.lstrip().startswith(("kernel:", "Pillow")) for line in lines):
            return []
        return ["what happened to the first images, in microseconds a call:", *lines]

    def _items(self) -> Iterator[Any]:
        source = self.source
        if self.has_plan:
            return run_whole(source.plan(), Epoch(0, 0), Evening.NOBODY)
        return (source[index] for index in range(len(source))) if self.kind is Kind.SAMPLED else iter(source)


def _lines(events: list[Event], depth: int) -> Iterator[str]:
    by_label: dict[str, list[Event]] = {}
    for event in events:
        by_label.setdefault(event.label, []).append(event)
    for label, alike in by_label.items():
        mean = 1e6 * sum(event.seconds for event in alike) / len(alike)
        yield f"{'    ' * depth}{label}: {mean:,.0f} ({len(alike)} {'call' if len(alike) == 1 else 'calls'})"
        yield from _lines([part for event in alike for part in event.parts], depth + 1)


def _may_have_images(work: Work) -> bool:
    if work.plan is None or not isinstance(work.plan.source, ShardSource):
        return type(work.dataset) is not TensorDataset
    stages = work.plan.stages
    return runs_user_code(stages) or any(isinstance(stage, Decode) and stage.shown for stage in stages)


def _can_be_read_twice(work: Work) -> bool:
    """Another process would still take items from a queue, or move an open file's position."""
    if work.plan is not None and isinstance(work.plan.source, ShardSource):
        return "-" not in work.plan.source.urls
    return work.kind is Kind.SAMPLED or bool(work.nested) or (work.plan is not None and work.plan.is_ordered)


def report(make_loader: Callable[..., Any], work: Work, context: Any) -> list[str]:
    """`make_loader` is `DataLoader`, and `context` its `multiprocessing_context`."""
    if not _may_have_images(work):
        return []
    if not _can_be_read_twice(work):
        return ["no samples were tried, since reading this dataset may use them up"]
    trial = _Trial(work.dataset, work.kind, work.plan is not None)
    options = {"multiprocessing_context": context, "timeout": PATIENCE, "generator": torch.Generator()}
    try:
        (lines,) = make_loader(trial, batch_size=None, num_workers=1, **options)
    except Exception as error:
        return [f"loading a sample failed: {error!r}"]
    return lines
