"""A `DataLoader` with stages after it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch

from fastshard.loader import lightning, local, state as states
from fastshard.loader.dataloader import DataLoader, Reading
from fastshard.loader.evening import evened_after, steps_after
from fastshard.loader.position import Position, Progress, digest_keys, unpack_keys
from fastshard.loader.protocol import Delivery
from fastshard.loader.running import replayed, warn_of_replay
from fastshard.loader.seeding import OwnGenerators
from fastshard.loader.stats import Stats
from fastshard.order._shuffle import mix_seed
from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.fluent import FluidInterface
from fastshard.pipeline.guards import NotForAccelerate
from fastshard.pipeline.pipeline import DataPipeline, iterates_as_built
from fastshard.pipeline.program import Program
from fastshard.pipeline.trace import Trace


class WebLoader(DataPipeline, FluidInterface):
    """Takes `DataLoader`'s arguments. Its stages run in the training process, on the items of all workers.

        WebLoader(dataset.batched(64), batch_size=None, num_workers=4).unbatched().shuffle(1000).batched(64)

    It is no `DataLoader` subclass, because libraries that rebuild those would drop the stages.
    """

    traces_keys = False  # it keeps a trace of its own
    dataset = NotForAccelerate()

    def __init__(self, *args: Any, **kw: Any) -> None:
        super().__init__(DataLoader(*args, **kw))
        self._progress = Progress()
        self._opening_state: dict[str, Any] = {}  # the state at the start of the running epoch
        self._resume: dict[str, Any] | None = None

    @property
    def _loader(self) -> DataLoader[Any]:
        return self.pipeline[0]

    @Reading
    def stats(self) -> Stats:
        """The loader's, counted before the stages, plus what those skip."""
        return self._loader.stats

    @Reading
    def last_keys(self) -> list[Any]:
        return unpack_keys(self._progress.keys)

    def explain(self) -> None:
        self._loader.explain()
        for line in self.program().describe(self._loader.fuse)[1:]:
            print(f"  then, in this process: {line}")

    def _is_plain(self) -> bool:
        return len(self.pipeline) == 1 and self.repetitions == 1 and self.nsamples <= 0

    def _inner_program(self) -> Program | None:
        """The dataset's program, if the stages here could put its ranks out of step."""
        work = self._loader._work()
        finite = self.nsamples <= 0 and self.program().passes is not None
        return work.program() if finite and len(self.pipeline) > 1 and iterates_as_built(work.dataset) else None

    def _length(self) -> int:
        passes = self.program().passes
        if passes is None and self.nsamples > 0:
            return self.nsamples
        if passes is None or self.nsamples > 0:
            raise self._no_length("it repeats")
        program = self._inner_program()
        if program is not None and (even := steps_after(program, self.numbered_epoch(0), self.pipeline[1:])):
            return passes * even[1]
        return passes * self._length_after(len(self._loader), self.pipeline[1:])

    def state_dict(self) -> dict[str, Any]:
        """As `DataLoader.state_dict`. With stages, resuming replays the epoch so far."""
        return lightning.state_for_caller(self)

    def _delivered(self) -> int:
        position = self._progress.position
        return position.batches if position else 0

    def _state(self, between_epochs: bool = False) -> dict[str, Any]:
        if self._is_plain():
            return self._loader._state(between_epochs)
        if self._resume is not None:
            return copy.deepcopy(self._resume)
        position = self._progress.position
        if position is None or between_epochs:
            return self._state_between_epochs()
        state = {**self._opening_state, "batches": position.batches, "keys": digest_keys(self._progress.keys)}
        return {**copy.deepcopy(state), "generator": states.encode_generator(position.sampler_generator)}

    def _state_between_epochs(self) -> dict[str, Any]:
        epoch = self.numbered_epoch(self._epoch_counter.value)
        loader = states.save(self._loader, between_epochs=True)
        return {"fastshard": states.VERSION, "loader": loader, "seed": epoch.seed, "epoch": epoch.number, "batches": 0}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._is_plain() and "loader" not in state:
            self._loader.load_state_dict(state)
            self._progress = Progress()
            return
        states.check_version(state)
        states.refuse_differences(
            {"has stages": "loader" in state}, {"has stages": not self._is_plain()}, "other loader"
        )
        resume = copy.deepcopy(dict(state)) if state["batches"] else None
        if resume is not None:
            saved, current = state["loader"]["layout"], states.save(self._loader, between_epochs=True)["layout"]
            if saved["rank"] != current["rank"]:
                resume["keys"] = None
            problem = "cannot resume inside an epoch with another layout, because stages after the loader are replayed"
            states.refuse_differences({**saved, "rank": 0}, {**current, "rank": 0}, problem)
        self._loader.load_state_dict(state["loader"])
        self.default_seed, self._resume, self._progress = state["seed"], resume, Progress()
        self._epoch_counter.set(state["epoch"])

    def _deliveries(self, epoch: Epoch) -> Iterator[Delivery]:
        own, trace = self.program(), Trace(self._loader.fuse)
        generators = OwnGenerators() if own.runs_user_code else None

        def start() -> Callable[[], Any]:
            if generators is not None:
                generators.seed(mix_seed(epoch.mixed, own.rank))
            return self.iterator().__next__

        source = local.traced(start, trace, lambda *counts: self._loader.stats.add_losses(*counts), generators)
        if (program := self._inner_program()) is not None:
            later, passes = self.pipeline[1:], own.passes or 1

            def count(samples: int) -> None:
                self._loader.stats.add_padding(samples)

            source = evened_after(source, program, epoch, later, len(program.all_stages), passes, trace, count)
        return iter(source, None)

    def __iter__(self) -> Iterator[Any]:
        lightning.before_iteration(self)
        resume, self._resume = self._resume, None
        if not self._is_plain():
            self._opening_state = self._state_between_epochs()
        position = Position(self.numbered_epoch(self._epoch_counter.value), sampler_generator=torch.get_rng_state())
        progress = self._progress = Progress(position=position)
        deliveries = self._deliveries(position.epoch)
        if resume is not None:
            warn_of_replay(resume["batches"], "stages follow the loader")
            position.batches, position.sampler_generator = (
                resume["batches"],
                states.decode_generator(resume["generator"]),
            )
            with torch.random.fork_rng(devices=()):
                torch.set_rng_state(cast(torch.Tensor, position.sampler_generator))
                first = next(iter(replayed(deliveries.__next__, position.batches, resume["keys"]), None), None)
            deliveries = itertools.chain([] if first is None else [first], deliveries)
        for item, progress.keys, _ in deliveries:
            position.batches += 1
            yield item
        progress.position = None
