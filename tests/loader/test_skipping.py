"""The handlers of a `ShardDataset`, against torch's batches of the same indices."""

import json
import pickle

import pytest
import torch
from itemlib import Wrapper
from shardlib import jpeg, make_shards, write_tar
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler
from torchvision import transforms as T

import fastshard
from fastshard import DataLoader, DecodingError, ShardDataset, ShardError, ignore_and_continue

pytestmark = pytest.mark.filterwarnings("ignore:handlers skipped")

BAD = {3, 8, 9, 10, 11, 21}  # the third batch of four is lost whole
GOOD = set(range(24)) - BAD


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("spoilt"), [12, 12], lambda n: {"cls": b"?" if n in BAD else b"%d" % n})


def label(sample):
    return sample["cls"]


def labels(urls, handler=ignore_and_continue):
    return ShardDataset(urls).decode(handler=handler).map(label)


def batches(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 4, "collate_fn": list, **options})


class BatchWrapper(Wrapper):
    def __getitems__(self, indices):
        return self.inner.__getitems__(indices)


WRAPPERS = {
    "plain": lambda dataset: dataset,
    "subset": lambda dataset: Subset(Subset(dataset, range(23, -1, -1)), range(23, -1, -1)),
    "concat": lambda dataset: ConcatDataset([Subset(dataset, range(10)), Subset(dataset, range(10, 24))]),
    "wrapper": Wrapper,
    "batch wrapper": BatchWrapper,
}


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_batches_keep_their_steps(spoilt, wrapper, drop_last):
    loader = batches(WRAPPERS[wrapper](labels(spoilt)), drop_last=drop_last)
    found = [(batch, loader.last_keys) for batch in loader]
    assert len(found) == len(loader) == 6
    for (batch, keys), indices in zip(found, torch.utils.data.DataLoader(range(24), 4, collate_fn=list)):
        own = [index for index in indices if index in GOOD]
        assert keys == batch and batch[: len(own)] == own and set(batch) <= GOOD
        assert len(set(batch)) == len(batch) == (4 if drop_last or not own else len(own))
    stats = loader.stats
    assert (stats.skipped, stats.repeated, stats.samples) == ((6, 6, 24) if drop_last else (6, 4, 22))


@pytest.mark.parametrize("drop_last", [False, True])
def test_any_workers_and_any_cut_give_the_same_batches(spoilt, drop_last):
    def loader(workers):
        return batches(labels(spoilt), shuffle=True, seed=1, num_workers=workers, drop_last=drop_last)

    expected, first = list(loader(0)), loader(2)
    steps = [(batch, json.dumps(first.state_dict()), first.last_keys) for batch in first]
    assert [batch for batch, *_ in steps] == [keys for *_, keys in steps] == expected
    assert first.stats.skipped == 6
    for cut, (_, state, _) in enumerate(steps[:-1], 1):
        (again := loader(0)).load_state_dict(json.loads(state))
        assert list(again) == expected[cut:]


@pytest.mark.parametrize("sampler", [SubsetRandomSampler, iter, lambda _: range(6, 14)])
def test_samples_that_the_sampler_holds_out_never_fill_a_batch(spoilt, sampler):
    loader = batches(labels(spoilt), sampler=sampler(list(range(6, 14))), batch_size=2, drop_last=True)
    found = list(iter(loader))
    assert list(map(len, found)) == [2] * 4 and {label for batch in found for label in batch} == {6, 7, 12, 13}


def test_without_batching(spoilt):
    found = list(DataLoader(labels(spoilt), batch_size=None))
    assert all(
        label == index or (index in BAD and label in GOOD) for index, label in zip(range(24), found, strict=True)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stop_ends_the_epoch(spoilt, workers):
    dataset = Subset(labels(spoilt, fastshard.ignore_and_stop), range(4, 24))
    loader = batches(dataset, batch_size=2, num_workers=workers, persistent_workers=bool(workers))
    assert list(loader) == list(loader) == [[4, 5], [6, 7]]
    assert loader.stats.skipped == 1


def test_none_filters_and_each_stage_has_its_own_handler(spoilt):
    loader = batches(labels(spoilt).map(lambda label: label if label % 4 else None), batch_size=12)
    assert [label for batch in loader for label in batch] == sorted(label for label in GOOD if label % 4)
    assert (loader.stats.filtered, loader.stats.skipped) == (5, 6)
    with pytest.raises(DecodingError):
        list(batches(ShardDataset(spoilt, handler=ignore_and_continue).decode().map(label, ignore_and_continue)))
    with pytest.raises(RuntimeError, match="no others could be loaded"):
        list(batches(labels(spoilt).map(lambda label: None)))


def test_a_fused_decoding_goes_to_the_handler_of_decode(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.jpg", jpeg(0)), ("b.jpg", b"no image"), ("c.jpg", jpeg(1))])
    dataset = ShardDataset(path).decode("torchrgb8", handler=ignore_and_continue).to_tuple("jpg")
    ((images,),) = DataLoader(dataset.map_tuple(T.CenterCrop(8)), batch_size=3)
    assert images.shape == (2, 3, 8, 8)


def test_elsewhere_the_error_is_raised_and_says_why(spoilt):
    dataset = labels(spoilt, lambda error: True)
    with pytest.raises(DecodingError) as caught:
        list(torch.utils.data.DataLoader(dataset, 4))
    assert "needs fastshard.DataLoader" in pickle.loads(pickle.dumps(caught.value)).__notes__[-1]
    with pytest.raises(DecodingError) as caught:
        list(batches(Wrapper(labels(spoilt, lambda error: fastshard.reraise_exception(error)))))
    assert "fastshard.DataLoader" not in " ".join(caught.value.__notes__)


def test_the_datasets_handler_hears_of_damaged_shards_and_unreadable_samples(tmp_path):
    first, second = make_shards(tmp_path, [4, 4])
    fastshard.build_index(first)
    with open(first, "r+b") as one, open(second, "r+b") as other:
        one.seek(2048 + 512)
        one.write(b"S")
        other.truncate(2 * 2048 + 700)
    urls, heard = [first, tmp_path / "absent.tar", second], []
    dataset = ShardDataset(urls, handler=lambda error: heard.append(type(error)) or True).decode().map(label)
    assert (len(dataset), heard) == (6, [FileNotFoundError, ShardError])
    assert list(batches(dataset)) == [[0, 2, 3], [4, 5]] and heard[2:] == [ShardError]
    assert len(ShardDataset(urls, handler=fastshard.ignore_and_stop)) == 4


def test_a_key_that_a_join_lacks_is_skipped(spoilt, tmp_path):
    notes = write_tar(tmp_path / "notes.tar", [(f"{number:06d}.cls", b"%d" % -number) for number in (1, 3)])
    dataset = ShardDataset(spoilt).join(notes, ignore_and_continue).decode().map(label)
    assert next(iter(batches(dataset))) == [-1, -3]
