"""Order and exactly-once delivery of a WebDataset, under our loader and torch's."""

import itertools
import multiprocessing
import pickle
import queue
import random
import threading

import numpy as np
import pytest
import torch
from shardlib import make_shards

import fastshard
import fastshard.stages.handlers
from fastshard import DataLoader, WebDataset

ALL = list(range(203))


def labelled(urls, **options):
    return WebDataset(urls, shardshuffle=True, **{"seed": 0, **options}).shuffle(50).decode().to_tuple("cls")


def batches(loader):
    return [torch.as_tensor(batch[0]).reshape(-1).tolist() for batch in loader]


def flat(loader):
    return list(itertools.chain(*batches(loader)))


def with_draws(sample):
    return sample[0], torch.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("single_shard", [False, True])
@pytest.mark.parametrize("batching", ["loader", "dataset", "both", "none"])
def test_batches_and_draws_do_not_depend_on_the_worker_count(shards, single_shard, batching):
    def two_epochs(workers):
        dataset = labelled(shards[0] if single_shard else shards).map(with_draws)
        dataset = dataset.batched(6, partial=batching != "both") if batching in ("dataset", "both") else dataset
        loader = DataLoader(dataset, batch_size={"loader": 6, "both": 2}.get(batching), num_workers=workers)
        return [[[np.asarray(column).tolist() for column in batch] for batch in loader] for _ in range(2)]

    first, second = expected = two_epochs(0)
    assert first != second
    for workers in (1, 2, 5):
        assert two_epochs(workers) == expected


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("options", [{}, {"in_order": False}, {"drop_last": True}])
def test_each_sample_comes_once_and_only_the_last_batch_is_short(shards, workers, options):
    got = batches(DataLoader(labelled(shards), batch_size=16, num_workers=workers, **options))
    assert [len(batch) for batch in got] == [16] * 12 + ([] if "drop_last" in options else [11])
    assert len(set(itertools.chain(*got))) == sum(map(len, got))


class Doubled(fastshard.Stage):
    window = 1

    def run(self, samples):
        for (label,) in samples:
            yield from [(label,), (label + 1000,)]


@pytest.mark.parametrize("workers", [0, 1, 2, 5])
@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (lambda dataset: dataset.select(lambda sample: sample[0] % 3), [n for n in ALL if n % 3]),
        (lambda dataset: dataset.select(lambda sample: sample[0] % 3).shuffle(30), [n for n in ALL if n % 3]),
        (lambda dataset: dataset.map(lambda sample: sample if sample[0] == 7 else None), [7]),
        (lambda dataset: dataset.compose(Doubled()), ALL + [n + 1000 for n in ALL]),
    ],
)
def test_batches_stay_full_when_stages_drop_or_add_samples(shards, workers, stage, expected):
    got = batches(DataLoader(stage(labelled(shards)), batch_size=8, num_workers=workers))
    assert sorted(itertools.chain(*got)) == expected
    assert all(len(batch) == 8 for batch in got[:-1])


def test_a_shuffled_batch_draws_on_all_open_shards(tmp_path):
    paths = make_shards(tmp_path, [100] * 8)
    for interleave, expected in [(None, 8), (2, 2)]:
        first = batches(DataLoader(labelled(paths, interleave=interleave), batch_size=64, num_workers=2))[:2]
        assert [len({label // 100 for label in batch}) for batch in first] == [expected] * 2


def test_without_shuffling_the_order_is_the_shards(shards):
    assert flat(DataLoader(WebDataset(shards).decode().to_tuple("cls"), batch_size=5, num_workers=3)) == ALL


def test_direct_iteration_and_persistent_workers_give_the_same_epochs(shards):
    dataset, loader = labelled(shards), DataLoader(labelled(shards), 7, num_workers=2, persistent_workers=True)
    for epoch in range(4):
        expected = flat(dataset)
        if epoch == 1:
            assert next(iter(loader))[0].tolist() == expected[:7]
        else:
            assert flat(loader) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_the_epoch_advances_with_the_first_batch(shards, workers):
    reference = labelled(shards)
    loader = DataLoader(labelled(shards), batch_size=9, num_workers=workers)
    unread = iter(loader)
    assert flat(loader) == (first := flat(reference))
    assert flat(unread) == flat(reference)
    loader.dataset.set_epoch(0)
    assert flat(loader) == first
    assert flat(pickle.loads(pickle.dumps(reference))) == flat(reference)


def test_the_default_seed_follows_torch(shards):
    def order(seed):
        torch.manual_seed(seed)
        return flat(labelled(shards, seed=None))

    assert order(1) == order(1) != order(2)


def test_loading_without_workers_leaves_the_trainers_generators_alone(shards):
    def draws(loader):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [with_draws([0]) for _ in loader]

    dataset = labelled(shards).map(with_draws)
    assert draws(DataLoader(dataset, batch_size=50)) == draws(DataLoader(dataset, batch_size=50, num_workers=1))


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}])
@pytest.mark.parametrize("shard_count", [1, 7])
def test_under_torchs_loader_each_epoch_is_whole_and_new(shards, options, shard_count):
    loader = torch.utils.data.DataLoader(labelled(shards[:shard_count]), batch_size=8, num_workers=2, **options)
    first, second = flat(loader), flat(loader)
    assert first != second
    assert sorted(first) == sorted(second) == ALL[: 40 if shard_count == 1 else None]


@pytest.mark.parametrize("workers", [0, 3])
def test_with_epoch_yields_that_many_items_in_each_worker(shards, workers):
    loader = DataLoader(labelled(shards).batched(10).with_epoch(25), batch_size=None, num_workers=workers)
    got = flat(loader)
    assert len(got) == 250 * max(1, workers)
    assert sorted(got[:203]) == ALL
    assert loader.stats.repeated == len(got) - 203


def test_resampled_is_endless_and_reproducible(shards):
    def some(workers):
        return flat(itertools.islice(DataLoader(labelled(shards, resampled=True), 10, num_workers=workers), 100))

    assert len(some(0)) == 1000
    assert some(0) == some(2)


def refuse(label):
    if label == 100:
        raise KeyError("no such label")
    return label


@pytest.mark.parametrize("workers", [0, 3])
def test_a_stopping_handler_ends_the_epoch_at_that_sample(shards, workers):
    dataset = WebDataset(shards).decode().to_tuple("cls").map_tuple(refuse, handler=fastshard.ignore_and_stop)
    with pytest.warns(UserWarning, match="skipped 1 "):
        assert flat(DataLoader(dataset, batch_size=8, num_workers=workers)) == ALL[:100]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_dataset_that_skips_everything_raises(shards, workers):
    dataset = WebDataset(shards, resampled=True).to_tuple("jpg", handler=fastshard.ignore_and_continue)
    with pytest.raises(RuntimeError, match=r"every sample was skipped.*no field 'jpg'"):
        next(iter(DataLoader(dataset, batch_size=8, num_workers=workers)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_workers_error_has_its_type_traceback_and_key(shards, method):
    dataset = labelled(shards).map_tuple(refuse)
    with pytest.raises(KeyError, match="no such label") as caught:
        list(DataLoader(dataset, batch_size=8, num_workers=2, multiprocessing_context=method))
    assert "at sample '000100'" in str(caught.value.__cause__)
    assert "in refuse" in str(caught.value.__cause__)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle_buffer", [0, 20])
def test_last_keys_name_the_batch(shards, workers, shuffle_buffer):
    dataset = labelled(shards).select(lambda sample: sample[0] % 5).shuffle(9)
    for loader in (
        DataLoader(dataset, batch_size=8, num_workers=workers, shuffle_buffer=shuffle_buffer),
        DataLoader(dataset.batched(8), batch_size=None, num_workers=workers, shuffle_buffer=shuffle_buffer),
    ):
        for (labels,) in loader:
            assert loader.last_keys == [f"{label:06d}" for label in labels]
        assert (loader.stats.samples, loader.stats.batches) == (162, 21)


def test_keys_are_unknown_rather_than_wrong_after_a_reordering_stage(shards):
    loader = DataLoader(labelled(shards).compose(lambda samples: reversed(list(samples))), batch_size=4)
    next(iter(loader))
    assert loader.last_keys == [None] * 4


@pytest.mark.parametrize("batch_size", [None, 64])
@pytest.mark.parametrize("in_order", [True, False])
def test_with_epoch_repeats_nothing_while_samples_are_left(shards, batch_size, in_order):
    loader = DataLoader(labelled(shards).with_epoch(100), batch_size, num_workers=2, in_order=in_order)
    assert len(set(flat(loader))) == 200
    assert (loader.stats.samples, loader.stats.repeated) == (200, 0)


def test_a_worker_that_gets_no_wanted_samples_does_not_end_the_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(fastshard.stages.handlers, "HOPELESS_LOSSES", 10)
    dataset = WebDataset(make_shards(tmp_path, [256])).decode().to_tuple("cls").select(lambda sample: sample[0] < 30)
    assert len(flat(DataLoader(dataset.with_epoch(320), batch_size=32, num_workers=2))) == 640


def read_ahead(samples):
    ready = queue.Queue(8)
    threading.Thread(target=lambda: [*map(ready.put, samples), ready.put(None)], daemon=True).start()
    return iter(ready.get, None)


def test_a_stage_may_read_its_source_in_a_thread(shards):
    loader = DataLoader(labelled(shards).compose(read_ahead), batch_size=8, num_workers=2, persistent_workers=True)
    for _ in range(3):
        next(iter(loader))
        assert sorted(flat(loader)) == ALL


def test_a_collate_fn_without_batching_is_seeded(shards):
    def draws(workers):
        dataset = labelled(shards).batched(50)
        return flat(DataLoader(dataset, None, num_workers=workers, collate_fn=lambda _: (torch.rand(1),)))

    assert draws(0) == draws(1) == draws(2)


def test_a_forked_rank_counts_its_own_epochs(shards):
    dataset = labelled(shards)
    (child := multiprocessing.get_context("fork").Process(target=list, args=(dataset,))).start()
    child.join(60)
    assert child.exitcode == 0 and flat(dataset) == flat(labelled(shards))


def test_an_error_without_workers_names_the_sample(shards):
    with pytest.raises(KeyError) as caught:
        list(DataLoader(labelled(shards).map_tuple(refuse)))
    assert caught.value.__notes__ == ["Raised at sample '000100'"]
