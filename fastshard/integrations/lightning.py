"""Keeps a loader's position in step with Lightning's training loop, without importing Lightning.

Lightning tells a loader neither that it has read ahead nor that an epoch is over, and leaves the saved state unloaded
after an end-of-epoch checkpoint. It has no hook for these, so the loop is found among the loader's callers.
"""

from __future__ import annotations

import math
import sys
from types import FrameType
from typing import Any

from fastshard.loader.state_format import before_last_batch, next_epoch

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


def _calling_loop(loader: object) -> Any:
    """The fit loop that is calling, if `loader` is one of its training loaders."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in _MODULES:
        frame = frame.f_back
    loop: Any = frame and frame.f_locals.get("self")
    combined = getattr(loop, "_combined_loader", None)
    return loop if combined is not None and any(each is loader for each in combined.flattened) else None


def _reads_ahead(loop: Any) -> bool:
    from_iterator = type(loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"
    return loop.max_batches == math.inf and not from_iterator


def state_for_caller(loader: Any) -> dict[str, Any]:
    """The loader's state; for Lightning, the one after the last batch that it has trained on."""
    loop = _calling_loop(loader)
    if loop is None or not loader.checkpointer().delivered:
        return loader.checkpointer().state()
    if _reads_ahead(loop):
        return before_last_batch(loader.checkpointer().state())
    return loader.checkpointer().state(between_epochs=loop.epoch_loop.batch_progress.is_last_batch)


def before_iteration(loader: Any) -> None:
    if (loop := _calling_loop(loader)) is None:
        return
    loader.checkpointer().tracker.keep_peek()
    loaders = loop._combined_loader.flattened
    unloaded = loop._combined_loader_states_to_load
    if unloaded and loop.is_resuming:
        index = [each for each in loaders if hasattr(each, "load_state_dict")].index(loader)
        state, unloaded[index] = unloaded[index], None  # a loader that is cycled must take it only once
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
