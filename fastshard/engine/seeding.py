"""The global generators of torch, numpy and `random`, which albumentations is made to use too."""

from __future__ import annotations

import random
import threading
from typing import Any

import numpy as np
import torch

from fastshard.integrations.albumentations import share_generators, unshare_generators
from fastshard.torch_private import generate_state


def seed_worker(base_seed: int, worker: int) -> None:
    """Seeds as torch seeds its workers."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    np.random.seed(generate_state(base_seed, worker))
    share_generators()


def reseed(seed: int) -> None:
    # torch.manual_seed also visits every accelerator, and costs over ten times as much.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 32)


def _capture() -> tuple[Any, ...]:
    return torch.default_generator.get_state(), random.getstate(), np.random.get_state(legacy=False)


def _restore(states: tuple[Any, ...]) -> None:
    torch.default_generator.set_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


class OwnGenerators:
    """Inside `with`, the global generators are the pipeline's, so that loading leaves the trainer's draws alone.

    Unless `any_thread`, only in the main thread: from another, putting their state back would rewind the
    trainer's concurrent draws. With `goes_on`, they are as the last `with` left them.
    """

    def __init__(self, any_thread: bool = False, goes_on: bool = False) -> None:
        self.active, self._any_thread, self._goes_on = False, any_thread, goes_on
        self._inside: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self.active = self._any_thread or threading.current_thread() is threading.main_thread()
        if self.active:
            self._outside, self._shared = _capture(), share_generators()
            if self._inside is not None:
                _restore(self._inside)

    def seed(self, seed: int) -> None:
        """Call it inside `with`."""
        if self.active:
            reseed(seed)

    def __exit__(self, *exception: object) -> None:
        if self.active:
            self._inside = _capture() if self._goes_on else None
            _restore(self._outside)
            unshare_generators(self._shared)
