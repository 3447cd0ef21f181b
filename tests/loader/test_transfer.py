"""The thread that moves batches to a device leaves nothing behind."""

import gc
import itertools
import threading
import time
import weakref
from collections import UserDict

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


class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in range(24):
            time.sleep(0.002)
            yield number


@pytest.mark.parametrize("shuffle_buffer", [0, 4])
def test_the_training_thread_copies_nothing_when_loading_is_the_limit(monkeypatch, shuffle_buffer):
    threads, copy = [], Transfer._copy
    monkeypatch.setattr(Transfer, "_copy", lambda *args: threads.append(threading.current_thread()) or copy(*args))
    batches = list(DataLoader(Slow(), 4, num_workers=1, device="meta", shuffle_buffer=shuffle_buffer))
    assert [batch.device.type for batch in batches] == ["meta"] * 6
    assert len(threads) == 6 and threading.current_thread() not in threads


def test_reading_ahead_changes_neither_an_errors_place_nor_the_state():
    loader = DataLoader([1, 2, 0, 4], None, num_workers=1, collate_fn=(4).__floordiv__, device="cpu")
    batches = iter(loader)
    assert [next(batches), next(batches), loader.state_dict()["batches"]] == [4, 2, 2]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1]


class Encoding(UserDict):
    """Like transformers' `BatchEncoding`."""

    def to(self, device):
        return Encoding({key: value.to(device) for key, value in self.items()})


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_a_mapping_with_a_to_method_keeps_its_class(device):
    (batch,) = DataLoader([Encoding(ids=torch.ones(2))], None, collate_fn=Encoding, num_workers=1, device=device)
    assert type(batch) is Encoding and batch["ids"].device.type == device


@needs_gpu
def test_a_busy_gpu_reads_each_batch_whole_though_it_is_dropped_at_once():
    rows, sums = [torch.tensor(float(number)).expand(1 << 20) for number in range(40)], []
    for batch in DataLoader(rows, None, num_workers=1, device="cuda"):
        sums.append(batch.mean())
        torch.cuda._sleep(20_000_000)  # later copies overtake the step, and would reuse its memory
        sums.append(batch.mean())
    assert torch.stack(sums).tolist() == pytest.approx([number // 2 for number in range(80)])
