"""What a user's stage earns by declaring itself, and what one that does not is told."""

import itertools
import threading

import pytest

import fastshard as fs


class Pairs(fs.Stage):
    window = 10

    def run(self, source):
        return (sum(pair, ()) for pair in zip(source, source))

    def count(self, items):
        return items // 2


def numbers(urls):
    return fs.WebDataset(urls, shardshuffle=False).decode().to_tuple("cls")


def rows(loader):
    return [row for batch in loader for row in zip(*(column.tolist() for column in batch))]


@pytest.mark.filterwarnings("error:resuming by replay")
def test_a_declared_stage_has_a_length_any_workers_and_a_seek(shards):
    def loader(workers):
        return fs.DataLoader(numbers(shards).compose(Pairs()), 4, num_workers=workers)

    expected = [(label, label + 1) for label in range(0, 202, 2)]
    assert rows(loader(0)) == rows(loader(3)) == list(numbers(shards).compose(Pairs())) == expected
    first = loader(2)
    assert len(first) == 26
    rows(itertools.islice(first, 11))
    (again := loader(0)).load_state_dict(first.state_dict())
    assert rows(again) == expected[44:]


class Stateful(fs.select):
    def run(self, source):
        return itertools.islice(source, 5)


def twice(samples):
    return (sample for sample in samples for _ in range(2))


@pytest.mark.parametrize(("stage", "name"), [(twice, "twice"), (Stateful(bool), "stateful"), (fs.slice(5), "slice")])
def test_explain_says_which_stage_forces_a_replay(shards, capsys, stage, name):
    fs.DataLoader(numbers(shards).compose(stage)).explain()
    assert f"resuming replays the epoch so far, since stage {name}" in capsys.readouterr().out
    fs.DataLoader(numbers(shards).compose(Pairs())).explain()
    assert "resuming jumps to the saved batch" in capsys.readouterr().out


def test_a_wrong_window_is_refused(shards):
    (stage := Pairs()).window = 0
    with pytest.raises(ValueError, match=r"window of .*Pairs.* is 0"):
        list(numbers(shards).compose(stage))


def test_samples_that_only_collation_makes_picklable_are_not_lost(shards):
    dataset = numbers(shards).select(lambda s: s[0] % 3).map(lambda s: (s[0], threading.Lock()))
    dataset = dataset.map(lambda s: s if s[0] % 50 else None)
    loader = fs.DataLoader(dataset, 8, num_workers=2, collate_fn=lambda samples: [label for label, _ in samples])
    assert sorted(itertools.chain(*loader)) == [label for label in range(203) if label % 3 and label % 50]


def test_the_info_stage_prints_no_password(capsys):
    list(fs.info(width=99)([{"__url__": "https://me:hunter2@example.org/a.tar"}]))
    assert "__url__ 'https://example.org/a.tar'" in capsys.readouterr().err


def test_where_those_would_be_dropped_it_raises(shards):
    dataset = numbers(shards).map(lambda s: (s[0], threading.Lock()) if s[0] % 3 else None)
    with pytest.raises(TypeError, match="cannot be pickled"):
        list(fs.DataLoader(dataset, 8, num_workers=1, drop_last=True, collate_fn=len))


def test_a_stray_stop_in_the_collation_of_buckets_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(fs.FluidWrapper(range(8)).bucketed(2, bool, collation_fn=lambda samples: next(iter(()))))
