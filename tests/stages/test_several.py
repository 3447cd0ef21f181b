import pytest
from shardlib import make_shards

import fastshard as fs

pytestmark = pytest.mark.filterwarnings("ignore:.*in this epoch of")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return fs.WebDataset(make_shards(tmp_path_factory.mktemp("several"), [30, 20])).decode()


def doubled(samples):
    for sample in samples:
        sample["cls"] = 2 * sample["cls"] + 0 // (sample["cls"] - 17)
    return samples


def test_the_function_gets_lists_and_the_dataset_keeps_its_length_and_keys(dataset):
    mapped = dataset.map_batched(lambda samples: [{"among": len(samples)} for _ in samples], size=8)
    assert len(mapped) == 50
    assert [(int(sample["__key__"]), sample["among"]) for sample in mapped] == [
        (number, 8 if number < 48 else 2) for number in range(50)
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_sample_at_fault_is_skipped_and_the_rest_are_mapped_once(dataset, workers):
    loader = fs.DataLoader(dataset.map_batched(doubled, handler=fs.ignore_and_continue), 10, num_workers=workers)
    assert [n for batch in loader for n in batch["cls"].tolist()] == [2 * n for n in range(50) if n != 17]
    assert loader.stats.skipped == 1


def test_an_error_names_the_sample_at_fault(dataset):
    with pytest.raises(ZeroDivisionError, match="000017"):
        list(fs.DataLoader(dataset.map_batched(doubled), 10))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda samples: samples[:1], "got 1 results"),
        (lambda samples: {"input_ids": samples, "size": 1}, "a value for each sample"),
        (lambda samples: [len(*samples)], "exactly one argument"),
    ],
)
def test_a_fault_of_the_function_is_not_skipped(dataset, f, message):
    with pytest.raises(TypeError, match=message):
        list(dataset.map_batched(f, handler=fs.ignore_and_continue))


def test_a_handler_skips_in_a_pipeline_that_runs_whole():
    numbers = fs.FluidWrapper(range(10)).map_batched(
        lambda ns: [n + 0 // (n - 3) for n in ns], 9, fs.ignore_and_continue
    )
    assert [n for batch in fs.DataLoader(numbers, 2) for n in batch.tolist()] == [0, 1, 2, *range(4, 10)]


def test_columns_become_samples(dataset):
    rows = dataset.map_batched(lambda samples: {"a": [sample["cls"] for sample in samples], "b": ["b"] * len(samples)})
    assert list(rows) == [{"a": number, "b": "b", "__key__": f"{number:06d}"} for number in range(50)]
