"""Keeps a loader's position in step with Lightning's training loop, and its evaluation free of repeats.

Lightning tells a loader neither that it has read ahead nor that an epoch is over, and leaves the saved state unloaded
after an end-of-epoch checkpoint. Both of its packages come here, so neither is imported.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, SequentialSampler

from fastshard.integrations.hooks import require_tested
from fastshard.loader.indices import inner_sampler
from fastshard.loader.padding import Step, evened, from_all_ranks, start_together
from fastshard.loader.sharing import LOADERS, base_of, changed, length_or_none, with_base, without_repeats
from fastshard.loader.state_format import before_last_batch, next_epoch
from fastshard.loader.webloader import WebLoader
from fastshard.order.shares import Share
from fastshard.ranks.board import Board, group_board
from fastshard.ranks.place import follow_trainer, has_group

Original = Callable[..., Any]
_SHARDING = "FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"
_fit_loops: weakref.WeakSet[Any] = weakref.WeakSet()
_uneven_trainers: weakref.WeakSet[Any] = weakref.WeakSet()
_in_padding = ContextVar("in_padding", default=False)


class _Padded:
    """Lightning cannot evaluate with a rank that has no batch. With `borrows`, such a rank is given another's.

    With a `board`, it goes on doing so while any rank has a batch. `length` is the least that it then has.
    """

    def __init__(self, loader: Any, borrows: bool, board: Board | None, length: int) -> None:
        self.loader, self._borrows, self._board, self._length = loader, borrows, board, length
        self.padding_from = math.inf  # the number of the first borrowed batch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return max(self._length, len(self.loader))

    def _at_least_one(self) -> Iterator[Step]:
        steps, spare, _ = start_together(self.loader)
        for step in steps:
            spare = None
            yield step
        yield from filter(None, [spare])

    def __iter__(self) -> Iterator[Any]:
        if not self._borrows:
            yield from self.loader
            return
        self.padding_from = math.inf
        for number, step in enumerate(evened(self.loader, self._board) if self._board else self._at_least_one()):
            if not step.real:
                self.padding_from = min(self.padding_from, number)
            yield step.batch


def _shards_the_model(strategy: Any) -> bool:
    """Then each step makes collective calls."""
    return any(kind.__name__ in _SHARDING for kind in type(strategy).__mro__)


def _unrepeated_batches(samples: int, size: int, rank: int, world: int) -> list[list[int]]:
    indices = list(range(rank, samples, world))
    batches = [indices[start : start + size] for start in range(0, len(indices), size)]
    if indices and Share(len(indices), samples // world, -(-samples // world)).halves_last(size):
        batches[-1:] = batches[-1][: size // 2], batches[-1][size // 2 :]
    return batches


def _for_validation(given: Any, processed: Any) -> Any:
    """Takes the repeats out of the `DistributedSampler` that Lightning has put in."""
    base = base_of(processed)
    sampler = base.sampler
    is_plain = type(base_of(given).sampler) is SequentialSampler and type(base.batch_sampler) is BatchSampler
    if not is_plain or type(sampler) is not DistributedSampler or base.drop_last or base.batch_size is None:
        return processed
    samples = len(base.dataset)  # type: ignore[arg-type]
    batches = _unrepeated_batches(samples, base.batch_size, sampler.rank, sampler.num_replicas)
    return changed(processed, batch_sampler=batches)


def process_loader(original: Original, trainer: Any, trainer_fn: Any, stage: Any, dataloader: Any) -> Any:
    if not isinstance(dataloader, LOADERS):
        return original(trainer, trainer_fn, stage, dataloader)
    _require_tested(original)
    _follow(trainer.distributed_sampler_kwargs)
    if isinstance(dataloader, WebLoader) and not isinstance(base_of(dataloader).dataset, IterableDataset):
        inner = original(trainer, trainer_fn, stage, base_of(dataloader))  # which may be given a sampler
        processed = dataloader if inner is base_of(dataloader) else with_base(dataloader, inner)
    else:
        processed = original(trainer, trainer_fn, stage, dataloader)
    if stage == "train":
        _fit_loops.add(trainer.fit_loop)
        return processed
    if trainer.world_size == 1 or not isinstance(processed, LOADERS):
        return processed
    _uneven_trainers.add(trainer)
    is_iterable = isinstance(base_of(processed).dataset, IterableDataset)
    processed = without_repeats(processed) if is_iterable else _for_validation(dataloader, processed)
    lengths = set(from_all_ranks(length_or_none(processed))) if has_group() else {0}
    board = group_board() if stage != "predict" and _shards_the_model(trainer.strategy) else None
    if board is not None and (len(lengths) > 1 or None in lengths):
        return _Padded(processed, True, board, max(filter(None, lengths), default=1))
    if all(lengths) or lengths == {0} or (stage == "predict" and 0 not in lengths):
        return processed
    return _Padded(processed, stage != "predict", None, 1)


def _follow(place: dict[str, int] | None) -> None:
    if place:
        follow_trainer(lambda: (place["rank"], place["num_replicas"]))


def set_up_for_fabric(original: Original, fabric: Any, *args: Any, **kw: Any) -> Any:
    _follow(getattr(fabric.strategy, "distributed_sampler_kwargs", None))
    return original(fabric, *args, **kw)


@contextlib.contextmanager
def _metrics_unchanged(module: Any) -> Iterator[None]:
    """Takes back what is added to the module's torchmetrics."""
    from torchmetrics import Metric

    metrics = [each for each in module.modules() if isinstance(each, Metric)]
    states = [copy.deepcopy(metric.metric_state) for metric in metrics]
    yield
    for metric, state in zip(metrics, states):
        for name, value in state.items():
            if isinstance(value, list):  # gathering needs the type and the other dimensions from every rank
                added = getattr(metric, name)[len(value) :]
                value += [rows[:0] if rows.ndim else rows[None][:0] for rows in added if isinstance(rows, Tensor)]
            setattr(metric, name, value)


def evaluation_step(original: Original, loop: Any, *args: Any, **kw: Any) -> Any:
    loaders = loop._combined_loader.flattened
    if not any(isinstance(loader, _Padded) for loader in loaders):
        return original(loop, *args, **kw)
    arguments = inspect.signature(original).bind(loop, *args, **kw).arguments
    loader = loaders[arguments["dataloader_idx"]]
    if not (isinstance(loader, _Padded) and arguments["batch_idx"] >= loader.padding_from):
        return original(loop, *args, **kw)
    token = _in_padding.set(True)
    try:
        with _metrics_unchanged(loop.trainer.lightning_module):
            return original(loop, *args, **kw)
    finally:
        _in_padding.reset(token)


def update_logged(original: Original, metric: Any, value: Any, batch_size: int) -> None:
    """What is logged for a borrowed batch counts in no mean or sum."""
    if _in_padding.get() and metric.is_tensor:
        value, batch_size = value * (not metric.meta.is_sum_reduction), 0
    original(metric, value, batch_size)


def compute_logged(original: Original, metric: Any) -> Any:
    """Lightning averages the ranks' counts of samples as integers, which rounds once they differ."""
    count = getattr(metric, "cumulated_batch_size", None)
    if count is None or not _uneven_trainers:
        return original(metric)
    metric.cumulated_batch_size = count.to(metric.value.dtype)
    try:
        return original(metric)
    finally:
        metric.cumulated_batch_size = count


def _require_tested(original: Original) -> None:
    require_tested(original.__globals__["__name__"].partition(".")[0])


def _loop_of(original: Original, combined: Any) -> Any:
    """The fit loop that trains on these loaders, if any of them is ours."""
    if any(isinstance(loader, LOADERS) for loader in combined.flattened):
        _require_tested(original)
    return next((loop for loop in _fit_loops if loop._combined_loader is combined), None)


def _reads_ahead(loop: Any) -> bool:
    from_iterator = type(loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"
    return loop.max_batches == math.inf and not from_iterator


def _stateful(combined: Any) -> list[Any]:
    return [each for each in combined.flattened if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]


def loader_states(original: Original, combined: Any) -> list[Any]:
    """Ours are those after the last batch that Lightning has trained on."""
    states = original(combined)
    if (loop := _loop_of(original, combined)) is None:
        return states
    for index, loader in enumerate(_stateful(combined)):
        if isinstance(loader, LOADERS) and loader.checkpointer().delivered:
            if _reads_ahead(loop):
                states[index] = before_last_batch(states[index])
            elif loop.epoch_loop.batch_progress.is_last_batch:
                states[index] = loader.checkpointer().state(between_epochs=True)
    return states


def _catch_up(loader: Any, index: int, loop: Any) -> None:
    loader.checkpointer().tracker.keep_peek()
    unloaded = loop._combined_loader_states_to_load
    if unloaded and loop.is_resuming:
        state, unloaded[index] = unloaded[index], None  # it must be taken only once
        if state is not None:
            loader.load_state_dict(next_epoch(state) if state["batches"] else state)
    elif _reads_ahead(loop) and loader.checkpointer().delivered == 1:
        # It read ahead into a new epoch, and then found that the resumed one had only its end left.
        loader.load_state_dict(before_last_batch(loader.checkpointer().state()))
    elif not loop.is_resuming and (state := loader.checkpointer().state(between_epochs=True))["epoch"] == 0:
        # With reload_dataloaders_every_n_epochs, a new loader would repeat the first epoch's order.
        for _ in range(loop.epoch_progress.current.processed):
            state = next_epoch(state)
        if state["epoch"]:
            loader.load_state_dict(state)


def _set_samplers_epoch(loader: Any) -> None:
    """Lightning finds no sampler in a `WebLoader`, and after a resume comes too late for workers that have begun."""
    checkpointer, sampler = loader.checkpointer(), inner_sampler(base_of(loader).checkpointer().sampler)
    is_due = isinstance(loader, WebLoader) or checkpointer.tracker.pending(checkpointer.counter) is not None
    if is_due and hasattr(sampler, "set_epoch"):
        sampler.set_epoch(checkpointer.counter.value)


def start_epoch(original: Original, combined: Any) -> Any:
    if (loop := _loop_of(original, combined)) is not None:
        for index, loader in enumerate(_stateful(combined)):
            if isinstance(loader, LOADERS):
                _catch_up(loader, index, loop)
                _set_samplers_epoch(loader)
    return original(combined)
