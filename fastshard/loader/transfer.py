"""Pins batches and moves them to a device, one batch ahead where it can."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from fastshard.engine.messages import Delivery
from fastshard.torch_private import pin_memory


def _map_movable(function: Callable[[Any], Any], batch: Any, enters: bool = False) -> Any:
    """Applies `function` to a batch's tensors, and to other things with a `to` method. It `enters` mappings."""
    if callable(getattr(batch, "to", None)) and not (enters and isinstance(batch, MutableMapping)):
        return function(batch)
    if isinstance(batch, Mapping):
        values = {key: _map_movable(function, value, enters) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return values
        (clone := copy.copy(batch)).update(values)
        return clone
    if isinstance(batch, (list, tuple)):
        parts = [_map_movable(function, part, enters) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def moved(batch: Any, device: torch.device | str) -> Any:
    return _map_movable(lambda value: value.to(device), batch)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _pinned(value: Any) -> Any:
    if not (_is_dense(value) and value.is_cpu):
        return value
    return (value.contiguous() if 0 in value.stride() else value).pin_memory()  # an expanded one cannot be pinned


def _is_all_dense(mapping: Any) -> bool:
    parts: list[Any] = []
    _map_movable(parts.append, mapping, enters=True)
    return all(map(_is_dense, parts))


@functools.cache
def _side_stream(index: int) -> Any:
    """One for all epochs and loaders, since torch keeps freed memory for the stream that allocated it."""
    return torch.cuda.Stream(index)


def _prepare_thread(device_index: int | None) -> None:
    if device_index is not None:
        torch.set_num_threads(1)  # as torch's pinning thread does, so that a copy does not take every core
        # The current device belongs to the thread; a new one would otherwise open a context on device 0.
        torch.accelerator.set_device_index(device_index)


class Transfer:
    """Pinned memory comes from torch's allocator, which does not reuse it while a copy still reads it."""

    def __init__(self, pin: bool, device: torch.device | None) -> None:
        self._pin, self._device = pin, device
        self._stream: Any = None
        if device is not None and device.type == "cuda":
            self._stream = _side_stream(torch.cuda.current_device() if device.index is None else device.index)
            self._device = self._stream.device
        self._index = (
            self._stream.device.index if self._stream else torch.accelerator.current_device_index() if pin else None
        )
        # Its thread ends when it is dropped, so that thread must keep no reference to this object.
        self._thread: ThreadPoolExecutor | None = None
        self._ahead: deque[tuple[Any, Future[Any]]] = deque()

    def _copy(self, batch: Any) -> tuple[Any, Any]:
        if self._pin:
            batch = pin_memory(batch)
        if self._stream is None:
            return batch, None

        def upload(value: Any) -> Any:
            # Only dense tensors can be handed over to the trainer's stream. A mapping's `to` knows what stays behind.
            if isinstance(value, MutableMapping) and _is_all_dense(value):
                return _map_movable(_pinned, value, enters=True).to(self._device)
            return _pinned(value).to(self._device, non_blocking=True) if _is_dense(value) and value.is_cpu else value

        with torch.cuda.stream(self._stream):
            return _map_movable(upload, batch), self._stream.record_event()

    def start(self, batch: Any) -> None:
        """Begins on a batch. `finish` will be asked for them in this order, but perhaps not for all."""
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "fastshard-transfer", _prepare_thread, (self._index,))
        self._ahead.append((batch, self._thread.submit(self._copy, batch)))
        if len(self._ahead) > 2:  # a replay has discarded it
            self._ahead.popleft()[1].cancel()

    def close(self) -> None:
        """Lets go of the thread and of the batches that were started. A later `start` makes a new thread."""
        self._ahead.clear()
        self._thread = None

    def finish(self, batch: Any) -> Any:
        while self._ahead and self._ahead[0][0] is not batch:
            self._ahead.popleft()
        batch, copied = self._ahead.popleft()[1].result() if self._ahead else self._copy(batch)
        if self._device is None:
            return batch
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)

            def hand_over(value: Any) -> Any:
                if _is_dense(value) and value.is_cuda:
                    value.record_stream(stream)
                return value

            _map_movable(hand_over, batch, enters=True)
        return moved(batch, self._device)  # moves what was not uploaded


class ReadAhead:
    """Gives a batch once the next has arrived, so that its copy overlaps that wait when loading is the limit.

    The workers are asked from the training thread alone, and an error keeps its place in the order.
    """

    def __init__(self, transfer: Transfer, source: Iterator[Delivery]) -> None:
        self._transfer, self._source = transfer, source
        self._held: deque[Delivery | Exception | None] = deque()  # None is the end

    def __iter__(self) -> ReadAhead:
        return self

    def __next__(self) -> Delivery:
        held = self._held
        while not held or (len(held) == 1 and isinstance(held[0], Delivery)):
            try:
                held.append(delivery := next(self._source, None))
            except Exception as error:
                held.append(error)
            else:
                if delivery is not None:
                    self._transfer.start(delivery.item)
        if isinstance(first := held[0], Delivery):
            held.popleft()
            return first
        del first  # or the traceback would keep the loader's workers alive
        raise held.popleft() or StopIteration  # type: ignore[misc]
