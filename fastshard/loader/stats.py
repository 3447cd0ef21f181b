"""What a loader has delivered in its current epoch."""

from __future__ import annotations

import itertools
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastshard.plan.mix_progress import MixProgress


class PartStats(NamedTuple):
    samples: int
    passes: float | None


@dataclass
class Stats:
    """`loader.stats`: counts for the running epoch, or for the last one once it has ended.

    Loading is the bottleneck when `wait_fraction` is well above 0. More workers help when `worker_utilization` is near
    1 too.

    Attributes:
        samples: Samples delivered so far.
        batches: Batches delivered so far.
        skipped: Samples lost to handlers. The lost rest of a shard counts as one.
        repeated: Samples read again by `with_epoch`, `repeat`, `resampled` or `mix`, or as padding.
        filtered: Samples dropped by `select` or `map`.
        padded: Of the repeated, those that kept this rank in step.
        parts: For each dataset of a `mix`, `samples`, the items that this rank has read from it in this epoch, and
            `passes`, how often it has been gone through since training began. `passes` is None if the dataset's
            samples are not counted, or if the pipeline runs whole in each worker.
        wait_seconds: The time that the training loop spent waiting for batches.
    """

    samples: int = 0
    batches: int = 0
    skipped: int = 0
    repeated: int = 0
    filtered: int = 0
    padded: int = 0
    wait_seconds: float = 0.0
    worker_seconds: float = 0.0
    workers: int = 0
    started: float = field(default_factory=time.perf_counter, repr=False)
    updated: float = field(default=0.0, repr=False)
    taken: Sequence[int] = field(default=(), repr=False)  # from each dataset of a mix

    def __post_init__(self) -> None:
        self.mix: MixProgress | None = None  # no field, so that `dataclasses.asdict` gives plain numbers

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "mix": None}

    @property
    def parts(self) -> list[PartStats]:
        passes = self.mix.passes() if self.mix is not None else ()
        taken = self.taken or [0] * len(passes)
        return list(itertools.starmap(PartStats, itertools.zip_longest(taken, passes)))

    def add_losses(self, skipped: int, repeated: int, filtered: int, parts: Sequence[int] = ()) -> None:
        if parts:
            self.taken = list(map(operator.add, self.taken or itertools.repeat(0), parts))
        self.skipped += skipped
        self.repeated += repeated
        self.filtered += filtered

    def add_worker_seconds(self, seconds: float) -> None:
        self.worker_seconds += seconds

    def add_padding(self, samples: int) -> None:
        self.repeated += samples
        self.padded += samples

    def describe_losses(self) -> str:
        """What happened that the user did not ask for, or nothing."""
        events = [f"handlers skipped {self.skipped:,} samples or damaged shards"] * bool(self.skipped)
        events += [f"all {self.filtered:,} samples were left out"] * bool(self.filtered and not self.batches)
        events += [f"{self.padded:,} samples were repeated to keep the ranks in step"] * bool(self.padded)
        return f"{' and '.join(events)} in this epoch of {self.samples:,} samples; see loader.stats" if events else ""

    @property
    def lost(self) -> bool:
        return bool(self.skipped or self.filtered)

    @property
    def elapsed_seconds(self) -> float:
        return max(0.0, self.updated - self.started)

    @property
    def wait_fraction(self) -> float:
        """The share of the epoch that the training loop spent waiting for batches."""
        return self.wait_seconds / self.elapsed_seconds if self.elapsed_seconds else 0.0

    @property
    def worker_utilization(self) -> float:
        """The share of the workers' time that went into the batches delivered."""
        available = self.workers * self.elapsed_seconds
        return min(1.0, self.worker_seconds / available) if available else 0.0

    def __str__(self) -> str:
        busy = f", workers busy {self.worker_utilization:.0%}" if self.workers else ""
        return (
            f"{self.samples:,} samples in {self.batches:,} batches, {self.skipped:,} skipped, {self.repeated:,} "
            f"repeated; waited {self.wait_seconds:.2f} s of {self.elapsed_seconds:.2f} s{busy}"
        )
