"""Members to samples, against webdataset; odd and damaged shards."""

import os
import tarfile

import pytest
import webdataset
from shardlib import make_shards, special, tar_bytes, write_tar

import fastshard
from fastshard import ShardError, WebDataset


def contents(dataset):
    return [{field: value for field, value in sample.items() if field != "__url__"} for sample in dataset]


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


def test_hidden_files_are_no_samples(tmp_path):
    names = ["d/._a.jpg", "d/a.jpg", "d/.DS_Store", "d/._a.txt", "d/a.txt", ".DS_Store"]
    path = write_tar(tmp_path / "a.tar", [(name, b"x") for name in names], pax_headers={"comment": "abc"})
    assert contents(WebDataset(path)) == [{"__key__": "d/a", "jpg": b"x", "txt": b"x"}]


def test_scattered_fields_join_their_sample(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.jpg", b"1"), ("b.jpg", b"2"), ("a.txt", b"3"), ("b.txt", b"4")])
    assert list(WebDataset(path).to_tuple("__key__ jpg txt")) == [("a", b"1", b"3"), ("b", b"2", b"4")]


def test_a_key_that_returns_with_the_same_fields_is_a_new_sample(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.x", b"1"), ("b.x", b"2"), ("a.x", b"3")])
    assert list(WebDataset(path).to_tuple("__key__ x")) == [("a", b"1"), ("b", b"2"), ("a", b"3")]


def test_links_read_as_their_targets(tmp_path):
    members = [
        special("d/a.x", tarfile.SYMTYPE, "../c.x"),
        ("c.x", b"1"),
        special("e.x", tarfile.LNKTYPE, "c.x"),
        special("f.x", tarfile.SYMTYPE, "/elsewhere"),
    ]
    samples = iter(WebDataset(write_tar(tmp_path / "a.tar", members)).to_tuple("__key__ x"))
    assert [next(samples) for _ in range(3)] == [("d/a", b"1"), ("c", b"1"), ("e", b"1")]
    with pytest.raises(ShardError, match=r"'f.x' is a link to '/elsewhere'"):
        next(samples)


def test_a_duplicate_field_raises_and_can_be_skipped(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.x", b"1"), ("b.x", b"2"), ("b.X", b"3"), ("c.x", b"4")])
    with pytest.raises(ShardError, match="'b' has field 'x' twice"):
        list(WebDataset(path))
    assert keys(WebDataset(path, handler=fastshard.ignore_and_continue)) == ["a", "c"]


def test_a_cut_shard_never_delivers_a_partial_sample(tmp_path):
    data = tar_bytes([(f"{key}.{field}", b"x" * 600) for key in "abc" for field in ("jpg", "txt")])
    whole = [{"__key__": key, "jpg": b"x" * 600, "txt": b"x" * 600} for key in "abc"]
    for cut in range(0, 6 * 1536 + 1024, 512):
        (tmp_path / "cut.tar").write_bytes(data[:cut])
        delivered = []
        with pytest.raises(ShardError, match=r"cut\.tar"):
            for sample in WebDataset(tmp_path / "cut.tar"):
                delivered += contents([sample])
        assert delivered == whole[: max(0, min(2, (cut - 512) // 3072))]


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


def test_a_shard_that_changes_while_it_is_read_raises(tmp_path):
    (path,) = make_shards(tmp_path, [2000])
    samples = iter(WebDataset(path))
    next(samples)
    os.truncate(path, 1 << 20)
    with pytest.raises(ShardError, match=r"shard-000\.tar"):
        list(samples)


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
