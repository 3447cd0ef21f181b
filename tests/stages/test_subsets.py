"""A subset must behave as shards would that were written with those samples alone."""

import gzip
import json
import pickle
import random
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from groups import in_lockstep, on_ranks
from routes import PLACES, store, unchanged
from shardlib import make_shards, special, tar_bytes, write_tar

import fastshard
from fastshard import DataLoader, DataPipeline, ShardDataset, ShardError, SimpleShardList, WebDataset

# Of the 203 in `shards`. The third and the fifth shard keep nothing.
KEPT = [f"{n:06d}" for n in sorted(random.Random(0).sample([*range(80), *range(83, 123), *range(140, 203)], 61))]


def members(path, keys=None):
    with tarfile.open(path) as archive:
        return [(m.name, archive.extractfile(m).read()) for m in archive if keys is None or m.name[:6] in keys]


@pytest.fixture(scope="module")
def rewritten(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewritten")
    return [write_tar(folder / f"{number}.tar", members(path, KEPT)) for number, path in enumerate(shards)]


def keys(samples):
    return [sample["__key__"] for sample in samples]


def shuffled(urls, **options):
    return WebDataset(urls, shardshuffle=True, seed=3, **options).shuffle(20)


def loader(dataset, workers=0, **options):
    return DataLoader(dataset, batch_size=4, num_workers=workers, collate_fn=keys, **options)


def parquet(path, values, **options):
    pq.write_table(pa.table({"score": range(len(values)), "key": values}), path, row_group_size=7, **options)
    return path


ODD = ["", "a", "é/ß", "日本語", "a b", "x" * 300, "a"]
FORMS = {
    "list": list,
    "set": set,
    "dict": dict.fromkeys,
    "generator": iter,
    "numpy": np.array,
    "numpy scalars": lambda values: list(np.array(values)),
    "objects": lambda values: np.array(values, object),
    "arrow": pa.array,
    "sliced": lambda values: pa.array(["b", *values, "c"])[1:-1],
    "large": lambda values: pa.array(values, pa.large_string()),
    "view": lambda values: pa.array(values, pytest.importorskip("pyarrow", "16").string_view()),
    "dictionary": lambda values: pa.array(values).dictionary_encode(),
    "chunked": lambda values: pa.chunked_array([values[:3], [], values[3:]], pa.string()),
    "series": lambda values: pd.Series(values, index=range(50, 57), dtype=object),
    "arrow series": lambda values: pd.Series(values, dtype="string[pyarrow]"),
    "category": lambda values: pd.Series(values, dtype="category"),
    "frame": lambda values: pd.DataFrame({"key": values}),
    "table": lambda values: pa.table({"key": values}),
}


@pytest.mark.parametrize("form", FORMS)
def test_keys_come_in_any_form(form):
    samples = [{"__key__": key} for key in ["b", *ODD, "c", "key", "e/ß"]]
    assert keys(fastshard.FluidWrapper(samples).subset(FORMS[form](ODD))) == ODD


def test_a_large_set_holds_its_keys_and_no_others(tmp_path):
    chosen = {f"{number:09d}" for number in random.Random(1).sample(range(200_000), 70_000)}
    index = fastshard.subset(parquet(tmp_path / "k.parquet", list(chosen)[:100]), "key").keys.index
    assert all(map(index.holds_key, list(chosen)[:100]))
    index = fastshard.subset(pa.array(list(chosen))).keys.index
    assert set(filter(index.holds_key, map("{:09d}".format, range(200_000)))) == chosen


def test_keys_come_from_parquet_files(shards, nginx):
    paths = [parquet(nginx.root / f"part-{half}.parquet", KEPT[half::2]) for half in range(2)]
    for files in (
        paths,
        list(map(str, paths)),
        nginx.root,
        f"{nginx.root}/*.parquet",
        f"{nginx.url}/part-{{0,1}}.parquet",
    ):
        assert keys(WebDataset(shards).subset(files, column="key")) == KEPT


def test_bad_keys_are_named(shards, tmp_path):
    (tmp_path / "keys.csv").write_text("000001\n000002")
    (tmp_path / "keys.txt").write_text("000001\n000002", "utf-16")
    for given, column, kind, message in [
        (["a", 7], None, TypeError, "got 7, of type int.*leading zeros"),
        (np.arange(3), None, TypeError, "got 0, of type int"),
        ([b"a"], None, TypeError, "of type bytes"),
        (pd.Series(["a", None], dtype=object), None, TypeError, "missing values"),
        (pa.array(["a", None]), None, TypeError, "holds nulls"),
        (str.isdigit, None, TypeError, r"use select\(\)"),
        (parquet(tmp_path / "n.parquet", [5]), "key", TypeError, "column 'key' of .*n.parquet holds int64, such as 5"),
        (tmp_path / "n.parquet", None, ValueError, r"several columns.*\['score', 'key'\]"),
        (tmp_path / "n.parquet", "uid", ValueError, "no column 'uid'"),
        (tmp_path / "keys.csv", None, ValueError, "cannot read .*keys.csv as Parquet"),
        (tmp_path / "keys.txt", None, ValueError, "keys.txt are not UTF-8"),
        ("000001", None, FileNotFoundError, "single key in a list"),
    ]:
        with pytest.raises(kind, match=message):
            WebDataset(shards).subset(given, column)
    with pytest.raises(TypeError, match="before any batching"):
        list(WebDataset(shards).batched(2).subset(KEPT))


def hand_built(urls, *stages):
    front = SimpleShardList(urls), fastshard.split_by_node, fastshard.split_by_worker, fastshard.tarfile_to_samples()
    return DataPipeline(*front, *stages)


def test_a_subset_that_matches_nothing_shows_both_kinds_of_key(shards):
    wrong, message = ["000001.txt"], r"such as '000001.txt'\. A key in .*shard-000.tar is '000000'"
    for use in (
        lambda: len(WebDataset(shards).subset(wrong)),
        lambda: next(iter(WebDataset(shards, resampled=True).subset(wrong))),
        lambda: next(iter(WebDataset([f"pipe:cat {shards[0]}"]).subset(wrong))),
        lambda: next(iter(hand_built(shards, fastshard.subset(wrong)))),
        lambda: next(iter(torch.utils.data.DataLoader(WebDataset(shards).subset(wrong), num_workers=2))),
        lambda: ShardDataset(shards).subset(wrong),
    ):
        with pytest.raises(ValueError, match=message):
            use()
    assert list(WebDataset(shards, empty_check=False).subset([])) == []


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_batches_and_resuming_are_those_of_rewritten_shards(shards, rewritten, nginx, place, indexed):
    archives = {number: tar_bytes(members(path)) for number, path in enumerate(shards)}
    dataset = shuffled(list(store(nginx, place, archives, indexed).values())).decode().subset([*KEPT, "absent"])
    reference, ours = loader(shuffled(rewritten)), loader(dataset, workers=2 * indexed)
    if place == "file" or (indexed and place != "pipe"):
        assert (len(ours), dataset.num_samples) == (16, 61)
    expected, batches = list(reference), iter(ours)
    assert [next(batches) for _ in range(9)] == expected[:9]
    state = json.loads(json.dumps(ours.state_dict()))
    assert list(batches) == expected[9:]
    (again := loader(dataset)).load_state_dict(state)
    assert list(again) == expected[9:]
    assert list(again) == list(reference)


def test_a_state_belongs_to_its_subset(shards):
    next(iter(saved := loader(shuffled(shards).subset(KEPT))))
    loader(shuffled(shards).subset(np.array(KEPT[::-1] * 2))).load_state_dict(saved.state_dict())
    for other in (shuffled(shards), shuffled(shards).subset(KEPT[1:])):
        with pytest.raises(ValueError, match="subset"):
            loader(other).load_state_dict(saved.state_dict())


def test_subsets_intersect_and_leave_the_original_alone(shards):
    whole = WebDataset(shards)
    both = whole.subset(KEPT[:40]).to_tuple("__key__").subset(KEPT[30:])
    assert (len(whole), len(both), [key for (key,) in both]) == (203, 10, KEPT[30:40])
    assert keys(pickle.loads(pickle.dumps(whole.subset(KEPT)))) == keys(whole.compose(iter).subset(KEPT)) == KEPT


def test_a_mix_counts_what_is_kept(shards, rewritten):
    def mixed(first):
        return loader(fastshard.mix([first, shuffled(shards[2])], [61, 3], seed=1), workers=1)

    assert len(ours := mixed(shuffled(shards).subset(KEPT))) == 16
    assert list(ours) == list(mixed(shuffled(rewritten)))


@pytest.mark.parametrize(("kind", "start"), [(DataLoader, "spawn"), (torch.utils.data.DataLoader, "fork")])
def test_hand_built_pipelines_under_either_loader(shards, tmp_path, kind, start):
    notes = write_tar(tmp_path / "notes.tar", [(f"{key}.note", key.encode()) for key in KEPT])
    dataset = hand_built(shards, fastshard.join(notes), fastshard.subset(KEPT), fastshard.to_tuple("note"))
    found = kind(dataset, batch_size=None, num_workers=1 + (start == "fork"), multiprocessing_context=start)
    assert len(dataset) == 61
    assert sorted(note.decode() for (note,) in found) == KEPT


def test_a_worker_whose_shards_keep_nothing_is_no_error_and_keeps_step(shards):
    def read(dataset):
        return keys(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2, collate_fn=unchanged))

    assert read(WebDataset(shards).subset(KEPT[:3])) == KEPT[:3]
    assert len(read(WebDataset(shards).subset(KEPT[:3]).with_epoch(5))) == 10


def test_a_rank_that_cannot_keep_step_says_so(shards):
    streams = WebDataset([f"pipe:cat {path}" for path in shards], rank=1, world_size=2, seed=0).shuffle(5)
    with pytest.raises(ValueError, match="rank 1 hold nothing of"):
        next(iter(streams.subset(KEPT[:3]).with_epoch(5)))


def test_ranks_split_what_is_kept(shards, rewritten):
    def work(rank):
        return [list(in_lockstep(loader(data))) for data in (shuffled(shards).subset(KEPT), shuffled(rewritten))]

    ranks = on_ranks(work, 2)
    assert all(ours == expected and len(ours) == 8 for ours, expected in ranks)
    assert sorted(key for ours, _ in ranks for batch in ours for key in batch) == KEPT


def large(number):
    return {"bin": random.Random(number).randbytes(70_000), "cls": b"%d" % number}


def test_only_the_kept_samples_are_fetched(nginx):
    for path in make_shards(nginx.root, [30, 30, 30], large):
        fastshard.build_index(path)
    chosen = [0, 7, 8, 9, 29, 75]
    urls, names = f"{nginx.url}/shard-{{000..002}}.tar", [f"{number:06d}" for number in chosen]
    dataset = WebDataset(urls).subset(names)
    assert len(dataset) == 6
    assert [sample["bin"] for sample in dataset] == [large(number)["bin"] for number in chosen]
    sent = [request.sent for request in nginx.requests() if request.method == "GET" and request.path.endswith(".tar")]
    size = 512 + 70_144 + 512 + 512
    assert sorted(sent) == [size, size, size, 3 * size]
    assert keys(ShardDataset(urls).subset(names)) == names


def test_a_server_without_ranges_is_read_once_and_faults_are_retried(faulty):
    fastshard.build_index(make_shards(faulty.root, [30], large)[0])
    names = [f"{number:06d}" for number in range(0, 30, 3)]
    dataset = WebDataset(f"{faulty.url}/shard-000.tar").subset(names)
    faulty.always = {"ranges": False}
    assert keys(dataset) == names
    assert sum(request.method == "GET" and request.path.endswith(".tar") for request in faulty.requests()) == 2
    faulty.always, faulty.script = {}, [{}, {}, {}, {"drop": 5000}, {}, {"drop": 60_000}]
    assert keys(dataset) == names


@pytest.mark.parametrize("remote", [False, True])
def test_only_kept_samples_are_checked(nginx, remote):
    (path,) = make_shards(nginx.root, [4], large)
    fastshard.build_index(path)
    with open(path, "r+b") as file:
        file.seek(2 * 71_680 + 600)
        file.write(b"spoilt")
    dataset = WebDataset(f"{nginx.url}/shard-000.tar" if remote else path)
    assert keys(dataset.subset(["000001", "000003"])) == ["000001", "000003"]
    with pytest.raises(ShardError, match="143,360: sample '000002' does not match"):
        list(dataset.subset(["000002"]))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_damage_reaches_the_handler_and_odd_shards_are_filtered(tmp_path, compress):
    scattered = [("a.txt", b"1"), ("b.txt", b"2"), ("a.cls", b"3"), special("b.cls", tarfile.LNKTYPE, "a.cls")]
    (tmp_path / "0.tar").write_bytes(compress(tar_bytes(scattered)))
    (tmp_path / "1.tar").write_bytes(compress(tar_bytes([(f"{key}.txt", b"x") for key in "cdefg"])[:4500]))
    errors = []
    dataset = WebDataset(f"{tmp_path}/{{0..2}}.tar", handler=lambda error: errors.append(error) or True)
    assert [(sample["__key__"], sample.get("cls")) for sample in dataset.subset(["b", "d"])] == [
        ("b", b"3"),
        ("d", None),
    ]
    assert list(map(type, errors)) == [ShardError, FileNotFoundError]


def test_random_access_to_a_subset(shards):
    whole = ShardDataset(shards).decode()
    part = whole.subset(KEPT)
    assert (len(whole), keys(part), part[KEPT[5]]["cls"], part.position(KEPT[5])) == (203, KEPT, int(KEPT[5]), 5)
    assert "000080" in whole and "000080" not in part
    assert part.fingerprint != whole.fingerprint


def test_keys_from_a_text_file_as_editors_save_it(tmp_path):
    (path := tmp_path / "keys.txt").write_bytes(b"\xef\xbb\xbfa\r\nb \r\n\r\nc d\r\n")
    samples = fastshard.FluidWrapper([{"__key__": key} for key in ("a", "b", "c", "c d")])
    with open(path, encoding="utf-8") as lines:
        for keys in path, lines:
            assert [sample["__key__"] for sample in samples.subset(keys)] == ["a", "b", "c d"]
