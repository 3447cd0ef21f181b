"""Keeps a loader's position in step with Lightning's training loop, and its evaluation free of repeats.

Lightning tells a loader neither that it has read ahead nor that an epoch is over, and leaves the saved state unloaded
after an end-of-epoch checkpoint. Both of its packages come here, so neither is imported.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, SequentialSampler

from fastshard.integrations.hooks import require_tested
from fastshard.loader.sharing import LOADERS, base_of, changed, without_repeats
from fastshard.loader.state_format import before_last_batch, next_epoch
from fastshard.order.shares import Share
from fastshard.ranks.place import follow_trainer

Original = Callable[..., Any]
_fit_loops: weakref.WeakSet[Any] = weakref.WeakSet()
_uneven_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


def _unrepeated_batches(samples: int, size: int, rank: int, world: int) -> list[list[int]]:
    indices = list(range(rank, samples, world))
    batches = [indices[start : start + size] for start in range(0, len(indices), size)]
    if Share(len(indices), samples // world, -(-samples // world)).halves_last(size):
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
    if samples < sampler.num_replicas:  # Lightning cannot have a rank without a batch
        return processed
    batches = _unrepeated_batches(samples, base.batch_size, sampler.rank, sampler.num_replicas)
    return changed(processed, batch_sampler=batches)


def process_loader(original: Original, trainer: Any, trainer_fn: Any, stage: Any, dataloader: Any) -> Any:
    if not isinstance(dataloader, LOADERS):
        return original(trainer, trainer_fn, stage, dataloader)
    _require_tested(original)
    if place := trainer.distributed_sampler_kwargs:
        follow_trainer(lambda: (place["rank"], place["num_replicas"]))
    processed = original(trainer, trainer_fn, stage, dataloader)
    if stage == "train":
        _fit_loops.add(trainer.fit_loop)
        return processed
    if trainer.world_size == 1 or not isinstance(processed, LOADERS):
        return processed
    _uneven_trainers.add(trainer)
    if isinstance(base_of(processed).dataset, IterableDataset):
        return without_repeats(processed)
    return _for_validation(dataloader, processed)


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


def start_epoch(original: Original, combined: Any) -> Any:
    if (loop := _loop_of(original, combined)) is not None:
        for index, loader in enumerate(_stateful(combined)):
            if isinstance(loader, LOADERS):
                _catch_up(loader, index, loop)
    return original(combined)
