"""What a loader has delivered in its current epoch."""

from __future__ import annotations

import pickle
import time
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Stats:
    """Counts for the running epoch, or for the last one once it has ended.

    Loading is the bottleneck when `wait_fraction` is well above 0. More workers help when `worker_utilization` is
    near 1 too.
    """

    samples: int = 0
    batches: int = 0
    skipped: int = 0
    repeated: int = 0
    wait_seconds: float = 0.0
    worker_seconds: float = 0.0
    workers: int = 0
    started: float = field(default_factory=time.perf_counter, repr=False)
    updated: float = field(default=0.0, repr=False)

    def add_losses(self, skipped: int, repeated: int) -> None:
        self.skipped += skipped
        self.repeated += repeated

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


class PackedKeys(bytes):
    """Keys as a worker pickled them. They are unpickled only on request."""


def unpack_keys(keys: Any) -> list[Any]:
    if type(keys) is PackedKeys:
        return pickle.loads(keys)
    return keys.tolist() if hasattr(keys, "tolist") else list(keys)


class Progress:
    """Shared by a loader and its iterator, so that neither has to keep the other alive."""

    __slots__ = ("keys", "stats")

    def __init__(self) -> None:
        self.stats = Stats()
        self.keys: Any = []
