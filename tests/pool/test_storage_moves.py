"""A batch's memory outlives whatever torch does to the tensor or its storage."""

import copy
import gc
import io
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fastshard import DataLoader
from fastshard.pool import arena

MOVES = {
    "queue": lambda batch: ForkingPickler.loads(ForkingPickler.dumps(batch)),
    "share a row": lambda batch: batch[1].share_memory_(),
    "share the storage": lambda batch: batch.untyped_storage().share_memory_(),
    "set_": lambda batch: batch.set_(torch.zeros(1)),
    "data": lambda batch: setattr(batch, "data", torch.zeros(1)),
    "swap tensors": lambda batch: torch.utils.swap_tensors(batch, torch.zeros(1)),
}
if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
    MOVES["swap memory"] = lambda batch: batch.untyped_storage()._swap_data_ptr_(batch.clone().untyped_storage())
ROWS = torch.arange(120.0)[:, None].repeat(1, 8192)
SOURCES = {
    "tensors": [(row,) for row in ROWS],
    "arrays": [(row.numpy().copy(),) for row in ROWS],  # torch moves ROWS to hand it to a worker that is not forked
    "gathered": TensorDataset(ROWS),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("view_of", [torch.Tensor.numpy, np.from_dlpack], ids=["numpy", "dlpack"])
def test_views_keep_their_values_when_the_storage_moves(source, workers, view_of):
    batches, views = iter(DataLoader(SOURCES[source], 4, num_workers=workers)), {}
    for name, (batch,) in zip(MOVES, batches):
        views[name] = view_of(batch.detach())
        MOVES[name](batch)
    del batch
    gc.collect()
    assert sum(1 for _ in batches) == 30 - len(MOVES)
    for step, (name, view) in enumerate(views.items()):
        assert np.array_equal(view, ROWS[4 * step : 4 * step + 4]), name


def test_a_small_batch_from_a_worker_survives_being_shared():
    views = []
    for batch in DataLoader(ROWS[:, :100], 4, num_workers=1):
        views.append(batch.numpy())
        batch.share_memory_()
    assert np.array_equal(np.concatenate(views), ROWS[:, :100])


def test_the_memory_goes_with_the_last_view_and_into_no_copy():
    tensor = arena.tensor_over(array := np.zeros(100_000, np.float32))
    memory, view = weakref.ref(array), tensor.numpy()
    tensor.share_memory_()
    duplicate = copy.deepcopy(tensor)
    torch.save(tensor, saved := io.BytesIO())
    assert saved.tell() < 1.1 * tensor.nbytes
    (cycle := [tensor.untyped_storage()]).append(cycle)
    del array, tensor, cycle
    gc.collect()
    assert memory() is not None
    del view
    assert memory() is None and not duplicate.any()


def test_a_batch_cannot_be_freed_by_resizing_its_storage():
    (batch,) = next(iter(DataLoader(SOURCES["tensors"], 4)))
    with pytest.raises(RuntimeError, match="not resizable"):
        batch.untyped_storage().resize_(0)
    assert torch.equal(batch, ROWS[:4])
