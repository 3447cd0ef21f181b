"""fastshard's loaders under accelerate, whose own `prepare` and `skip_first_batches` would replace them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DistributedSampler

from fastshard.integrations.guards import NotForAccelerate
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.indices import inner_sampler
from fastshard.loader.state_format import after_batches, before_last_batch
from fastshard.loader.webloader import WebLoader
from fastshard.loader.work import Kind

__all__ = ["PreparedLoader", "prepare", "skip_first_batches"]

_END = object()


def _base(loader: DataLoader[Any] | WebLoader) -> DataLoader[Any]:
    if not isinstance(loader, (DataLoader, WebLoader)):
        raise TypeError(f"expected a fastshard.DataLoader or WebLoader, got {type(loader)}")
    return loader.pipeline[0] if isinstance(loader, WebLoader) else loader


class PreparedLoader:
    """Delivers `loader`'s batches on the accelerator's device.

    It reads one batch ahead, because `accelerator.accumulate` must know an epoch's last batch to step on it.
    """

    dataset = NotForAccelerate()
    remainder = 0  # the padding for gather_for_metrics to cut off

    def __init__(self, accelerator: Accelerator, loader: DataLoader[Any] | WebLoader) -> None:
        base = _base(loader)
        if accelerator.split_batches or accelerator.dispatch_batches:
            raise ValueError("each rank loads its own batches, so split_batches and dispatch_batches must be off")
        self._sampler = inner_sampler(base.checkpointer().sampler)
        unsplit = (
            type(self._sampler).__module__ == "torch.utils.data.sampler"
            and base.checkpointer().work.kind is Kind.SAMPLED
        )
        if unsplit and accelerator.num_processes > 1:
            raise ValueError(
                f"every rank would read all samples with a {type(self._sampler).__name__}; "
                "give the loader sampler=DistributedSampler(dataset)"
            )
        self.loader, self.dataset = loader, base.dataset
        self.end_of_dataloader = False
        self._accelerator = accelerator

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        if isinstance(self._sampler, DistributedSampler):
            self._sampler.set_epoch(self.loader.checkpointer().state(between_epochs=True)["epoch"])
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)
        try:
            batches = iter(self.loader)
            upcoming = next(batches, _END)
            while upcoming is not _END:
                batch, upcoming = upcoming, next(batches, _END)
                self.end_of_dataloader = upcoming is _END
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. After an epoch's last batch, that is the next one's start."""
        state = self.loader.state_dict()
        return before_last_batch(state) if self.loader.checkpointer().delivered else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)


def prepare(accelerator: Accelerator, loader: DataLoader[Any] | WebLoader) -> PreparedLoader:
    """Replaces `accelerator.prepare(loader)`. `save_state` and `load_state` then include the loader's position."""
    prepared = PreparedLoader(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    return prepared


def skip_first_batches(loader: Any, num_batches: int = 0) -> Any:
    """Makes the next iteration of `loader`, prepared or not, start at that batch of its epoch. Returns `loader`."""
    if num_batches < 0:
        raise ValueError(f"num_batches must not be negative, but is {num_batches}")
    inner = loader.loader if isinstance(loader, PreparedLoader) else loader
    _base(inner)
    state = inner.checkpointer().state(between_epochs=True)
    if state["batches"] == num_batches:  # load_state has put it there already
        return loader
    if state["batches"]:
        raise ValueError(f"the loaded state is at batch {state['batches']}, not {num_batches}; it needs no skipping")
    inner.load_state_dict(after_batches(state, num_batches))
    return loader
