"""Members to samples, against webdataset; odd and damaged shards."""

import os
import tarfile

import pytest
import webdataset
from shardlib import make_shards, special, write_tar

import fastshard
from fastshard import ShardError, WebDataset


def keys(dataset):
    return [sample["__key__"] for sample in dataset]


@pytest.mark.parametrize(
    "options", [{}, {"select_files": lambda name: "cls" not in name}, {"rename_files": lambda name: name + ".x"}]
)
def test_samples_equal_webdatasets(tmp_path, options):
    names = ["a.JPG", "a.seg.png", "a.cls", "README", "./b.txt", "d.v1/c.cls", "d.v1/c.txt", "__meta__/e.txt", "é.é"]
    members = [special("d.v1", tarfile.DIRTYPE), *[(name, os.urandom(20_000 * i)) for i, name in enumerate(names)]]
    path = write_tar(tmp_path / "a.tar", members)
    expected = list(webdataset.WebDataset(path, shardshuffle=False, **options))
    assert list(WebDataset(path, **options)) == [
        {k: v for k, v in s.items() if k != "__local_path__"} for s in expected
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_shards_are_counted_and_reported(tmp_path, workers):
    paths = make_shards(tmp_path, [5, 5, 5, 5])
    os.truncate(paths[1], 2048 * 3 + 600)
    os.remove(paths[2])
    dataset = WebDataset(paths, handler=fastshard.ignore_and_continue).decode().to_tuple("cls")
    loader = fastshard.DataLoader(dataset, batch_size=4, num_workers=workers)
    with pytest.warns(UserWarning, match="skipped 2 samples or damaged shards"):
        assert sorted(int(label) for (labels,) in loader for label in labels) == [*range(8), *range(15, 20)]
    assert (loader.stats.samples, loader.stats.skipped) == (13, 2)
    with pytest.raises(ShardError, match="shard-001"):
        list(fastshard.DataLoader(WebDataset(paths), batch_size=2, num_workers=workers))


def test_interleaved_samples_of_every_size_keep_their_own_bytes(tmp_path):
    sizes = [0, 1, 511, 512, 3000, 20_000, 40_000, *[700] * 80]
    files = {f"{shard}-{n}": os.urandom(size) for shard in range(5) for n, size in enumerate(sizes * 2)}
    paths = [
        write_tar(tmp_path / f"{shard}.tar", [(f"{key}.bin", data) for key, data in files.items() if key[0] == shard])
        for shard in "01234"
    ]
    dataset = WebDataset(paths, shardshuffle=True, seed=0).shuffle(50)
    batches = fastshard.DataLoader(dataset, batch_size=300, collate_fn=list)
    found = [(sample["__key__"], sample["bin"]) for batch in batches for sample in batch]
    assert sorted(found) == sorted(files.items())


def test_sources(tmp_path):
    paths = make_shards(tmp_path, [1, 1, 1])
    patterns = [f"{tmp_path}/shard-{{000..002}}.tar", "::".join(paths), f"{tmp_path}/*.tar", tmp_path, tuple(paths)]
    for urls in [*patterns, [f"file://{path}" for path in paths]]:
        assert keys(WebDataset(urls)) == ["000000", "000001", "000002"]
    odd = write_tar(tmp_path / "a {1,2} #?;::$[x].tar", [("k.x", b"")])
    assert keys(WebDataset(odd)) == ["k"]
    with pytest.raises(FileNotFoundError, match="no shard matches"):
        WebDataset(f"{tmp_path}/val-*.tar")
    with pytest.raises(FileNotFoundError, match=r"missing\.tar"):
        list(WebDataset(tmp_path / "missing.tar"))


def test_no_samples_is_an_error_unless_allowed(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("README", b"")])
    for dataset in (WebDataset(path), WebDataset(path, resampled=True), WebDataset(path).repeat()):
        with pytest.raises(ValueError, match="no samples found"):
            list(dataset)
    assert list(WebDataset(path, empty_check=False)) == []
