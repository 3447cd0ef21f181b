"""Blocks, bins and budgets, against plain models. tests/plan holds them to the guarantees of every pipeline."""

import io
import itertools
import json
import warnings

import numpy as np
import pytest
import torch
from groups import from_rank_0, in_lockstep, on_ranks
from shardlib import make_shards

import fastshard as fs

pytestmark = pytest.mark.filterwarnings("ignore:.*in this epoch of", "error:resuming by replay")
COUNTS = [500, 3, 700, 297]
EOS = 60_000


def document(number):
    """Its first token names it."""
    length = int(np.random.default_rng(number).lognormal(3, 0.7)) % 200
    return (number + 2000 * np.arange(1 + length).clip(max=28)).astype(np.uint16)


def fields(number):
    np.save(stream := io.BytesIO(), document(number))
    return {"npy": stream.getvalue()}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("packers"), COUNTS, fields)


def tokens(shards, shuffle=0, **options):
    return fs.WebDataset(shards, seed=1, **options).shuffle(shuffle).decode().map(lambda sample: sample["npy"])


def as_lists(batches):
    return [batch.tolist() for batch in batches]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_blocks_are_the_joined_documents_in_order(shards, workers):
    joined = [token for number in range(sum(COUNTS)) for token in (*document(number).tolist(), EOS)]
    dataset = fs.WebDataset(shards).decode().blocks(100, EOS)
    loader = dataset if workers is None else fs.DataLoader(dataset, 4, num_workers=workers)
    blocks = np.vstack(list(loader))
    assert blocks.dtype == np.int64
    assert blocks.tolist() == [joined[start : start + 100] for start in range(0, len(joined) - 99, 100)]
    assert workers is None or loader.stats.samples + loader.stats.filtered == sum(COUNTS)


@pytest.mark.parametrize("workers", [None, 2])
def test_positions_and_documents_restart_at_each_separator_and_block(shards, workers):
    dataset = tokens(shards).blocks(64, EOS, positions=True, documents=True, pad=EOS + 1, dtype=torch.int32)
    blocks = list(dataset if workers is None else fs.DataLoader(dataset, None, num_workers=workers))
    for block in blocks:
        position = number = 0
        for token, *found in zip(*as_lists(block.values())):
            assert found == [position, number]
            position, number = (0, number + 1) if token == EOS else (position + 1, number)
    ids = torch.cat([block["input_ids"] for block in blocks])
    assert ids.dtype == torch.int32
    assert (ids <= EOS).sum() == sum(len(document(number)) + 1 for number in range(sum(COUNTS)))


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        (b"text", {}, "is bytes. Decode"),
        ([0.5], {}, "float64 of shape"),
        ([70_000], {"dtype": np.uint16}, "cannot hold"),
        ({"input_ids": [1], "labels": [1]}, {}, r"blocks\(field="),
        (([1], [2]), {}, r"blocks\(field=0"),
    ],
)
def test_blocks_refuse_what_is_not_tokens(sample, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(fs.FluidWrapper([sample]).blocks(1, **options))


def test_blocks_take_lists_tensors_and_fields():
    samples = [{"a": [1, 2], "b": 0}, {"a": torch.tensor([[3]]), "b": 0}, {"a": [], "b": 0}, {"a": np.uint64([4])}]
    assert as_lists(fs.FluidWrapper(samples).blocks(2, field="a")) == [[1, 2], [3, 4]]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_mix_of_blocks_weighs_tokens_and_resumes_by_seeking(shards, streamed):
    urls = [f"pipe:cat {url}" for url in shards] if streamed else shards

    def loader(workers):
        first, second = tokens(urls[:2], 50).blocks(16, EOS), tokens(urls[2:], 50).blocks(16, EOS + 1)
        mixed = fs.mix([first, second.map(lambda block: -block)], [3, 1], seed=0, epoch_size=1200)
        return fs.DataLoader(mixed, 8, num_workers=workers)

    unbroken, batches, states = loader(0), [], []
    for batch in itertools.chain(unbroken, unbroken):
        batches.append(batch.tolist())
        states.append(saved(unbroken))
    blocks = np.concatenate(batches)
    assert (blocks.sum(1) > 0).sum() == 1800
    # Each part goes on across epochs, so what it gave, end to end, is whole documents.
    text = blocks[blocks.sum(1) > 0].ravel()
    documents = np.split(text, np.flatnonzero(text == EOS) + 1)[:-1]
    assert all(found[:-1].tolist() == document(int(found[0])).tolist() for found in documents)
    assert sorted(found[0] for found in documents[:503]) == list(range(503))
    assert [part.samples for part in unbroken.stats.parts] == [900, 300]
    for cut, workers in (3, 0), (149, 0), (190, 2):
        (again := loader(workers)).load_state_dict(states[cut])
        assert as_lists(itertools.chain(again, again))[: 299 - cut] == batches[cut + 1 :]


SIZES = {
    "chat": lambda draw: draw.lognormal(5.5, 0.9, 20_000).clip(1, 4096).astype(int),
    "uniform": lambda draw: draw.integers(1, 4097, 20_000),
    "seconds": lambda draw: draw.uniform(20, 600, 20_000),
    "tiny": lambda draw: draw.integers(0, 30, 60_000),
}


@pytest.mark.parametrize("name", SIZES)
def test_bins_are_full_and_budgets_pad_little(name):
    sizes = SIZES[name](np.random.default_rng(0)).tolist()
    numbers = fs.FluidWrapper(range(len(sizes)))
    bins = list(numbers.binned(4096, sizes.__getitem__))
    batches = list(numbers.budgeted(4096, sizes.__getitem__, None))
    assert sorted(itertools.chain(*bins)) == sorted(itertools.chain(*batches)) == list(range(len(sizes)))
    assert max(sum(sizes[at] for at in group) for group in bins) <= 4096 + 1e-9
    assert sum(sizes) >= 0.97 * 4096 * len(bins)
    areas = [len(group) * max(sizes[at] for at in group) for group in batches]
    assert max(areas) <= 4096
    assert sum(sizes) >= 0.9 * sum(areas)


@pytest.mark.parametrize("stage", [fs.binned, fs.budgeted])
def test_groups_are_the_same_in_the_pool_and_after_any_cut(shards, stage):
    dataset = tokens(shards, 100).compose(stage(220, len, lambda group: np.array([ids[0] for ids in group], int)))
    expected, states = as_lists(dataset), []
    dataset.set_epoch(0)
    loader = fs.DataLoader(dataset, None, num_workers=2)
    for step, batch in enumerate(loader):
        assert batch.tolist() == expected[step] == list(map(int, loader.last_keys))
        states.append(saved(loader))
    assert len(states) == len(expected)
    for cut in [*range(0, len(states), 23), len(states) - 2]:
        (again := fs.DataLoader(dataset, None)).load_state_dict(states[cut])
        assert as_lists(again) == expected[cut + 1 :]


def test_large_samples_that_waited_are_whole_and_the_programs_own(shards):
    dataset = tokens(shards[:1]).map(lambda ids: np.repeat(ids, 500)).binned(200_000, len)
    arrays = [array.numpy() for group in fs.DataLoader(dataset, None, num_workers=2) for array in group]
    assert sorted(array[0] for array in arrays) == list(range(COUNTS[0]))
    assert all(np.array_equal(array, np.repeat(document(int(array[0])), 500)) for array in arrays)


def test_resuming_measures_only_the_last_rounds_again(shards):
    measured = []
    dataset = tokens(shards, 100).repeat(6).budgeted(200, lambda ids: measured.append(1) or len(ids))
    loader = fs.DataLoader(dataset, None)
    states = [saved(loader) for _ in loader]
    loader.load_state_dict(states[-200])
    measured.clear()
    next(iter(loader))
    assert 0 < len(measured) < 1000


def test_ranks_take_similar_sizes_in_a_step_and_resume_from_one_state(shards):
    def work(rank):
        warnings.simplefilter("ignore")
        loader, longest, states = fs.DataLoader(tokens(shards, 100).budgeted(200, len), None), [], []
        for values, _ in in_lockstep(loader):
            longest.append(values.shape[1])
            states.append(saved(loader))
        loader.load_state_dict(from_rank_0(states[70]))
        assert [values.shape[1] for values, _ in in_lockstep(loader)] == longest[71:]
        return longest

    assert np.corrcoef(np.log(on_ranks(work, 2)))[0, 1] > 0.85


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_is_too_large_goes_to_the_handler_by_name(shards, workers):
    large = [number for number in range(sum(COUNTS)) if len(document(number)) > 120]
    with pytest.raises(ValueError, match=f"sample '{large[0]:06d}' has size .* budget allows 0 to 120"):
        list(fs.DataLoader(tokens(shards).budgeted(120, len), None, num_workers=workers))
    loader = fs.DataLoader(
        tokens(shards).binned(120, len, len, handler=fs.ignore_and_continue), None, num_workers=workers
    )
    assert sum(loader) + len(large) == sum(COUNTS)
    assert loader.stats.skipped == len(large)
    loader = fs.DataLoader(tokens(shards).binned(120, len, len, handler=fs.ignore_and_stop), None, num_workers=workers)
    assert sum(loader) == large[0]


def test_an_endless_dataset_in_which_nothing_fits_raises(shards):
    dataset = tokens(shards, resampled=True).binned(0.5, len, handler=fs.ignore_and_continue)
    for items in dataset, fs.DataLoader(dataset, None):
        with pytest.raises(RuntimeError):
            next(iter(items))


def test_padding_is_that_of_torch():
    samples = [{"x": torch.rand(n, 2), "labels": list(range(n)), "rate": 8, "text": "a"} for n in (3, 0, 5)]
    batch = fs.padded_collation_fn(samples, pad={"labels": -100})
    pad = torch.nn.utils.rnn.pad_sequence
    assert torch.equal(batch["x"], pad([sample["x"] for sample in samples], True))
    assert batch["labels"].tolist() == pad([torch.arange(n) for n in (3, 0, 5)], True, -100).tolist()
    assert (batch["labels_lengths"].tolist(), batch["x_lengths"].tolist()) == ([3, 0, 5], [[3, 2], [0, 2], [5, 2]])
    assert (batch["rate"].tolist(), batch["text"]) == ([8] * 3, ["a"] * 3)
    images, sizes, names = fs.padded_collation_fn([(np.ones((1, 2)), "a"), (np.ones((2, 1)), "b")])
    assert (images.tolist(), sizes.tolist()) == ([[[1, 1], [0, 0]], [[1, 0], [1, 0]]], [[1, 2], [2, 1]])
    assert names == ["a", "b"]
    with pytest.raises(ValueError, match="cannot pad arrays of uint16 with -100"):
        fs.padded_collation_fn([np.uint16([1])], pad=-100)
    with pytest.raises(ValueError, match=r"pad names \['label'\]"):
        fs.padded_collation_fn(samples, pad={"label": -100})


@pytest.mark.parametrize("workers", [None, 2])
def test_each_bucket_has_its_own_batch_size(shards, workers):
    dataset = tokens(shards).map(len).bucketed([16, 8, 2], int, boundaries=[10, 40], partial=False)
    batches = as_lists(dataset if workers is None else fs.DataLoader(dataset, None, num_workers=workers))
    assert {(len(batch), (n > 10) + (n > 40)) for batch in batches for n in batch} == {(16, 0), (8, 1), (2, 2)}
    with pytest.raises(ValueError, match=r"batch sizes for \['a'\], but a sample's key is 'b'"):
        list(fs.FluidWrapper("ab").bucketed({"a": 2}, str))


@pytest.mark.parametrize("kind", [fs.DataLoader, torch.utils.data.DataLoader])
def test_weights_follow_their_schedule_across_epochs_and_a_resume(shards, kind):
    def loader(workers=2):
        parts = [fs.WebDataset(part).map(lambda sample: int(sample["__key__"])) for part in (shards[:1], shards[2:])]
        mixed = fs.mix(parts, {0: [1, 0], 400: [1, 3], 1200: [0, 1]}, seed=0, epoch_size=800)
        return kind(mixed, 10, num_workers=workers)

    unbroken = loader()
    numbers = torch.cat([*unbroken, *unbroken])
    assert [(stretch < 500).sum() for stretch in numbers.split([400, 800, 400])] == [400, 200, 0]
    if kind is fs.DataLoader:
        first = (numbers[800:] < 500).sum()
        assert unbroken.stats.parts == [(first, 600 / 500), (800 - first, 1000 / 997)]
        list(itertools.islice(broken := loader(0), 30))
        (again := loader(0)).load_state_dict(saved(broken))
        assert torch.equal(torch.cat([*again, *again]), numbers[300:])


def test_a_mix_that_runs_whole_counts_its_parts():
    loader = fs.DataLoader(fs.mix(["ab", "c"], [3, 1], epoch_size=8).compose(iter), 2)
    assert len(list(loader)) == 4
    assert loader.stats.parts == [(6, None), (2, None)]


def firsts(items):
    """The documents that begin in these blocks or groups."""
    return [number for item in items for number in np.concatenate(list(item)).tolist() if number < 2000]


def mixed_blocks(shards, weights=(1, 1), **options):
    parts = [tokens(part, **options).blocks(16, EOS) for part in (shards[:1], shards[2:])]
    return fs.mix(parts, weights, seed=0, epoch_size=200)


@pytest.mark.parametrize("packs", ["parts", "mix"])
def test_new_weights_on_resuming_repeat_and_lose_nothing(shards, packs):
    def loader(weights):
        if packs == "parts":
            return fs.DataLoader(mixed_blocks(shards, weights), 8)
        mixed = fs.mix([tokens(shards[:1]), tokens(shards[2:])], weights, seed=0, epoch_size=1100)
        return fs.DataLoader(mixed.binned(200, len), None)

    seen = firsts(itertools.islice(before := loader([1, 1]), 3))
    (after := loader([1, 9])).load_state_dict(saved(before))
    seen = sorted(seen + firsts(after))
    first = sum(number < 500 for number in seen)
    assert seen == [*range(first), *range(503, 503 + len(seen) - first)]
    assert len(seen) - first > 0.55 * len(seen)


def test_leaving_epochs_of_a_mix_of_blocks_early_repeats_nothing(shards):
    loader = fs.DataLoader(mixed_blocks(shards), 8)
    seen = firsts(batch for _ in range(3) for batch in itertools.islice(loader, 5))
    assert len(seen) == len(set(seen)) > 50


@pytest.mark.parametrize("mixed", [False, True])
def test_epochs_that_cannot_go_on_reach_all_of_an_unshuffled_dataset(shards, mixed):
    dataset = mixed_blocks(shards) if mixed else tokens(shards).blocks(16, EOS).with_epoch(200)
    assert len(set(firsts(block[None] for _ in range(30) for block in dataset))) > 1100


def test_other_sizes_on_resuming_lose_nothing(shards):
    before, after = (
        fs.DataLoader(tokens(shards).binned(999, size), None) for size in (len, lambda ids: 9 + ids[0] % 7)
    )
    seen = []
    for group in before:
        seen += firsts([group])
        if (mark := json.loads(saved(before)["details"])["places"]["0"]["marks"][-1])[1] > 3 and not mark[3]:
            break
    after.load_state_dict(saved(before))
    with pytest.warns(UserWarning, match="sizes are not those from before"):
        assert set(seen + firsts(after)) == set(range(sum(COUNTS)))


def test_only_what_loses_everything_after_a_packer_is_hopeless(shards, monkeypatch):
    monkeypatch.setattr(fs.stages.handlers, "HOPELESS_LOSSES", 100)
    endless = tokens(shards[:1], resampled=True)
    assert len(next(iter(fs.DataLoader(endless.select(lambda ids: ids[0] < 50).binned(200, len, len), 2)))) == 2
    with pytest.raises(RuntimeError, match="every sample"):
        next(iter(fs.DataLoader(endless.binned(400, len).map(float, handler=fs.ignore_and_continue), None)))


def test_epochs_after_a_stop_do_not_depend_on_the_workers(shards):
    def epochs(workers):
        stopping = mixed_blocks(shards).map(lambda block: block * (1 // int(block[0] % 37 > 0)), fs.ignore_and_stop)
        loader = fs.DataLoader(stopping, 3, num_workers=workers)
        return [as_lists(loader) for _ in range(3)]

    assert epochs(0) == epochs(2)


def test_usual_mistakes_are_named(shards):
    for dataset in tokens(shards).budgeted(200, len), tokens(shards).binned(200, len):
        with pytest.raises(ValueError, match="batch_size=None"):
            next(iter(fs.DataLoader(dataset)))
    with pytest.raises(ValueError, match="before decode"):
        next(iter(fs.WebDataset(shards).decode().join(shards)))
    with pytest.warns(UserWarning, match="all 1,500 samples were left out"):
        assert not list(fs.DataLoader(tokens(shards).blocks(10**6)))


def test_endless_samples_of_no_size_still_fill_a_bin():
    assert len(next(iter(fs.FluidWrapper(itertools.count()).binned(8, lambda number: 0)))) < 200_000
