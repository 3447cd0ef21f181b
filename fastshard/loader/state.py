"""Saves a loader's position as plain data, and decides how to get back to it."""

from __future__ import annotations

import base64
import copy
import dataclasses
import warnings
import zlib
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

import torch

from fastshard.loader.indices import inner_sampler, own_generator
from fastshard.loader.position import Position, Progress, digest_keys
from fastshard.loader.work import Kind, Work
from fastshard.order.shares import Stint
from fastshard.pipeline.epochs import Epoch, rank_and_world
from fastshard.pipeline.pipeline import iterates_as_built
from fastshard.pipeline.random_access import ShardDataset
from fastshard.pipeline.schedule import Marks
from fastshard.pipeline.source import ShardSource
from fastshard.shards.fingerprint import parts_agree

if TYPE_CHECKING:
    from fastshard.loader.dataloader import DataLoader

VERSION = 1
_GENERATOR_BYTES = 1 << 16


def encode_generator(state: torch.Tensor | None) -> str | None:
    return None if state is None else base64.b64encode(zlib.compress(state.numpy().tobytes())).decode()


def decode_generator(text: str | None) -> torch.Tensor | None:
    if text is None:
        return None
    raw = zlib.decompressobj().decompress(base64.b64decode(text), _GENERATOR_BYTES)
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def check_version(state: Mapping[str, Any]) -> None:
    version = state.get("fastshard") if isinstance(state, Mapping) else None
    if version is None:
        raise ValueError("this is not a state from a fastshard loader's state_dict()")
    if version != VERSION:
        raise ValueError(f"the state has format version {version}, and this release reads {VERSION}; upgrade fastshard")


def refuse_differences(saved: Mapping[str, Any], current: Mapping[str, Any], problem: str) -> None:
    differences = [
        f"{name} was {saved.get(name)!r} and is {current.get(name)!r}"
        for name in {**saved, **current}
        if not parts_agree(name, saved.get(name), current.get(name))
    ]
    if differences:
        raise ValueError(f"{problem}: {'; '.join(differences)}")


def _data(loader: DataLoader[Any], work: Work) -> dict[str, Any]:
    """What must be the same for a position to mean the same samples."""
    dataset = work.dataset
    data: dict[str, Any] = {"dataset": type(dataset).__name__, "shuffle_buffer": loader.shuffle_buffer}
    if iterates_as_built(dataset):
        return {**data, **work.program().identity()}
    if work.kind is Kind.SAMPLED:
        data["sampler"] = type(inner_sampler(loader._index_sampler)).__name__
        data["length"] = len(dataset) if isinstance(dataset, Sized) else None
        data.update(dataset.fingerprint if isinstance(dataset, ShardDataset) else {})
    return {**data, "seed": loader.seed}


def _layout(loader: DataLoader[Any], work: Work) -> dict[str, Any]:
    rank, world = rank_and_world()
    sizes: Any = [loader.batch_size]
    if iterates_as_built(work.dataset):
        program = work.program()
        rank, world, sizes = program.rank, program.world, program.batch_sizes()
    return {"rank": rank, "world_size": world, "batch_size": sizes, "num_workers": max(1, loader.num_workers)}


def save(loader: DataLoader[Any], between_epochs: bool = False) -> dict[str, Any]:
    tracker, work = loader._tracker, loader._work()
    if tracker.resume_state is not None:
        return copy.deepcopy(tracker.resume_state)
    progress = tracker.progress
    position = None if between_epochs else progress.position
    if position is None:
        position = Position(work.epoch(work.epochs(tracker).value))
        if work.kind is Kind.SAMPLED and (generator := own_generator(loader._index_sampler)) is not None:
            position.sampler_generator = generator.get_state()
    stats = progress.stats
    return {
        "fastshard": VERSION,
        "data": _data(loader, work),
        "layout": _layout(loader, work),
        "seed": position.epoch.seed,
        "epoch": position.epoch.number,
        "batches": position.batches,
        "earlier_layouts": [list(stint) for stint in position.epoch.stints],
        "failed_shards": dict(position.epoch.failed or {}),
        "drop_last": work.kind is Kind.PLANNED and not work.program().resizes,
        "in_order": loader.in_order or loader.num_workers < 2,
        "dropped": bool(
            position.batches and (position.dropped or stats.skipped or stats.filtered or position.epoch.failed)
        ),
        "marks": dataclasses.asdict(position.marks) if position.marks else None,
        "keys": digest_keys(progress.keys) if position.batches else None,
        "base_seed": position.base_seed,
        "sampler_generator": encode_generator(position.sampler_generator),
        "sampler_epoch": position.sampler_epoch,
        "dataset_states": copy.deepcopy(position.read_datasets()) if position.read_datasets else None,
    }


def load(loader: DataLoader[Any], state: Mapping[str, Any]) -> None:
    check_version(state)
    tracker, work = loader._tracker, loader._work()
    refuse_differences(state["data"], _data(loader, work), "the state was saved from other data")
    epoch = work.epoch(state["epoch"])
    if work.chosen_seed() is not None:
        refuse_differences({"seed": state["seed"]}, {"seed": epoch.seed}, "the state was saved with another seed")
    layout = _layout(loader, work)
    stints = tuple(Stint(*stint) for stint in state["earlier_layouts"])
    position = Position(
        Epoch(state["seed"], epoch.number, stints, failed=dict(state["failed_shards"])),
        base_seed=state["base_seed"],
        batches=state["batches"],
        sampler_generator=decode_generator(state["sampler_generator"]),
        sampler_epoch=state["sampler_epoch"],
        own_rank=state["layout"]["rank"] == layout["rank"],
        dropped=state["dropped"],
    )
    if position.batches or position.epoch.stints:
        _choose_way_back(position, state, layout, loader, work)
        tracker.resume, tracker.resume_state = position, copy.deepcopy(dict(state))
    else:
        tracker.resume = tracker.resume_state = None
        generator = own_generator(loader._index_sampler)
        if generator is not None and position.sampler_generator is not None and position.own_rank:
            generator.set_state(position.sampler_generator)
    if iterates_as_built(work.dataset):
        work.dataset.default_seed = state["seed"]
    work.epochs(tracker).set(state["epoch"])
    tracker.progress = Progress()


def _choose_way_back(
    position: Position, state: Mapping[str, Any], layout: dict[str, Any], loader: DataLoader[Any], work: Work
) -> None:
    """Sets how `position` is reached, or raises if the layout has changed in a way that cannot be honoured."""
    saved = state["layout"]

    def require_same(names: str, reason: str) -> None:
        was, now = ({name: values[name] for name in names.split()} for values in (saved, layout))
        refuse_differences(was, now, f"cannot resume inside an epoch with another layout, because {reason}")

    if not state["in_order"]:
        warnings.warn("with in_order=False, resuming may repeat or miss the batches that were in flight", stacklevel=4)
    elif position.own_rank:
        position.keys_digest = state["keys"]
    if work.kind is Kind.SAMPLED:
        require_same("world_size batch_size", "the sampler decides what each rank and batch gets")
        return
    program = work.program() if work.kind is Kind.PLANNED and not loader.shuffle_buffer else None
    if program is None or not program.seekable or position.dropped:
        reason = "samples were dropped" if position.dropped else "this dataset can only be replayed"
        require_same("world_size batch_size num_workers", reason)
        position.dataset_states = state["dataset_states"] if position.own_rank else None
        if program is not None and program.markable and position.own_rank and state["marks"]:
            position.marks = Marks(**state["marks"])
        position.seeks = position.dataset_states is not None or position.marks is not None
        return
    if program.limit is not None:
        require_same("world_size batch_size num_workers", "with_epoch counts items in each worker")
    others_may_have_dropped = program.may_drop and saved["world_size"] > 1
    if (saved["world_size"], saved["batch_size"]) == (layout["world_size"], layout["batch_size"]):
        if others_may_have_dropped and not position.own_rank:
            require_same("num_workers", "this rank may have dropped samples")
            position.seeks = False
        return
    source: ShardSource = program.source
    if others_may_have_dropped:
        require_same("world_size batch_size", "other ranks may have dropped samples")
    if not program.redealable:
        require_same("world_size batch_size", "the dataset repeats, or has its own nodesplitter")
    if source.epoch_size:
        require_same("world_size", "with epoch_size each rank has its own place in the data")
    first, *outer = saved["batch_size"] or [1]
    batches = position.batches
    for size in outer:
        batches *= size
    stint = Stint(saved["world_size"], first, batches, not state["drop_last"])
    position.epoch = position.epoch._replace(stints=(*position.epoch.stints, stint))
    position.batches, position.keys_digest = 0, None
