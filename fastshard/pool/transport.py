"""Moves a worker's results to the parent: large buffers in lent slots, the rest by value."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable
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
        self._loans: list[tuple[Slot, int]] = []

    def __len__(self) -> int:
        return len(self._ends)

    def add(self, produce: Callable[[], Any]) -> None:
        """Adds what `produce` returns. No caller holds it then, so it shows whether the dataset still does."""
        item = produce()
        first = len(self._loans)
        try:
            self._pickler.dump(item)
        except BaseException:
            for slot, size in self._loans[first:]:
                slot.view(size, borrowed=True)  # dies at once, which ends the loan
            del self._loans[first:]
            self._stream.seek(self._ends[-1] if self._ends else 0)
            raise
        finally:
            self._pickler.clear_memo()
        del item
        self._ends.append(self._stream.tell())
        for index in range(first, len(self._loans)):
            slot, size = self._loans[index]
            # Memory that the dataset can still reach must not also be the user's.
            if slot.views and (copy := self._copied(memoryview(slot.view(size)), 2 * arena.MAX_UNSENT)) is not None:
                slot.view(size, borrowed=True)
                self._loans[index] = copy, size

    def _stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < arena.MIN_SLOT:
            return True
        slot = arena.current.claim(address_of(raw), raw.nbytes) or self._copied(raw, arena.MAX_UNSENT)
        if slot is not None:
            self._loans.append((slot, raw.nbytes))
        return slot is None

    @staticmethod
    def _copied(raw: memoryview, extra: int) -> Slot | None:
        view = arena.current.take(raw.nbytes, extra)
        if view is None:
            return None
        view.write(raw)
        return arena.current.claim(address_of(view), raw.nbytes)

    def send(self, note: Any) -> None:
        with self._stream.getbuffer() as whole, whole[: self._stream.tell()] as used:
            inline = None
            if used.nbytes >= arena.MIN_SLOT and (parcel := self._copied(used, 4 * arena.MAX_UNSENT)) is not None:
                self._loans.append((parcel, used.nbytes))
            else:
                inline = bytes(used)
        loans, fds = [], []
        for slot, size in self._loans:
            if (fd := arena.current.unsent_descriptor(slot)) is not None:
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
