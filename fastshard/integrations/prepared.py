"""What accelerate's `prepare` makes of our loaders."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.data
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from accelerate.state import GradientState
from accelerate.utils import send_to_device, synchronize_rng_states

from fastshard.loader.padding import Step, evened, from_all_ranks, own_steps
from fastshard.loader.sharing import base_of, length_or_none
from fastshard.loader.state_format import after_batches, refuse_differences
from fastshard.ranks.board import group_board
from fastshard.ranks.place import rank_and_world


def skip_in(loader: Any, num_batches: int) -> None:
    state = loader.checkpointer().state(between_epochs=True)
    if state["batches"] == num_batches:  # load_state has put it there already
        return
    if state["batches"]:
        raise ValueError(f"the loaded state is at batch {state['batches']}, not {num_batches}; it needs no skipping")
    loader.load_state_dict(after_batches(state, num_batches))


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _samplers(sampler: Any) -> Iterator[Any]:
    """It and those that it wraps."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))


def _deal(loader: Any) -> dict[str, Any]:
    return {"world_size": rank_and_world()[1], "batch_size": [base_of(loader).batch_size]}


def _require_same_deal(state: Mapping[str, Any], loader: Any) -> None:
    now = _deal(loader)
    was = json.loads(state["details"])["layout"] if "details" in state else state.get("dealt", now)
    if state["batches"]:
        refuse_differences({name: was[name] for name in now}, now, "cannot resume inside an epoch with another layout")


class Prepared:
    """`loader` is ours and `shard` what accelerate made of it. Both lend their attributes.

    `skipping` holds for the next iteration.
    """

    _is_accelerate_prepared = True
    use_stateful_dataloader = False  # or all ranks would write their states to one file
    skipping: int | None = None
    counts_epochs = False  # for a trainer whose own count is wrong after a resume
    delivered = 0  # batches, in all epochs
    is_running = is_trained_on = False
    loader: Any
    shard: Any = None

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):
            raise AttributeError(name)
        lenders = self.loader, base_of(self.loader), self.shard
        return getattr(next((each for each in lenders if hasattr(each, name)), self.loader), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self),), vars(self)  # pickle would believe `__class__`

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset) if self.shard is None else self.shard.total_dataset_length

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """As with accelerate's own wrappers: its DeepSpeed code and many programs test for torch's class."""
        return torch.utils.data.DataLoader


class PreparedLoader(Prepared):
    """Delivers this rank's batches on `device`, and knows the padding in the latest, `step`.

    It reads one batch ahead, because `accelerator.accumulate` must know an epoch's last batch to step on it.
    It has a `shard` if it is accelerate that splits the data. With `sets_epochs`, it calls the dataset's `set_epoch`.
    """

    remainder = 0  # for accelerate's own gather_for_metrics to cut off
    end_of_dataloader = False
    step: Step | None = None
    drew_seed = False

    def __init__(
        self,
        loader: Any,
        device: torch.device | None = None,
        non_blocking: bool = False,
        shard: Any = None,
        pads: bool = False,
        sets_epochs: bool = False,
    ) -> None:
        self.loader, self.shard, self._sets_epochs = loader, shard, sets_epochs
        self._device, self._non_blocking = device, non_blocking
        self._lengths = from_all_ranks(length_or_none(loader)) if pads and group_board() else None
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
        self._announce(epoch)

    def _announce(self, epoch: int) -> None:
        """Tells the samplers and a dataset of the user's, as accelerate does."""
        checkpointer = base_of(self.loader).checkpointer()
        datasets = [checkpointer.work.dataset] * (self._sets_epochs and checkpointer.work.plan is None)
        for each in (*_samplers(checkpointer.sampler), *datasets):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def _start(self) -> tuple[int, int]:
        """The epoch that is about to run, and the batches of it that have been delivered."""
        checkpointer = self.loader.checkpointer()
        tracker, counter = checkpointer.tracker, checkpointer.counter
        tracker.give_back_peek(counter, self.loader.__len__, ahead=1)
        if (skipping := self.skipping) is not None:
            self.skipping = None
            skip_in(self.loader, skipping)
        epoch, loaded = counter.value, tracker.pending(counter)
        if self.shard is not None and self.shard.rng_types:
            synchronize_rng_states(self.shard.rng_types, self.shard.synchronized_generator)
        self._announce(epoch)
        return epoch, loaded.position.batches if loaded else 0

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
        if (samples := length_or_none(whole)) is None:
            return step
        size = dealer.batch_size // (world if dealer.split_batches else 1)
        left = (samples - 1) % (size * world) + 1
        return step._replace(real=min(size, max(0, left - rank * size)) * step.rows // size)

    def __iter__(self) -> Iterator[Any]:
        epoch, done = self._start()
        board, gradient_state = None if self._lengths is None else group_board(), GradientState()
        steps = own_steps(self.loader, done) if board is None else evened(self.loader, board, done)
        self.end_of_dataloader, self.is_running = False, True
        gradient_state._add_dataloader(self)
        try:
            upcoming = next(steps, None)
            while upcoming is not None:
                step, upcoming, done = upcoming, next(steps, None), done + 1
                self.end_of_dataloader, self.delivered = upcoming is None, self.delivered + 1
                self._position = None if upcoming is None else (epoch, done)
                batch, self.step = step.batch, (self._last(step) if upcoming is None else step)._replace(batch=None)
                if self._device is not None:
                    batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                yield batch
        finally:
            self.step, self.is_running = None, False
            gradient_state._remove_dataloader(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. After an epoch's last batch, that is the next one's start."""
        # A dataset's own state is a batch ahead, so it replays.
        state = {**self.loader.state_dict(), "dataset_states": None}
        if self._position is None:
            return state
        return {**state, "epoch": self._position[0], "batches": self._position[1]}

    def next_epochs_state(self) -> dict[str, Any]:
        return {**self.loader.checkpointer().state(between_epochs=True), "dataset_states": None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        base = base_of(self.loader)
        if "dealt" in state:  # by a DispatchedLoader
            _require_same_deal(state, self.loader)
            self.set_epoch(state["epoch"])
            self.skipping = state["batches"]
            return
        if self.drew_seed:
            base.seed = state["seed"]
        shared = self.shard is not None and self.shard.synchronized_generator is not None
        base.checkpointer().tracker.shares_sampler = shared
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
        self.loader, self.shard, self._done = loader, dispatcher, 0
        dispatcher.base_dataloader = _Batches(loader)

    def __len__(self) -> int:
        return len(self.shard)

    def set_epoch(self, epoch: int) -> None:
        if not self.counts_epochs and epoch != self.shard.iteration:
            self.shard.set_epoch(epoch)
            self._done, self.skipping = 0, None if self._done else self.skipping

    def __iter__(self) -> Iterator[Any]:
        dispatcher = self.shard
        self._done = dispatcher.skip_batches = self.skipping or 0
        self.skipping = None
        self.is_running = True
        try:
            for batch in dispatcher:
                self._done, self.delivered = self._done + 1, self.delivered + 1
                yield batch
        finally:
            self.is_running = False
        self._done, dispatcher.end_of_dataloader = 0, False

    def state_dict(self) -> dict[str, Any]:
        epoch = self.shard.iteration
        ended = self._done and self.shard.end_of_dataloader
        return {"epoch": epoch + bool(ended), "batches": 0 if ended else self._done, "dealt": _deal(self.loader)}

    def next_epochs_state(self) -> dict[str, Any]:
        return {**self.state_dict(), "batches": self.skipping or 0}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _require_same_deal(state, self.loader)
        self.shard.set_epoch(state["epoch"])
        self._done = self.skipping = state["batches"]
        self.shard.end_of_dataloader = False
