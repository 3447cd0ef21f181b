"""Our DataLoader against torch's own: the same batches, seeds, generator state and errors."""

import collections
import csv
import inspect
import multiprocessing
import random

import itemlib
import numpy as np
import pytest
import torch
from comparing import assert_same
from hypothesis import HealthCheck, given, settings, strategies as st
from torch.utils import data
from torchvision import tv_tensors

from fastshard import DataLoader

Point = collections.namedtuple("Point", "x y")


class Marked(torch.Tensor):
    pass


SAMPLES = {
    "draws": lambda i: (i, torch.rand(2), random.random(), np.random.rand(3), np.float32(i)),
    "nested": lambda i: {"a": {"b": [i, 0.5]}, "p": Point(i, torch.tensor(i)), "s": f"s{i}", "raw": b"x", "t": i > 2},
    "ordered": lambda i: collections.OrderedDict(z=np.arange(3) + i, a=(f"{i}", np.array(i))),
    "large": lambda i: (torch.full((3, 80, 80), i, dtype=torch.bfloat16), np.full((100, 200), i, np.uint16)),
    "strided": lambda i: (torch.arange(30_000.0).view(100, 100, 3) + i).permute(2, 0, 1),
    "subclasses": lambda i: (tv_tensors.Image(torch.full((3, 90, 90), i)), torch.ones(2).as_subclass(Marked)),
    "mixed numbers": lambda i: (i if i % 2 == 0 else i + 0.5, torch.empty(0, 2), np.array([1j])),
}


class Items(itemlib.Items):
    def __getitem__(self, index):
        return self.make(int(index))


class InBatches(Items):
    def __getitems__(self, indices):
        return [self.make(int(index) + len(indices)) for index in indices]


class Stream(data.IterableDataset):
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __iter__(self):
        info = data.get_worker_info()
        # Workers run out at different times.
        return map(self.make, range(self.size if info is None else self.size * info.id // 2 + info.seed % 3))


def rows(size, _):
    return data.TensorDataset(torch.randn(size, 3), torch.arange(size), torch.randn(size, 9000).bfloat16())


DATASETS = {
    "items": Items,
    "getitems": InBatches,
    "stream": Stream,
    "tensors": rows,
    "split": lambda size, make: data.Subset(data.random_split(rows(size + 3, make), [size, 3])[0], range(-size, 0)),
    "subset": lambda size, make: data.Subset(Items(2 * size, make), torch.arange(size) * 2),
    "concat": lambda size, make: Items(size // 2, make) + Items(size - size // 2, make),
}
SAMPLING = {
    "sequential": lambda dataset: {},
    "shuffle": lambda dataset: {"shuffle": True},
    "weighted": lambda dataset: {"sampler": data.WeightedRandomSampler(torch.rand(len(dataset)) + 0.1, 7)},
    "distributed": lambda dataset: {"sampler": data.DistributedSampler(dataset, 2, 1)},
    "replacement": lambda dataset: {"sampler": data.RandomSampler(dataset, replacement=True)},
    "lists": lambda dataset: {"batch_sampler": [[0], [len(dataset) - 1, 0]]},
    "arrays": lambda dataset: {"batch_sampler": np.random.randint(len(dataset), size=(4, 3))},
}


def compare(program):
    results = []
    for kind in (DataLoader, data.DataLoader):
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
        results.append((program(kind), torch.get_rng_state(), random.random(), np.random.rand()))
    assert_same(*results)


def with_noise(samples):
    return data.default_collate(samples), torch.rand(1)


# A fork server starts each worker in about a third of a second.
@settings(
    max_examples=150 if multiprocessing.get_all_start_methods()[0] == "fork" else 40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    dataset=st.sampled_from(list(DATASETS)),
    sample=st.sampled_from(list(SAMPLES)),
    sampling=st.sampled_from(list(SAMPLING)),
    size=st.integers(1, 14),
    batch_size=st.sampled_from([None, 1, 3, 4]),
    workers=st.sampled_from([0, 0, 1, 2, 3]),
    flags=st.sets(st.sampled_from(["drop_last", "generator", "persistent", "prefetch", "collate", "break"])),
)
def test_any_program_gets_torchs_batches(dataset, sample, sampling, size, batch_size, workers, flags):
    def program(kind):
        source = DATASETS[dataset](size, SAMPLES[sample])
        options = {} if dataset == "stream" else SAMPLING[sampling](source)
        if "batch_sampler" not in options:
            options.update(batch_size=batch_size, drop_last="drop_last" in flags and batch_size is not None)
        if "generator" in flags:
            options["generator"] = torch.Generator().manual_seed(3)
        if "collate" in flags and batch_size:
            options["collate_fn"] = with_noise
        if workers:
            options.update(persistent_workers="persistent" in flags, prefetch_factor=1 if "prefetch" in flags else None)
        loader = kind(source, num_workers=workers, **options)
        seen = [] if dataset == "stream" else [len(loader)]
        for epoch in range(2):
            for batch in loader:
                seen.append((batch, torch.rand(1)))
                # How far torch's workers have read ahead in a stream depends on timing.
                if "break" in flags and epoch == 0 and not (dataset == "stream" and "persistent" in flags):
                    break
        return seen, options.get("generator", torch.default_generator).get_state()

    compare(program)


@pytest.mark.parametrize("workers", [0, 2])
def test_keys_need_not_be_integers(tmp_path, workers):
    (tmp_path / "labels.csv").write_text("name,label\na,1\nb,2\nc,3\n")
    with open(tmp_path / "labels.csv") as file:
        table = {row["name"]: row for row in csv.DictReader(file)}
    compare(lambda kind: list(kind(table, sampler=["c", "a", "b"], batch_size=2, num_workers=workers)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_sampler_as_sampler_indexes_the_dataset_with_lists(workers):
    def program(kind):
        sampler = data.BatchSampler(data.RandomSampler(range(9)), 4, False)
        return list(kind(rows(9, None), sampler=sampler, batch_size=None, num_workers=workers))

    compare(program)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_unusual_tensors_cross_from_workers():
    def make(i):
        boxes = tv_tensors.BoundingBoxes([[0, 0, i, 1]], format="XYXY", canvas_size=(9, 9))
        expanded = torch.tensor(i).expand(300, 300)
        return torch.eye(3).to_sparse(), boxes, torch.ones(2, requires_grad=True), expanded

    compare(lambda kind: list(kind(Items(3, make), batch_size=None, num_workers=1)))
    assert next(iter(DataLoader(Items(1, make), batch_size=None, num_workers=1)))[1].canvas_size == (9, 9)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "samples",
    [
        [torch.ones(2), torch.ones(3)],
        [np.ones(2), np.ones(3)],
        [[1], [1, 2]],
        [None, None],
        [{"a": 1}, {"b": 1}],
        [np.array(["a"])] * 2,
        [1.0, "2"],
        [2**70, 1],
        [torch.ones(20_000), torch.ones(20_000, dtype=torch.float64)],
        [torch.eye(2).to_sparse()] * 2,
    ],
)
def test_awkward_samples_collate_or_fail_as_under_torch(samples, workers):
    def program(kind):
        iterator = iter(kind(samples, batch_size=2, num_workers=workers))
        try:
            outcome = next(iterator)
        except Exception as error:
            outcome = type(error).__name__
        return outcome, list(iterator)

    compare(program)


@pytest.mark.parametrize("workers", [0, 2])
def test_iteration_goes_on_after_a_samples_error(workers):
    def program(kind):
        iterator, seen = iter(kind(Items(6, lambda i: 6 // (i - 2)), num_workers=workers)), []
        for _ in range(6):
            try:
                seen.append(next(iterator))
            except ZeroDivisionError:
                seen.append("error")
        return seen

    compare(program)


@pytest.mark.parametrize("workers", [0, 2])
def test_two_live_iterators_and_two_loaders(workers):
    def program(kind):
        first, second = (kind(Items(9, SAMPLES["draws"]), 2, shuffle=True, num_workers=workers) for _ in range(2))
        return list(zip(first, first, second, strict=True))

    compare(program)


def describe_worker(_):
    info = data.get_worker_info()
    return info.id, info.num_workers, info.seed, torch.initial_seed(), info.dataset.size, torch.get_num_threads()


def test_worker_info_and_an_init_fn_assigned_later():
    def program(kind):
        loader = kind(Items(4, describe_worker), num_workers=2)
        loader.worker_init_fn = lambda worker: setattr(data.get_worker_info().dataset, "size", 100 + worker)
        return list(loader)

    compare(program)


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_shuffle_and_shard_as_under_torch(workers):
    def program(kind):
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        loader = kind(pipe, batch_size=3, num_workers=workers, persistent_workers=workers > 0)
        return [list(loader), list(loader)]

    compare(program)


def test_a_tensor_dataset_subclass_is_not_bypassed():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return (2 * self.tensors[0][index],)

    compare(lambda kind: list(kind(data.Subset(Doubled(torch.arange(5)), [4, 1, 2]), batch_size=2)))


def test_a_changed_collation_table_is_honoured(monkeypatch):
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    assert list(DataLoader([(1,), (2,)], batch_size=2, num_workers=1, multiprocessing_context="fork")) == [[3]]


def test_the_signature_is_torchs():
    ours, theirs = (list(inspect.signature(kind).parameters.values()) for kind in (DataLoader, data.DataLoader))
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]
    assert issubclass(DataLoader, data.DataLoader)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from torch's half-built iterator
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (range(3), {"num_workers": -1}),
        (range(3), {"prefetch_factor": 2}),
        (range(3), {"timeout": 1}),
        (range(3), {"num_workers": 1, "prefetch_factor": 0}),
        (range(3), {"shuffle": True, "sampler": [0]}),
        (Stream(3, int), {"shuffle": True}),
        (Stream(3, int), {"sampler": [0]}),
    ],
)
def test_bad_arguments_raise_as_under_torch(dataset, options):
    def program(kind):
        with pytest.raises((ValueError, AssertionError)) as caught:
            iter(kind(dataset, **options))
        return caught.type.__name__

    compare(program)
