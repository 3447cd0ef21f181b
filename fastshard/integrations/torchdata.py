"""Adds our datasets' seeds and epochs to the state of torchdata's `StatefulDataLoader`, which replays from there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from fastshard.datasets.nested import Counted, nested_in
from fastshard.integrations.hooks import require_tested

Original = Callable[..., Any]
_KEY = "fastshard_epochs"


def _datasets(loader: Any) -> list[Counted]:
    datasets = nested_in(loader.dataset) if isinstance(loader.dataset, IterableDataset) else []
    if datasets:
        require_tested("torchdata")
    return datasets


def _note_epochs(loader: Any) -> None:
    epochs = [dataset.numbered_epoch(dataset.epoch_counter.value) for dataset in _datasets(loader)]
    loader._fastshard_epochs = tuple((epoch.seed, epoch.number) for epoch in epochs)


def start_iterator(original: Original, loader: Any) -> Any:
    _note_epochs(loader)
    return original(loader)


def restart_iterator(original: Original, iterator: Any, loader: Any, first_iter: bool = False, **kw: Any) -> Any:
    if not first_iter:
        _note_epochs(loader)
    return original(iterator, loader, first_iter, **kw)


def save_epochs(original: Original, loader: Any) -> Any:
    state = original(loader)
    return {**state, _KEY: loader._fastshard_epochs} if _datasets(loader) else state


def load_epochs(original: Original, loader: Any, state_dict: Any) -> None:
    epochs = state_dict.get(_KEY, ())
    has_ended = bool(epochs and state_dict.get("_iterator_finished"))
    for dataset, (seed, number) in zip(_datasets(loader), epochs):
        if dataset.chosen_seed() not in (None, seed):
            raise ValueError(f"the state was saved with seed {seed}, and the dataset has {dataset.chosen_seed()}")
        dataset.default_seed.restore(seed)
        dataset.epoch_counter.set(number + has_ended)
    if has_ended and not hasattr(loader.dataset, "load_state_dict"):
        state_dict = {}  # or it would load the whole epoch again, only to start the next
    original(loader, {key: value for key, value in state_dict.items() if key != _KEY})
