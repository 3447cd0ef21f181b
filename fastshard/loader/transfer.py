"""Pins batches and moves them to a device, one batch ahead where it can."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory


def _map_movable(function: Callable[[Any], Any], batch: Any) -> Any:
    """Applies `function` to the tensors in a batch, and to whatever else has a `to` method."""
    if callable(getattr(batch, "to", None)):
        return function(batch)
    if isinstance(batch, Mapping):
        moved = {key: _map_movable(function, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return moved
        (clone := copy.copy(batch)).update(moved)
        return clone
    if isinstance(batch, (list, tuple)):
        parts = [_map_movable(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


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
            self._stream = torch.cuda.Stream(device)
            self._device = self._stream.device
        self._index = (
            self._stream.device.index if self._stream else torch.accelerator.current_device_index() if pin else None
        )
        # Its thread ends when it is dropped, so that thread must keep no reference to this object.
        self._thread: ThreadPoolExecutor | None = None
        self._ahead: tuple[Any, Future[Any]] | None = None

    def _copy(self, batch: Any) -> tuple[Any, Any]:
        if self._pin:
            batch = pin_memory(batch)
        if self._stream is None:
            return batch, None

        def upload(value: Any) -> Any:
            if not (_is_dense(value) and value.is_cpu):
                return value
            return value.pin_memory().to(self._device, non_blocking=True)

        with torch.cuda.stream(self._stream):
            return _map_movable(upload, batch), self._stream.record_event()

    def start(self, batch: Any) -> None:
        """Begins on a batch that `finish` will be asked for next."""
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "fastshard-transfer", _prepare_thread, (self._index,))
        self._ahead = batch, self._thread.submit(self._copy, batch)

    def close(self) -> None:
        """Lets go of the thread and of the batch that was started. A later `start` makes a new thread."""
        self._ahead = self._thread = None

    def finish(self, batch: Any) -> Any:
        ahead, self._ahead = self._ahead, None
        batch, copied = ahead[1].result() if ahead is not None and ahead[0] is batch else self._copy(batch)
        if self._device is None:
            return batch
        stream = None if copied is None else torch.cuda.current_stream(self._device)
        if stream is not None:
            stream.wait_event(copied)

        def hand_over(value: Any) -> Any:
            value = value.to(self._device)  # moves what was not uploaded
            if stream is not None and _is_dense(value):
                value.record_stream(stream)
            return value

        return _map_movable(hand_over, batch)
