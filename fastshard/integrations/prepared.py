"""What accelerate's `prepare` makes of our loaders."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.data
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from accelerate.state import GradientState
from accelerate.utils import send_to_device, synchronize_rng_states

from fastshard.loader.indices import inner_sampler
from fastshard.loader.padding import Step, evened, from_all_ranks, own_steps
from fastshard.loader.sharing import base_of
from fastshard.loader.state_format import after_batches
from fastshard.ranks.board import group_board


def skip_in(loader: Any, num_batches: int) -> None:
    state = loader.checkpointer().state(between_epochs=True)
    if state["batches"] == num_batches:  # load_state has put it there already
        return
    if state["batches"]:
        raise ValueError(f"the loaded state is at batch {state['batches']}, not {num_batches}; it needs no skipping")
    loader.load_state_dict(after_batches(state, num_batches))


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


class Prepared:
    """`loader` is ours, and lends its attributes. `skipping` holds for the next iteration."""

    _is_accelerate_prepared = True
    use_stateful_dataloader = False  # or all ranks would write their states to one file
    skipping: int | None = None
    counts_epochs = False  # for a trainer whose own count is wrong after a resume
    loader: Any

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader if hasattr(self.loader, name) else base_of(self.loader), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """As with accelerate's own wrappers: its DeepSpeed code and many programs test for torch's class."""
        return torch.utils.data.DataLoader


class PreparedLoader(Prepared):
    """Delivers this rank's batches on `device`, and knows the padding in the latest, `step`.

    It reads one batch ahead, because `accelerator.accumulate` must know an epoch's last batch to step on it.
    `shard` is the loader of torch's that accelerate made, if it is accelerate that splits the data.
    """

    remainder = 0  # for accelerate's own gather_for_metrics to cut off
    end_of_dataloader = False
    step: Step | None = None
    repeats_loss = False  # whether what is gathered may be `batch_size` long for a shorter batch
    drew_seed = False

    def __init__(
        self,
        loader: Any,
        device: torch.device | None = None,
        non_blocking: bool = False,
        shard: Any = None,
        pads: bool = False,
    ) -> None:
        self.loader, self.shard = loader, shard
        self._device, self._non_blocking = device, non_blocking
        self._board = group_board() if pads else None
        self._lengths = from_all_ranks(_length(loader)) if self._board else None
        self._position: tuple[int, int] | None = None  # the running epoch, and its batches so far

    def __len__(self) -> int:
        if self._lengths is None:
            return len(self.loader)
        if None in self._lengths:
            raise TypeError("this loader has no len(), because the number of its batches is not known on every rank")
        return max(self._lengths)

    @property
    def total_batch_size(self) -> int:
        if self.shard is not None and self.shard.batch_sampler is not None:
            return self.shard.total_batch_size
        return self.batch_size * base_of(self.loader).checkpointer().work.place[1]

    def set_epoch(self, epoch: int) -> None:
        if self.counts_epochs:
            return
        loader = self.loader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        else:
            loader.checkpointer().counter.choose(epoch)

    def _start(self) -> tuple[int, int]:
        if (skipping := self.skipping) is not None:
            self.skipping = None
            skip_in(self.loader, skipping)
        state, checkpointer = self.loader.checkpointer().state(between_epochs=True), base_of(self.loader).checkpointer()
        counted = [inner_sampler(checkpointer.sampler)]
        if self.shard is not None:
            counted += [checkpointer.work.dataset] * (checkpointer.work.plan is None)
            if self.shard.rng_types:
                synchronize_rng_states(self.shard.rng_types, self.shard.synchronized_generator)
        for each in counted:
            if hasattr(each, "set_epoch"):
                each.set_epoch(state["epoch"])
        return state["epoch"], state["batches"]

    def _last(self, step: Step) -> Step:
        """accelerate fills the ranks' last batches with the epoch's first samples."""
        base = base_of(self.loader)
        sampler = base.checkpointer().sampler
        dealer: Any = sampler if hasattr(sampler, "process_index") else base.dataset
        if not isinstance(dealer, (BatchSamplerShard, IterableDatasetShard)):
            return step
        if dealer.drop_last or not getattr(dealer, "even_batches", True):
            return step
        rank, world = dealer.process_index, dealer.num_processes
        whole = getattr(dealer.batch_sampler, "sampler", None) if dealer is sampler else dealer.dataset
        if dealer.batch_size is None or whole is None:
            return step if rank <= (dealer.total_length - 1) % world else step._replace(real=0)
        if (samples := _length(whole)) is None:
            return step
        left = (samples - 1) % (step.rows * world) + 1
        return step._replace(real=min(step.rows, max(0, left - rank * step.rows)))

    def __iter__(self) -> Iterator[Any]:
        epoch, done = self._start()
        steps, gradient_state = own_steps(self.loader, done), GradientState()
        steps = steps if self._board is None else evened(steps, self._board)
        self.end_of_dataloader = False
        gradient_state._add_dataloader(self)
        try:
            upcoming = next(steps, None)
            while upcoming is not None:
                step, upcoming, done = upcoming, next(steps, None), done + 1
                self.end_of_dataloader = upcoming is None
                self._position = None if upcoming is None else (epoch, done)
                batch, self.step = step.batch, (self._last(step) if upcoming is None else step)._replace(batch=None)
                if self._device is not None:
                    batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                yield batch
        finally:
            self.step = None
            gradient_state._remove_dataloader(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. After an epoch's last batch, that is the next one's start."""
        state = self.loader.state_dict()
        if self._position is None:
            return state
        return {**state, "epoch": self._position[0], "batches": self._position[1]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.drew_seed:
            base_of(self.loader).seed = state["seed"]
        if self.shard is not None and self.shard.synchronized_generator is not None and "details" in state:
            # The ranks' samplers share a generator, so the one that was saved is this rank's too.
            details = json.loads(state["details"])
            details["layout"]["rank"], details["keys"] = base_of(self.loader).checkpointer().layout()["rank"], None
            state = {**state, "details": json.dumps(details)}
        self.loader.load_state_dict(state)
        self._position = None


class _Batches(torch.utils.data.DataLoader[Any]):
    """Our loader, without the `state_dict` that accelerate would take after each batch."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader.dataset, loader.batch_size, drop_last=loader.drop_last)
        self._loader = loader

    def __iter__(self) -> Any:
        yield from self._loader  # a generator, so that only the rank that reads starts workers


class DispatchedLoader(Prepared):
    """Rank 0 loads an iterable that does not split itself, and accelerate's `dispatcher` deals out the batches."""

    def __init__(self, loader: Any, dispatcher: Any) -> None:
        self.loader, self._dispatcher, self._done = loader, dispatcher, 0
        dispatcher.base_dataloader = _Batches(loader)

    def __len__(self) -> int:
        return len(self._dispatcher)

    def set_epoch(self, epoch: int) -> None:
        if not self.counts_epochs and epoch != self._dispatcher.iteration:
            self._dispatcher.set_epoch(epoch)
            self._done, self.skipping = 0, None if self._done else self.skipping

    def __iter__(self) -> Iterator[Any]:
        dispatcher = self._dispatcher
        self._done = dispatcher.skip_batches = self.skipping or 0
        self.skipping = None
        for batch in dispatcher:
            self._done += 1
            yield batch
        self._done, dispatcher.end_of_dataloader = 0, False

    def state_dict(self) -> dict[str, Any]:
        epoch = self._dispatcher.iteration
        if self._done and self._dispatcher.end_of_dataloader:
            return {"epoch": epoch + 1, "batches": 0}
        return {"epoch": epoch, "batches": self._done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._dispatcher.set_epoch(state["epoch"])
        self._done = self.skipping = state["batches"]
        self._dispatcher.end_of_dataloader = False
