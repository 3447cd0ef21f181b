"""Keeps our loaders on our workers under accelerate, which would replace them with torch's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from fastshard.integrations.hooks import require_tested, why_untested
from fastshard.integrations.prepared import DispatchedLoader, Prepared, PreparedLoader, skip_in
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.indices import inner_sampler
from fastshard.loader.padding import from_all_ranks
from fastshard.loader.sharing import (
    LOADERS,
    allow_split,
    base_of,
    changed,
    may_end_unevenly,
    plans_in,
    regroups,
    splits_itself,
    without_repeated_indices,
)
from fastshard.loader.webloader import WebLoader
from fastshard.ranks.board import group_board
from fastshard.ranks.place import follow_trainer, membership, place_in, rank_and_world

__all__ = ["PreparedLoader", "prepare", "skip_first_batches"]

Original = Callable[..., Any]
_COPIED = "batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn multiprocessing_context"
_COPIED += " generator prefetch_factor persistent_workers in_order"
# Set by one who cannot use a batch that is partly padding, as when it takes a mean over the batch.
pads_whole_batches = ContextVar("pads_whole_batches", default=False)


def _ours_for(loader: Any) -> Any:
    """Our loader in place of one of torch's that accelerate would get wrong, or None to leave it to accelerate."""
    if isinstance(loader, LOADERS):
        return loader
    if not splits_itself(dataset := getattr(loader, "dataset", None)):
        return None
    if membership().world == 1 and (type(loader) is not torch.utils.data.DataLoader or why_untested("accelerate")):
        return None
    if type(loader) is not torch.utils.data.DataLoader:
        raise ValueError(
            f"this {type(loader).__name__}'s dataset splits itself over the ranks, and accelerate would split each "
            "rank's part again. Use fastshard.DataLoader, or leave the splitting to accelerate with split=False."
        )
    return DataLoader(dataset, **{name: getattr(loader, name) for name in _COPIED.split()})  # type: ignore[arg-type]


def _needs_whole_batches(loader: Any) -> bool:
    return pads_whole_batches.get() or regroups(loader)


def _split_by_accelerate(original: Original, loader: Any, options: dict[str, Any], placing: dict[str, Any]) -> Prepared:
    base, (rank, world) = base_of(loader), rank_and_world()
    sampler = inner_sampler(base.checkpointer().sampler)
    is_iterable, had_generator = isinstance(base.dataset, IterableDataset), getattr(sampler, "generator", None)
    if world > 1 and base.batch_sampler is None and not (is_iterable or isinstance(base.sampler, BatchSampler)):
        raise ValueError("accelerate splits batches, so give the loader a batch_size, or a DistributedSampler")
    options = {**options, "use_stateful_dataloader": False}
    dispatches = options["put_on_device"] if options["dispatch_batches"] is None else options["dispatch_batches"]
    if is_iterable and dispatches and world > 1 and world == membership().world:
        return DispatchedLoader(loader, original(loader, **options))
    pads = options["even_batches"] and world > 1 and not is_iterable and _needs_whole_batches(loader)
    options["even_batches"] &= not pads
    options.update(dispatch_batches=False, process_index=rank, num_processes=world, torch_device_mesh=None)
    shard = original(base, **options)
    if base.seed is not None and had_generator is None and shard.synchronized_generator is not None:
        sampler.generator = shard.synchronized_generator = shard.rng_types = None  # the seed gives all one order
    made = {name: getattr(shard, name) for name in ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last")}
    if base.batch_sampler is None and not is_iterable and world == 1:
        made = {}
    # Members of a model-parallel group must draw the same augmentations too.
    draws_seed = world < membership().world and base.seed is None
    seed = from_all_ranks(torch.initial_seed() % 2**63)[0] if draws_seed else base.seed
    prepared = PreparedLoader(changed(loader, **made, seed=seed), **placing, shard=shard, pads=pads, sets_epochs=True)
    prepared.drew_seed = draws_seed
    return prepared


def prepare_data_loader(original: Original, *args: Any, **kw: Any) -> Any:
    (arguments := inspect.signature(original).bind(*args, **kw)).apply_defaults()
    options = dict(arguments.arguments)
    given = options.pop(next(iter(options)))
    if issubclass(type(given), Prepared):
        return given
    if (loader := _ours_for(given)) is None:
        return original(*args, **kw)
    require_tested("accelerate")
    if options["torch_device_mesh"] is not None:
        follow_trainer(lambda: place_in(options["torch_device_mesh"]))
    elif options["num_processes"] is not None and options["process_index"] is not None:
        follow_trainer(lambda: (options["process_index"], options["num_processes"]))
    base = base_of(loader)
    placing: dict[str, Any] = {"device": options["device"] if options["put_on_device"] else None}
    placing["non_blocking"] = options["non_blocking"]
    if isinstance(base.dataset, IterableDataset):
        # A WebLoader is no loader to accelerate, so programs that have one split its data themselves.
        is_split = isinstance(loader, WebLoader) or splits_itself(base.dataset)
        is_split = is_split or (rank_and_world()[1] == 1 and bool(plans_in(base.dataset)))
    else:
        is_split = isinstance(inner_sampler(base.checkpointer().sampler), DistributedSampler)
    if not is_split:
        return _split_by_accelerate(original, loader, options, placing)
    if options["split_batches"] and rank_and_world()[1] > 1:
        raise ValueError("each rank loads its own batches of this dataset, so split_batches must be off")
    allow_split(base.dataset)
    if group_board() is not None and any(plan.is_shuffled for plan in plans_in(base.dataset)):
        base.checkpointer().next_run()  # agrees on the seeds, while rank 0 and its store are certain to be there
        from_all_ranks(None)
    if options["even_batches"] and _needs_whole_batches(loader):
        loader = without_repeated_indices(loader)
    pads = options["even_batches"] and (may_end_unevenly(base.dataset) or base_of(loader) is not base)
    return PreparedLoader(loader, **placing, pads=pads, sets_epochs=not isinstance(loader, WebLoader))


def _state_files(accelerator: Any, folder: str) -> list[tuple[Any, Path]]:
    loaders = enumerate(accelerator._dataloaders)
    return [(each, Path(folder, f"fastshard_loader_{n}.bin")) for n, each in loaders if isinstance(each, Prepared)]


def _save_positions(accelerator: Any, models: Any, weights: Any, folder: str) -> None:
    """An evaluation that was cut short starts anew, so only what is trained on keeps the place where it was left."""
    files = _state_files(accelerator, folder)
    training = [loader for loader, _ in files if loader.is_trained_on or loader.is_running]
    if not training:  # then it is the one that was read most, unless it was only looked into
        training = sorted((each for each, _ in files if each.delivered > 1), key=lambda each: each.delivered)[-1:]
    for loader, path in files:
        accelerator.save(loader.state_dict() if loader in training else loader.next_epochs_state(), path)


def backward(original: Original, accelerator: Any, *args: Any, **kw: Any) -> Any:
    for loader in accelerator._dataloaders:
        if isinstance(loader, Prepared) and loader.is_running:
            loader.is_trained_on = True
    return original(accelerator, *args, **kw)


def _load_positions(accelerator: Any, models: Any, folder: str) -> None:
    for loader, path in _state_files(accelerator, folder):
        if path.exists():  # as under accelerate, a checkpoint need not have it
            loader.load_state_dict(torch.load(path, weights_only=True))


def prepare_and_register(original: Original, accelerator: Any, *args: Any, **kw: Any) -> Any:
    prepared = original(accelerator, *args, **kw)
    if isinstance(prepared, Prepared) and not hasattr(accelerator, "_saves_fastshard_loaders"):
        accelerator._saves_fastshard_loaders = True
        accelerator.register_save_state_pre_hook(functools.partial(_save_positions, accelerator))
        accelerator.register_load_state_pre_hook(functools.partial(_load_positions, accelerator))
    return prepared


def prepare_one(original: Original, accelerator: Any, obj: Any, first_pass: bool = False, **kw: Any) -> Any:
    if isinstance(obj, WebLoader) and first_pass:
        return accelerator.prepare_data_loader(obj, **kw)
    return original(accelerator, obj, first_pass, **kw)


def skip(original: Original, dataloader: Any, num_batches: int = 0) -> Any:
    is_ours = isinstance(dataloader, (Prepared, *LOADERS))
    return (skip_first_batches if is_ours else original)(dataloader, num_batches)


def _active(accelerator: Any) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    return loader if isinstance(loader, PreparedLoader) and loader.step is not None else None


def _gather_uneven(gather: Original, tensor: torch.Tensor) -> torch.Tensor:
    """The ranks' tensors may differ in their first dimension."""
    lengths = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    if len(set(lengths)) == 1:
        return gather(tensor)
    filling = tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])
    parts = gather(torch.cat([tensor, filling])).split(max(lengths))
    return torch.cat([part[:length] for part, length in zip(parts, lengths)])


def gather(original: Original, accelerator: Any, tensor: Any) -> Any:
    has_ours = _active(accelerator) is not None or any(isinstance(e, PreparedLoader) for e in accelerator._dataloaders)
    if not has_ours or accelerator.num_processes == 1:
        return original(accelerator, tensor)
    plain = functools.partial(original, accelerator)
    return recursively_apply(
        lambda each: _gather_uneven(plain, each) if each.ndim else plain(each), tensor, error_on_other_type=True
    )


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda each: each, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def gather_for_metrics(original: Original, accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    if (loader := _active(accelerator)) is None:
        return original(accelerator, input_data, use_gather_object)
    _, real, rows = loader.step
    if rank_and_world()[1] < accelerator.num_processes:
        real *= from_all_ranks(rank_and_world()[0]).index(rank_and_world()[0]) == dist.get_rank()

    def trimmed(data: Any) -> Any:
        if isinstance(data, torch.Tensor) and not data.ndim:
            return data if accelerator.num_processes == 1 else data.reshape(1)[:real]
        return data[:real] if real < rows else data

    if use_gather_object or not _is_all_tensors(input_data):
        can_trim = isinstance(input_data, (list, tuple)) or hasattr(input_data, "shape")
        return gather_object(trimmed(input_data) if can_trim else input_data if real else [])
    return accelerator.gather(recursively_apply(trimmed, input_data))


def unsplit(accelerator: Accelerator, loader: Any) -> Any:
    """Prepares a loader whose iterable dataset is taken as it is, neither split nor padded."""
    require_tested("accelerate")
    if not isinstance(base_of(loader).dataset, IterableDataset):
        return accelerator.prepare_data_loader(loader)
    if accelerator.split_batches or accelerator.dispatch_batches:
        raise ValueError("each rank loads its own batches, so split_batches and dispatch_batches must be off")
    if (mesh := accelerator._prepare_device_mesh()) is not None:
        follow_trainer(lambda: place_in(mesh))
    allow_split(base_of(loader).dataset)
    return PreparedLoader(
        loader, accelerator.device if accelerator.device_placement else None, accelerator.non_blocking
    )


def prepare(accelerator: Accelerator, loader: DataLoader[Any] | WebLoader) -> PreparedLoader:
    """Like `accelerator.prepare(loader)`, but an iterable dataset is taken as it is, neither split nor padded."""
    prepared = unsplit(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    return prepared


def skip_first_batches(loader: Any, num_batches: int = 0) -> Any:
    """Makes the next iteration of `loader`, prepared or not, start at that batch of its epoch. Returns `loader`."""
    if num_batches < 0:
        raise ValueError(f"num_batches must not be negative, but is {num_batches}")
    if not isinstance(loader, Prepared):
        base_of(loader)
        skip_in(loader, num_batches)
    elif not loader.counts_epochs:
        loader.skipping = num_batches
    return loader
