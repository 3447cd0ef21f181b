"""A join must give what one merged set of shards would."""

import gzip
import itertools
import json
import os
import random
from collections import Counter

import pytest
import torch
from routes import PLACES, store
from shardlib import make_shards, tar_bytes, text_fields, write_tar

import fastshard
from fastshard import DataLoader, ShardDataset, ShardError, WebDataset
from fastshard.shards import joining
from fastshard.shards.partners import Partners

BOUNDS = [0, 40, 80, 83, 123, 140, 180, 203]  # of `shards`
PARALLEL = [range(*pair) for pair in itertools.pairwise(BOUNDS)]
SCATTERED = [random.Random(0).sample(range(250), 250)[part::4] for part in range(4)]


def extra_fields(number):
    return {"txt": b"new caption %d" % number, "emb": bytes([number]) * number}


def archives(layout, fields=extra_fields):
    return {
        f"extra-{shard}": tar_bytes((f"{n:06d}.{name}", data) for n in numbers for name, data in fields(n).items())
        for shard, numbers in enumerate(layout)
    }


def written(folder, layout, fields=extra_fields):
    for name, data in archives(layout, fields).items():
        (folder / f"{name}.tar").write_bytes(data)
    return [str(folder / f"extra-{shard}.tar") for shard in range(len(layout))]


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    return make_shards(
        tmp_path_factory.mktemp("merged"), map(len, PARALLEL), lambda n: text_fields(n) | extra_fields(n)
    )


def plain(samples):
    return [{**sample, "__url__": os.path.basename(sample["__url__"])} for sample in samples]


def shuffled(urls):
    return WebDataset(urls, shardshuffle=True, seed=3).shuffle(20)


def loader(dataset, workers=0):
    return DataLoader(dataset, batch_size=16, num_workers=workers, collate_fn=plain)


def downloads(nginx):
    return Counter(r.path for r in nginx.requests() if r.method == "GET" and r.path.endswith(".tar"))


class Heard(list):
    def __call__(self, error):
        self.append(error)
        return True


@pytest.mark.parametrize("layout", [PARALLEL, SCATTERED], ids=["parallel", "scattered"])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_batches_and_resuming_are_those_of_merged_shards(shards, merged, nginx, place, indexed, layout):
    dataset = shuffled(shards).join(store(nginx, place, archives(layout), indexed).values())
    expected, ours = list(loader(shuffled(merged))), loader(dataset, workers=2 * (not indexed))
    batches = iter(ours)
    assert len(ours) == 13 and [next(batches) for _ in range(5)] == expected[:5]
    state = json.loads(json.dumps(ours.state_dict()))
    assert list(batches) == expected[5:]
    (again := loader(dataset)).load_state_dict(state)
    assert list(again) == expected[5:]
    assert list(downloads(nginx).values()) == [1] * len(layout) * (place == "http")


def test_in_a_mix_under_torchs_loader_and_by_position(shards, merged, tmp_path):
    extra = written(tmp_path, SCATTERED)
    joined = WebDataset(shards).join(extra)
    assert list(loader(fastshard.mix([joined], seed=0), 2)) == list(loader(fastshard.mix([WebDataset(merged)], seed=0)))
    batches = torch.utils.data.DataLoader(joined, batch_size=7, num_workers=2, collate_fn=plain)
    expected = plain(WebDataset(merged))
    assert sorted((sample for batch in batches for sample in batch), key=lambda sample: sample["__key__"]) == expected
    assert plain(ShardDataset(shards).join(extra)) == expected


def test_parallel_shards_are_fetched_only_when_needed(shards, nginx):
    urls = list(store(nginx, "http", archives([PARALLEL[0], PARALLEL[1][1:], *PARALLEL[2:]])).values())
    assert len(list(WebDataset(shards[0]).join(urls))) == 40
    assert len(list(iter(WebDataset(shards[1]).join(urls, fastshard.ignore_and_continue, parallel=True)))) == 39
    assert downloads(nginx) == {"/extra-0.tar": 1, "/extra-1.tar": 1}


@pytest.mark.filterwarnings("ignore:handlers skipped")
def test_a_missing_key_goes_to_the_handler_by_name(shards, tmp_path):
    extra = written(tmp_path, [[number for number in numbers if number not in (5, 130)] for numbers in PARALLEL])
    with pytest.raises(KeyError, match=r"nothing for sample '000005' of .*shard-000.tar in .*extra-0.tar and 6 more"):
        list(WebDataset(shards).join(extra))
    ours = loader(WebDataset(shards).join(extra, heard := Heard()))
    assert [int(sample["cls"]) for batch in ours for sample in batch] == [n for n in range(203) if n not in (5, 130)]
    assert ours.stats.skipped == 2 and ["'000130'" in str(error) for error in heard] == [False, True]
    assert len(list(WebDataset(shards).join(extra, fastshard.ignore_and_stop))) == 5


@pytest.fixture(params=["tables", "catalog"])
def either_search(request, monkeypatch):
    if request.param == "catalog":  # as under a random sampler
        monkeypatch.setattr(joining, "MAX_OPEN", 0)
        monkeypatch.setattr(joining, "_MOST_ROWS", 0)


def restarting(folder, name, keys):
    return [
        write_tar(folder / f"{name}-{shard:05d}-of-00002.tar", [(f"{key}.{name}", b"%d" % shard) for key in own])
        for shard, own in enumerate(keys)
    ]


def test_keys_that_restart_go_by_the_shards_number(tmp_path, either_search):
    main, heard = restarting(tmp_path, "cls", ["abcd", "abcd"]), Heard()
    extra = restarting(tmp_path, "txt", ["dcba", "abd"])[::-1]
    dataset = ShardDataset(main).join(extra)
    assert all(dataset[at]["txt"] == dataset[at]["cls"] for at in [0, 4, 1, 5, 3, 7] * 10)
    with pytest.raises(KeyError, match=r"nothing for sample 'c' of .* in \S*txt-00001"):
        dataset[6]  # and not the first shard's 'c'
    os.rename(extra[0], other := tmp_path / "other.tar")
    assert len(list(WebDataset(main).join([other, extra[1]], heard))) == 4
    assert len(heard) == 4 and all("cannot tell which" in str(error) for error in heard)


def test_a_key_that_is_there_twice_is_ambiguous(shards, tmp_path):
    for layout in ([[80, 81, 82, 1, 2], [3, 4, 5, 81]], [[], [], [80, 81, 82, 81]]):
        with pytest.raises(ValueError, match=r"sample '000081' of .* more than once"):
            list(WebDataset(shards[2]).join(written(tmp_path, layout)))


def test_partners_go_by_the_last_numbers():
    partners = Partners(
        ["v2/part1/0.tar.bz2", "v2/part2/0.tar", "http://127.0.0.1/7.tar?v=1", "pipe:cat 008.tar -", "x"]
    )
    names = "part2/000.tar", "part1/a-0-of-9.tar", "part3/0.tar", "img_07.tar.gz", "8.tar", "1.tar", "y.tar", None
    assert list(map(partners.of, names)) == [1, 0, None, 2, 3, None, None, None]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_damaged_or_absent_shard_goes_to_the_handler(shards, tmp_path, compress):
    extra, heard = written(tmp_path, PARALLEL), Heard()
    os.remove(extra[2])
    (tmp_path / "extra-4.tar").write_bytes(compress(archives(PARALLEL)["extra-4"][: 10 * 2048 + 700]))
    assert len(list(WebDataset(shards).join(extra, heard))) == 203 - len(heard)
    assert Counter(map(type, heard)) == {FileNotFoundError: 3, ShardError: 7}
    with pytest.raises(KeyError, match=r"Not all could be read.*extra-2.tar"):
        list(WebDataset(write_tar(tmp_path / "loose.tar", [("000081.cls", b"1")])).join(extra))


@pytest.mark.parametrize("place", ["file", "gzip", "pipe", "http"])
def test_rewritten_shards_are_not_served_from_the_cache(shards, nginx, place):
    for turn, caption in enumerate([b"old", b"new"]):
        urls = store(nginx, place, archives(SCATTERED, lambda number, caption=caption: {"txt": caption})).values()
        for path in nginx.root.iterdir():
            os.utime(path, (1e9 + turn,) * 2)  # nginx's tags are good to a second
        assert {sample["txt"] for sample in WebDataset(shards).join(urls)} == {caption}


def test_a_corrupt_copy_fails_its_checksum_and_is_fetched_again(shards, nginx, tmp_path):
    dataset = WebDataset(shards[2]).join(store(nginx, "http", archives(PARALLEL), True).values(), cache_dir=tmp_path)
    expected = list(dataset)
    (copy,) = (tmp_path / "joins").iterdir()
    copy.write_bytes(copy.read_bytes().replace(b"caption 81", b"caption 18"))
    with pytest.raises(ShardError, match="sample '000081' does not match"):
        list(dataset)
    assert list(dataset) == expected


@pytest.mark.parametrize("indexed", [False, True])
def test_shards_larger_than_the_cache(shards, merged, nginx, tmp_path, indexed):
    urls = store(nginx, "http", archives(SCATTERED), indexed).values()
    anonymous = WebDataset(shards[0]).map(lambda sample: {"cls": sample["cls"]})
    found = [sample["emb"] for sample in anonymous.join(urls, cache_dir=tmp_path, cache_size=200_000)]
    assert found == [sample["emb"] for sample in WebDataset(merged[0])]
    assert sum(path.stat().st_size for path in (tmp_path / "joins").iterdir()) <= 200_000
    assert downloads(nginx).total() == (40 if indexed else 4)


def test_a_cache_that_cannot_be_written_is_done_without(shards, merged, nginx, tmp_path):
    (tmp_path / "file").touch()
    urls = store(nginx, "gzip", archives(SCATTERED)).values()
    assert plain(WebDataset(shards).join(urls, cache_dir=tmp_path / "file")) == plain(WebDataset(merged))


def test_an_epoch_leaves_no_descriptor_open(shards, nginx):
    dataset = WebDataset(shards).join(store(nginx, "gzip", archives(SCATTERED)).values())
    before = os.listdir("/proc/self/fd")
    assert len(list(dataset)) == 203
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_misplaced_joins_are_refused(shards):
    with pytest.raises(TypeError, match="before to_tuple"):
        list(WebDataset(shards).to_tuple("cls").join(shards, fastshard.ignore_and_continue))
    with pytest.raises(TypeError, match="one list or pattern"):
        WebDataset(shards).join(shards[0], shards[1])
