"""What our DataLoader adds to torch's: the shuffle buffer, statistics and device transfer."""

import collections
import time
import warnings

import pytest
import torch
from torch.utils import data

from fastshard import DataLoader

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class ByWorker(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        start = 0 if info is None else 100 * info.id
        return iter(range(start, start + 100))


@pytest.mark.parametrize("workers", [0, 3])
def test_the_shuffle_buffer_mixes_all_workers_reproducibly(workers):
    def epochs():
        torch.manual_seed(0)
        loader = DataLoader(ByWorker(), 32, num_workers=workers, persistent_workers=workers > 0, shuffle_buffer=120)
        return [[batch.tolist() for batch in loader] for _ in range(2)]

    first, second = epochs()
    assert [first, second] == epochs() and first != second
    assert sorted(value for batch in first for value in batch) == list(range(100 * max(1, workers)))
    assert all(len(batch) == 32 and len({value // 100 for value in batch}) == max(1, workers) for batch in first[:-1])


def test_the_shuffle_buffer_is_for_iterable_datasets():
    with pytest.raises(ValueError, match="shuffle=True"):
        DataLoader(range(3), shuffle_buffer=2)


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_and_keys_of_a_map_style_dataset(workers):
    loader = DataLoader(data.TensorDataset(torch.arange(10)), batch_size=4, shuffle=True, num_workers=workers)
    for _ in range(2):
        for (values,) in loader:
            assert loader.last_keys == values.tolist()
        assert (loader.stats.samples, loader.stats.batches, loader.stats.skipped) == (10, 3, 0)


def test_stats_tell_a_slow_loader_from_a_slow_step():
    def epoch(load_seconds, step_seconds):
        loader = DataLoader(range(5), num_workers=1, collate_fn=lambda batch: time.sleep(load_seconds))
        for _ in loader:
            time.sleep(step_seconds)
        return loader.stats

    slow_loader, slow_step = epoch(0.1, 0), epoch(0, 0.1)
    assert slow_loader.worker_seconds >= 0.5
    assert slow_loader.wait_fraction > slow_step.wait_fraction
    assert slow_loader.worker_utilization > slow_step.worker_utilization


class Custom:
    def __init__(self, samples):
        self.values = torch.tensor(samples)

    def pin_memory(self):
        self.values = self.values.pin_memory()
        return self

    def to(self, device):
        self.values = self.values.to(device)
        return self


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_batches_arrive_on_the_device(workers, device):
    samples = [{"x": torch.full((3, 99, 99), i), "name": str(i)} for i in range(40)]
    batches = list(DataLoader(samples, batch_size=2, num_workers=workers, device=device))
    assert [batch["name"][0] for batch in batches] == [str(i) for i in range(0, 40, 2)]
    assert all(batch["x"].device.type == device for batch in batches)
    if device == "cuda":
        assert [int(batch["x"][0].float().mean()) for batch in batches] == list(range(0, 40, 2))
    custom = next(iter(DataLoader(range(4), collate_fn=Custom, num_workers=workers, device=device)))
    assert custom.values.device.type == device


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned(workers):
    assert all(batch.is_pinned() for batch in DataLoader(range(9), num_workers=workers, pin_memory=True))
    custom = list(DataLoader(range(9), num_workers=workers, pin_memory=True, collate_fn=Custom))
    assert all(batch.values.is_pinned() for batch in custom)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_pin_memory_without_an_accelerator_warns_as_torch_does():
    def warned(kind):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(list(kind(range(3), pin_memory=True))) == 3
        return [str(warning.message) for warning in caught]

    assert warned(DataLoader) == warned(torch.utils.data.DataLoader)


def test_an_error_does_not_empty_the_shuffle_buffer():
    class Flawed(data.IterableDataset):
        def __iter__(self):
            return map(lambda n: n if n != 40 else 1 / 0, range(100))  # noqa: C417

    iterator, seen, errors = iter(DataLoader(Flawed(), batch_size=None, shuffle_buffer=30)), [], 0
    for _ in range(100):
        try:
            seen.append(next(iterator))
        except ZeroDivisionError:
            errors += 1
    assert (errors, sorted(seen)) == (1, [n for n in range(100) if n != 40])


def test_a_subclass_keeps_its_own_device_and_stats():
    class Mine(DataLoader):
        def __init__(self):
            self.device = "meta"
            super().__init__(range(2))
            self.stats = {}

    loader = Mine()
    assert (loader.device, loader.stats, [batch.device.type for batch in loader]) == ("meta", {}, ["cpu"] * 2)


def test_any_mapping_and_packed_sequences_reach_the_device():
    def collate(_):
        return collections.UserDict(x=torch.ones(1), packed=torch.nn.utils.rnn.pack_sequence([torch.ones(2)]))

    (batch,) = DataLoader(range(1), collate_fn=collate, device="meta")
    assert batch["x"].is_meta and batch["packed"].data.is_meta
