"""The thread that moves batches to a device leaves nothing behind."""

import gc
import itertools
import threading
import weakref

import pytest
import torch

from fastshard import DataLoader
from fastshard.loader.transfer import Transfer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def threads_end():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("fastshard-transfer")]
    for thread in threads:
        thread.join(10)
    return not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("closes", [False, True])
def test_the_thread_and_the_started_batch_go_when_it_is_dropped_or_closed(closes):
    transfer, batch = Transfer(False, torch.device("cpu")), torch.ones(3)
    transfer.start(batch)
    started = weakref.ref(batch)
    transfer = transfer if closes else None
    del batch
    if closes:
        transfer.close()
    assert threads_end() and started() is None
    if closes:
        transfer.start(batch := torch.zeros(2))
        assert transfer.finish(batch).tolist() == [0, 0]


@pytest.mark.parametrize(
    "options",
    [{"device": "cpu"}, *(pytest.param(on, marks=needs_gpu) for on in ({"device": "cuda"}, {"pin_memory": True}))],
)
def test_whole_and_broken_epochs_leave_no_thread(options):
    loader = DataLoader([torch.ones(3, 64, 64)] * 256, 4, num_workers=1, **options)
    assert [sum(1 for _ in itertools.islice(loader, steps)) for steps in (20, None, 20)] == [20, 64, 20]
    del loader
    gc.collect()
    assert threads_end()
