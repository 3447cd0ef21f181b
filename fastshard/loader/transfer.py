"""Pins batches and moves them to a device, one batch ahead where it can."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data._utils.pin_memory import pin_memory


class Transfer:
    """Pinned memory comes from torch's allocator, which does not reuse it while a copy still reads it."""

    def __init__(self, pin: bool, device: torch.device | None) -> None:
        self._pin, self._device = pin, device
        self._stream: Any = None
        if device is not None and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._device = self._stream.device
        # The current device belongs to the thread; a new one would otherwise open a context on device 0.
        self._index = (
            self._stream.device.index if self._stream else torch.accelerator.current_device_index() if pin else None
        )
        self._thread = ThreadPoolExecutor(1, "fastshard-transfer", self._prepare_thread)
        self._ahead: tuple[Any, Future[Any]] | None = None

    def _prepare_thread(self) -> None:
        if self._index is not None:
            torch.accelerator.set_device_index(self._index)

    def _copy(self, batch: Any) -> tuple[Any, Any]:
        if self._pin:
            batch = pin_memory(batch)
        if self._stream is None:
            return batch, None

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            staged = tensor.pin_memory() if tensor.is_cpu and tensor.layout is torch.strided else tensor
            return staged.to(self._device, non_blocking=True)

        with torch.cuda.stream(self._stream):
            return tree_map_only(torch.Tensor, upload, batch), self._stream.record_event()

    def start(self, batch: Any) -> None:
        """Begins on a batch that `finish` will be asked for next."""
        self._ahead = batch, self._thread.submit(self._copy, batch)

    def finish(self, batch: Any) -> Any:
        ahead, self._ahead = self._ahead, None
        batch, copied = ahead[1].result() if ahead is not None and ahead[0] is batch else self._copy(batch)
        if self._device is None:
            return batch
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for leaf in tree_leaves(batch):
                if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
                    leaf.record_stream(stream)
        # What is left: other devices, and batch classes with their own `to`.
        return tree_map(lambda leaf: leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf, batch)
