"""`pack` into a bucket, from a Dask cluster on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster
from packlib import contents, make
from shardlib import tar_bytes

import fastshard


@pytest.fixture
def pets(tmp_path):
    splits = {"train": 20, "val": 2}
    return make(
        tmp_path / "pets", [f"{s}/{c}/{c}{n}.jpg" for s in splits for c in ("cat", "dog") for n in range(splits[s])]
    )


def stored(s3, folder):
    return {name.partition(f"/{folder}/")[2]: s3.fs.cat(name) for name in s3.fs.find(f"{s3.bucket}/{folder}")}


def test_a_cluster_writes_the_same_bytes_into_a_bucket(pets, tmp_path, s3):
    (documents := tmp_path / "d.jsonl").write_text("".join(json.dumps({"text": str(n)}) + "\n" for n in range(50)))
    fastshard.pack(pets, tmp_path / "files", shards=2)
    fastshard.pack(documents, tmp_path / "documents", shards=3)
    fastshard.pack(tmp_path / "documents", tmp_path / "shards", shards=3)
    quiet = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **quiet) as cluster, Client(cluster) as client:
        options = {"executor": client.get_executor(pure=False), "storage_options": s3.options, "scratch": tmp_path}
        report = fastshard.pack(pets, f"{s3.bucket}/files", shards=2, **options)
        fastshard.pack(documents, f"{s3.bucket}/documents", shards=3, **options)
        fastshard.pack(tmp_path / "documents", f"{s3.bucket}/shards", shards=3, **options)
    for folder in "files/train", "files/val", "documents", "shards":
        assert stored(s3, folder) == contents(tmp_path / folder)
    assert len(list(fastshard.WebDataset(report.urls, shardshuffle=False, storage_options=s3.options))) == 40
    assert not list(tmp_path.glob("fastshard-*"))


def test_a_bucket_shows_nothing_until_a_run_is_whole(pets, tmp_path, s3):
    class Failing(ThreadPoolExecutor):
        left = 2

        def submit(self, task):
            self.left -= 1
            return super().submit(task if self.left >= 0 else lambda: 1 / 0)

    options = {"src": pets / "train", "dst": f"{s3.bucket}/out", "shards": 4, "storage_options": s3.options}
    with Failing(1) as executor, pytest.raises(ZeroDivisionError):
        fastshard.pack(executor=executor, **options)
    assert all(name.startswith(".fastshard-pack/") for name in stored(s3, "out"))
    assert fastshard.pack(**options).reused == 2
    with pytest.raises(FileExistsError, match="seed was 0"):
        fastshard.pack(seed=1, **options)
    fastshard.pack(**{**options, "shards": 2}, overwrite=True)
    fastshard.pack(pets / "train", tmp_path / "local", shards=2)
    assert stored(s3, "out") == contents(tmp_path / "local")


def test_a_worker_that_cannot_see_the_source_stops_the_run(pets, tmp_path):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, task):
            pets.rename(tmp_path / "hidden")
            return super().submit(task)

    with Elsewhere() as executor, pytest.raises(FileNotFoundError, match="workers must see the source"):
        fastshard.pack(pets / "train", tmp_path / "out", executor=executor)


@pytest.mark.parametrize("name", ["a.tar", "a.jsonl"])
def test_a_remote_source_that_changed_but_kept_its_size_is_not_taken_for_the_packed_one(tmp_path, s3, name):
    def put(text):
        content = tar_bytes([("a.txt", text)]) if name == "a.tar" else b'{"text": "%s"}\n' % text
        s3.fs.pipe(f"{s3.bucket}/{name}", content)

    def pack():
        return fastshard.pack(f"{s3.bucket}/{name}", tmp_path / "out", storage_options=s3.options)

    put(b"old")
    assert pack().samples == pack().samples == 1
    put(b"new")
    with pytest.raises(FileExistsError, match="the source has changed"):
        pack()
