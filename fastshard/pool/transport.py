"""Moves a worker's results to the parent: large buffers in lent slots, the rest by value."""

from __future__ import annotations

import io
import os
import pickle
from typing import Any

from fastshard.pool import arena
from fastshard.pool._memory import Slot, View, address_of
from fastshard.pool.channel import Channel
from fastshard.pool.pickling import ResultPickler


class Packer:
    """Collects the items of one reply. Each is pickled at once, since a dataset may reuse its buffers."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._stream = io.BytesIO()
        self._pickler = ResultPickler(self._stream, 5, buffer_callback=self._stays_in_band)
        self._ends: list[int] = []
        self._loans: list[tuple[Slot, int, object]] = []

    def __len__(self) -> int:
        return len(self._ends)

    def add(self, item: Any) -> None:
        loans = len(self._loans)
        try:
            self._pickler.dump(item)
        except BaseException:
            del self._loans[loans:]
            self._stream.seek(self._ends[-1] if self._ends else 0)
            raise
        finally:
            self._pickler.clear_memo()
        self._ends.append(self._stream.tell())

    def _stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        return raw.nbytes < arena.MIN_SLOT or not self._borrow(raw, extra=arena.MAX_UNSENT)

    def _borrow(self, raw: memoryview, extra: int) -> bool:
        """Queues the slot that holds `raw` for lending, first copying it into one if need be."""
        holder: Any = raw
        slot = arena.current.claim(address_of(raw), raw.nbytes)
        if slot is None and (holder := arena.current.take(raw.nbytes, extra)) is not None:
            holder.write(raw)
            slot = arena.current.claim(address_of(holder), raw.nbytes)
        if slot is not None:
            self._loans.append((slot, raw.nbytes, holder))
        return slot is not None

    def send(self, note: Any) -> None:
        with self._stream.getbuffer() as whole, whole[: self._stream.tell()] as used:
            if used.nbytes >= arena.MIN_SLOT and self._borrow(used, extra=4 * arena.MAX_UNSENT):
                inline = None
            else:
                inline = bytes(used)
        loans, fds = [], []
        for slot, size, _ in self._loans:
            if (fd := arena.current.lend(slot)) is not None:
                fds.append(fd)
            loans.append((slot.address, size, 0 if fd is None else slot.capacity))
        try:
            self._channel.send((note, self._ends, inline, loans, arena.current.count_batch()), fds)
        finally:
            for fd in fds:
                os.close(fd)
            self._stream.seek(0)
            self._ends.clear()
            self._loans.clear()


class Reply:
    """A worker's answer to one command. Its slots go back to the worker when it and its items are gone."""

    __slots__ = ("_ends", "_items", "_stream", "_views", "note")

    def __init__(self, message: tuple[Any, ...], channel: Channel, slots: dict[int, Slot]) -> None:
        self.note, self._ends, inline, loans, dropped = message
        self._views: list[View] = []
        for address, size, new_capacity in loans:
            if new_capacity:
                fd = channel.fds.popleft()
                try:
                    slots[address] = Slot(new_capacity, fd)
                finally:
                    os.close(fd)
            self._views.append(slots[address].view(size, borrowed=True))
        for address in dropped:
            del slots[address]
        self._stream = self._views.pop() if inline is None else inline
        self._items: list[Any] | None = None

    def items(self) -> list[Any]:
        if self._items is None:
            stream, buffers = memoryview(self._stream), iter(self._views)
            self._items = [pickle.loads(stream[start:], buffers=buffers) for start in [0, *self._ends][:-1]]
            self._stream, self._views = b"", []
        return self._items
