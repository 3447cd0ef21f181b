"""Reused memory for batches. Faulting in fresh pages costs more than filling them.

Invariants: a slot is handed out only while no process has a view of it; a shared slot holds a descriptor only until
it is first sent; each process has one arena, which is shared with the parent in our workers and private elsewhere.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastshard.pool._memory import Slot, View, hide_from_collector
from fastshard.pool.unnamed import memory_file

MIN_SLOT = 64 << 10  # smaller buffers travel by value, so that keeping the labels keeps no slot
MAX_SLOTS = 1024  # a process may have some 65,000 mappings
MAX_UNSENT = 16  # each holds a descriptor
IDLE_BATCHES = 32  # a free slot goes back to the system after this many batches


class Arena:
    """Slots in power-of-two sizes, known by their address. Untouched pages of a slot cost nothing."""

    def __init__(self, shared: bool = False) -> None:
        self.shared = shared
        self._lock = threading.RLock()
        self._by_capacity: dict[int, list[Slot]] = {}
        self._last_used: dict[Slot, int] = {}
        self._batches = 0
        self._lendable: dict[int, Slot] = {}
        self._unsent: dict[int, int] = {}
        self._dropped: list[int] = []

    def take(self, size: int, extra: int = 0) -> View | None:
        """A view of a free slot, or None if there are too many. `extra` raises the limits."""
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            slots = self._by_capacity.setdefault(capacity, [])
            for slot in slots:
                if slot.free:
                    break
            else:
                if len(self._last_used) >= MAX_SLOTS + extra or len(self._unsent) >= MAX_UNSENT + extra:
                    return None
                slot = self._create(capacity)
                slot.populate(0, size)
                slots.append(slot)
            self._last_used[slot] = self._batches
            if self.shared:
                self._lendable[slot.address] = slot
            return slot.view(size)

    def _create(self, capacity: int) -> Slot:
        if not self.shared:
            return Slot(capacity)
        fd = memory_file("fastshard", Slot.file_size(capacity))
        try:
            slot = Slot(capacity, fd)
        except OSError:
            os.close(fd)
            raise
        self._unsent[slot.address] = fd
        return slot

    def claim(self, address: int, size: int) -> Slot | None:
        """Marks as lent the slot that this buffer mostly fills, the first time that it is asked for."""
        slot = self._lendable.get(address)
        if slot is None or size <= slot.capacity // 4:
            return None
        slot.lend()
        return self._lendable.pop(address)

    def unsent_descriptor(self, slot: Slot) -> int | None:
        """The descriptor, for the caller to send and close, of a slot that the parent has not mapped."""
        return self._unsent.pop(slot.address, None)

    def count_batch(self) -> Sequence[int]:
        """Ages the slots. Returns the addresses of those that the parent should now unmap."""
        self._batches += 1
        if self._batches % 4 or not self._last_used:
            return ()
        with self._lock:
            stale = self._batches - IDLE_BATCHES
            for slot in [
                slot for slot, used in self._last_used.items() if slot.retired or (used < stale and slot.free)
            ]:
                self._drop(slot)
            dropped, self._dropped = self._dropped, []
        return dropped

    def _drop(self, slot: Slot) -> None:
        del self._last_used[slot]
        self._by_capacity[slot.capacity].remove(slot)
        self._lendable.pop(slot.address, None)
        if slot.address in self._unsent:
            os.close(self._unsent.pop(slot.address))
        elif self.shared:
            self._dropped.append(slot.address)

    def release(self) -> None:
        """Lets a private arena's memory go, each slot with its last view."""
        if not self.shared:
            with self._lock:
                self._by_capacity.clear()
                self._last_used.clear()


current = Arena()


def install(shared: bool = False) -> None:
    global current
    current = Arena(shared)


os.register_at_fork(after_in_child=install)


def empty_array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, in a slot when it is large."""
    size = math.prod(shape) * dtype.itemsize
    view: Any = current.take(size) if size >= MIN_SLOT and not dtype.hasobject else None
    return np.ndarray(shape, dtype, view)


def empty_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty` on the CPU, in a slot when it is large."""
    size = math.prod(shape) * dtype.itemsize
    view = current.take(size) if size >= MIN_SLOT else None
    if view is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return anchored(torch.frombuffer(view, dtype=dtype).resize_(shape), view)


def tensor_over(array: np.ndarray) -> torch.Tensor:
    """`torch.from_numpy` for a batch."""
    return anchored(torch.from_numpy(array), array)


def anchored(tensor: torch.Tensor, memory: object) -> torch.Tensor:
    """Keeps `memory` for as long as the tensor's storage lives, whatever that storage comes to point at.

    torch lets go of the memory when it moves a storage, as any queue of `multiprocessing` makes it do. But numpy views,
    DLPack capsules and operations in other threads hold the storage, and still point into the old memory.
    """
    storage = tensor.untyped_storage()
    storage.__dict__["_fastshard_memory"] = memory
    hide_from_collector(storage)  # torch 2.6 does not tell the collector that tensors keep this object alive
    return tensor
