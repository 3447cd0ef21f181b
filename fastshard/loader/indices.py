"""A sampler's indices for one epoch, recorded so that the epoch can be entered again half way."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastshard.engine.seeding import OwnGenerators, reseed
from fastshard.loader.progress import Run, digest_keys

_END = object()


def inner_sampler(sampler: Any) -> Any:
    sampler = getattr(sampler, "batch_sampler", sampler)  # of one that deals batches to the ranks
    return getattr(sampler, "sampler", sampler)


def own_generator(sampler: Any) -> torch.Generator | None:
    generator = getattr(inner_sampler(sampler), "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def seeded(start: Callable[[], Iterator[Any]], seed: int) -> Iterator[Any]:
    """The indices of a sampler that draws from global generators of its own."""
    generators = OwnGenerators(any_thread=True, goes_on=True)
    with generators:
        reseed(seed)
        indices = start()
    while True:
        with generators:
            index = next(indices, _END)
        if index is _END:
            return
        yield index


def recorded(indices: Iterator[Any], sampler: Any, run: Run) -> Iterator[Any]:
    def note() -> Iterator[Any]:
        # Samplers draw when they are first read, which may be well after iter(loader).
        run.sampler_generator = (own_generator(sampler) or torch.default_generator).get_state()
        epoch = getattr(inner_sampler(sampler), "epoch", None)
        run.sampler_epoch = epoch if type(epoch) is int else None
        yield from ()

    return itertools.chain(note(), indices)


def resumed(start: Callable[[], Iterator[Any]], sampler: Any, run: Run, batching: bool) -> Iterator[Any]:
    """The indices after the run's position. Nothing is loaded for those that it skips."""
    if run.sampler_epoch is not None and hasattr(inner_sampler(sampler), "set_epoch"):
        inner_sampler(sampler).set_epoch(run.sampler_epoch)
    generator = own_generator(sampler) or torch.default_generator
    before = generator.get_state()
    if run.own_rank and run.sampler_generator is not None:
        generator.set_state(run.sampler_generator)
    indices = start()
    last = collections.deque(itertools.islice(indices, run.position.batches), 1)
    if not run.position.batches:  # a sampler draws when it is first read
        indices = itertools.chain(list(itertools.islice(indices, 1)), indices)
    drew = not torch.equal(generator.get_state(), before)
    if generator is torch.default_generator:
        generator.set_state(before)
    if drew and not run.own_rank:
        raise ValueError(
            "the sampler draws from this rank's generator, which another rank's state does not hold. "
            "Save each rank's own state, or use DistributedSampler or DataLoader(seed=...)."
        )
    keys = [] if not last else last[0] if batching or type(last[0]) is list else [last[0]]
    if run.keys_digest not in (None, digest_keys(keys)):
        raise ValueError(
            "the sampler does not repeat the order that the state was saved in. Seed it by the epoch, or pass "
            "DataLoader(seed=...), which seeds the generators of torch, numpy and random for it."
        )
    return indices
