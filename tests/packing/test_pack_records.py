"""Sources whose rows are the samples: JSON Lines, Parquet, Arrow and datasets."""

import gzip
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest
import torch
from packlib import contents, make, picture, read
from PIL import Image

import fastshard
from fastshard.packing import spools
from fastshard.shards.indexing import index_bytes

WAV = b"RIFF\0\0\0\0WAVEfmt "


def hub_table(labels, names=("ant", "bee", "cow")):
    images = [{"bytes": picture(seed=number), "path": f"img.{number}.JPEG"} for number in range(len(labels))]
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    return pyarrow.table({"image": images, "label": labels}, metadata={"huggingface": json.dumps(features)})


def write_stream(table, path):
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 2)


def documents(path, count, size=0):
    path.write_text("".join(json.dumps({"text": str(n).ljust(size), "n": n}) + "\n" for n in range(count)))
    return path


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.parquet", lambda table, path: pyarrow.parquet.write_table(table, path, 2)),
        ("x.arrow", write_stream),
        ("x.feather", pyarrow.feather.write_feather),
    ],
)
def test_embedded_images_keep_their_bytes_labels_and_class_names(tmp_path, name, write):
    write(hub_table([2, 0, 2, None, 1]), str(tmp_path / name))
    report = fastshard.pack(tmp_path / name, tmp_path / "out", shuffle=False)
    expected = [{"cls": b"%d" % label, "jpg": picture(seed=seed)} for seed, label in [(0, 2), (1, 0), (2, 2), (4, 1)]]
    assert list(read(tmp_path / "out").values()) == expected
    assert report.classes == ["ant", "bee", "cow"] and report.left_out == [(f"{tmp_path / name}, row 4", "no label")]
    with pytest.raises(fastshard.ShardError, match="fastshard pack"):
        list(fastshard.WebDataset(str(tmp_path / name), shardshuffle=False))


def test_a_hub_repository_gives_a_folder_for_each_split(tmp_path):
    source = make(tmp_path / "repo", ["README.md", "banner.png", "data/.gitattributes"])
    for name, labels in {
        "train-00000-of-00002": ["b"],
        "train-00001-of-00002": ["a"],
        "test-00000-of-00001": ["b"],
    }.items():
        table = pyarrow.table(
            {"audio": [{"bytes": WAV, "path": None}], "sentence": [name], "label": labels, "age": [3]}
        )
        pyarrow.parquet.write_table(table, source / f"data/{name}.parquet")
    report = fastshard.pack(source, tmp_path / "out")
    assert {name: split.samples for name, split in report.splits.items()} == {"train": 2, "test": 1}
    assert report.urls == str(tmp_path / "out/train") and report.samples == 3
    [sample] = read(tmp_path / "out/test").values()
    assert sample == {"wav": WAV, "txt": b"test-00000-of-00001", "cls": b"1", "json": b'{"age": 3}'}


def test_partitions_masks_and_variants(tmp_path):
    table = pyarrow.table({"image": [picture()], "annotation": [{"bytes": picture("PNG"), "path": None}]})
    for folder in "en/label=cat", "en/label=dog", "fr/label=cat":
        (tmp_path / "src" / folder).mkdir(parents=True)
        pyarrow.parquet.write_table(table, tmp_path / "src" / folder / "part-0.parquet")
    with pytest.raises(fastshard.AmbiguousSourceError) as caught:
        fastshard.pack(tmp_path / "src", tmp_path / "out")
    reports = [fastshard.pack(dst=tmp_path / "out", overwrite=True, **one) for one in caught.value.readings.values()]
    assert [report.samples for report in reports] == [2, 1, 3] and reports[2].classes == ["cat", "dog"]
    assert reports[2].fields == {"image.jpg": 3, "annotation.png": 3, "cls": 3}


def test_a_cut_table_is_named_and_nothing_is_published(tmp_path):
    pyarrow.parquet.write_table(hub_table([1]), path := tmp_path / "x.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"x\.parquet as Parquet"):
        fastshard.pack(path, tmp_path / "out")
    (path := tmp_path / "x.jsonl").write_bytes(documents(path, 500).read_bytes()[:-5])
    with pytest.raises(ValueError, match="line 500 is no JSON object"):
        fastshard.pack(path, tmp_path / "out")
    assert not list(tmp_path.glob("out/*.tar"))


@pytest.mark.parametrize("shards", [1, 7, 300])
def test_documents_are_shuffled_over_all_shards_exactly_once(tmp_path, monkeypatch, shards):
    monkeypatch.setattr(spools, "_SPOOL_SAMPLES", 64)
    monkeypatch.setattr(spools, "_BUFFER", 20_000)
    source = documents(tmp_path / "d.jsonl", 500)
    report = fastshard.pack(source, tmp_path / "out", shards=shards)
    samples = list(read(tmp_path / "out").values())
    numbers = [int(sample["txt"]) for sample in samples]
    assert sorted(numbers) == list(range(500)) and numbers == [json.loads(sample["json"])["n"] for sample in samples]
    assert shards > 7 or abs(np.corrcoef(numbers, range(500))[0, 1]) < 0.15
    assert len(report.shards) == shards and report.fields == {"json": 500, "txt": 500}
    assert all(Path(shard + ".fsidx").read_bytes() == index_bytes(shard) for shard in report.shards)
    fastshard.pack(source, tmp_path / "ordered", shards=shards, shuffle=False)
    assert [int(sample["txt"]) for sample in read(tmp_path / "ordered").values()] == list(range(500))


def test_compressed_zipped_and_remote_tables_read_alike(tmp_path, s3):
    source = documents(tmp_path / "d.jsonl", 30)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(json.loads, source.open()))), tmp_path / "d.parquet")
    (tmp_path / "d.json.gz").write_bytes(gzip.compress(source.read_bytes()))
    with zipfile.ZipFile(tmp_path / "d.jsonl.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(source, source.name)
    remote = [f"{s3.bucket}/{name}" for name in ("d.parquet", "d.json.gz")]
    s3.fs.pipe({url: (tmp_path / url.rpartition("/")[2]).read_bytes() for url in remote})
    fastshard.pack(source, tmp_path / "plain")
    for other in tmp_path / "d.json.gz", tmp_path / "d.jsonl.zip", *remote, f"{s3.bucket}/*.parquet":
        fastshard.pack(other, tmp_path / "out", overwrite=True, storage_options=s3.options)
        assert read(tmp_path / "out") == read(tmp_path / "plain")


def test_an_interrupted_reading_continues_to_the_same_bytes(tmp_path, monkeypatch):
    sources = [documents(tmp_path / f"{number}.jsonl", 40) for number in range(3)]
    fastshard.pack(sources, tmp_path / "whole", shards=3)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(spools, "gather", lambda *_: 1 / 0)
        fastshard.pack(sources, tmp_path / "out", shards=3)
    monkeypatch.setattr(spools, "write_items", None)  # the spools are there
    fastshard.pack(sources, tmp_path / "out", shards=3)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


PEAK = """
import re, sys, fastshard
fastshard.pack(sys.argv[1], sys.argv[2], workers=1, overwrite=True)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_memory_is_flat_at_ten_times_the_size(tmp_path, suffix):
    peaks = []
    for count in 1000, 10_000:
        source = documents(tmp_path / "d.jsonl", count, 10_000)
        if suffix == "parquet":  # one row group
            table = pyarrow.Table.from_pylist(list(map(json.loads, source.open())))
            pyarrow.parquet.write_table(
                table, source := tmp_path / "d.parquet", use_dictionary=False, write_batch_size=64
            )
        command = [sys.executable, "-c", PEAK, source, tmp_path / "out"]
        peaks.append(int(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout))
    assert peaks[1] - peaks[0] < 45_000  # kB, for 90 MB more; Arrow's allocator keeps some


def test_a_torchvision_dataset_keeps_its_pixels_labels_and_classes(tmp_path):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(make(tmp_path / "src", [f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(40)]))
    report = fastshard.pack(dataset, tmp_path / "out", shuffle=False)
    packed = [
        (Image.open(io.BytesIO(one["png"])).tobytes(), int(one["cls"])) for one in read(tmp_path / "out").values()
    ]
    assert packed == [(image.tobytes(), label) for image, label in dataset] and report.classes == ["cat", "dog"]
    with pytest.raises(FileExistsError, match="dataset object"):
        fastshard.pack(dataset, tmp_path / "out", shuffle=False)
    assert fastshard.pack(dataset.samples, tmp_path / "files").fields == {"jpg": 80, "cls": 80}
    assert fastshard.pack(dataset, tmp_path / "out", quality=80, overwrite=True).fields == {"jpg": 80, "cls": 80}


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (torch.utils.data.TensorDataset(torch.ones(2, 3), torch.tensor([5, 9])), {"npy": [1, 1, 1], "cls": 9}),
        (torch.utils.data.TensorDataset(torch.ones(2, 1), torch.ones(2) / 2), {"npy": [1], "json": {"2": 0.5}}),
        ([(np.ones(1), np.zeros(1))], {"1.npy": [1], "2.npy": [0]}),
        ([{"text": "a", "label": "y"}, {"text": "b", "label": "x", "n": 1}], {"txt": "b", "cls": 0, "json": {"n": 1}}),
        ([{"__key__": "a.b", "cls": 4, "note.txt": "hi"}], {"cls": 4, "note.txt": "hi"}),
        ([("A fine film.", 1), ("Dull, and too long.", 0)], {"txt": "Dull, and too long.", "cls": 0}),
    ],
)
def test_a_datasets_items_become_fields_by_their_types(tmp_path, dataset, expected):
    report = fastshard.pack(dataset, tmp_path / "out", shuffle=False)
    *_, last = fastshard.WebDataset(report.urls, shardshuffle=False).decode()
    assert {name: np.asarray(value).tolist() for name, value in last.items() if name[0] != "_"} == expected


@pytest.mark.parametrize("options", [{"own_numbers": False}, {"classes": sorted(map(str, range(100)))}])
def test_all_of_a_datasets_labels_are_renumbered(tmp_path, options):
    report = fastshard.pack([(np.ones(1), n) for n in range(100)], tmp_path, shuffle=False, **options)
    assert [report.classes[int(one["cls"])] for one in read(tmp_path).values()] == list(map(str, range(100)))


def test_a_caption_that_changes_its_name_late_is_a_question(tmp_path):
    with (source := documents(tmp_path / "d.jsonl", 300)).open("a") as file:
        file.write('{"content": "late"}\n')
    with pytest.raises(fastshard.AmbiguousSourceError, match="line 301 has 'content'") as caught:
        fastshard.pack(source, tmp_path / "out")
    assert not list(tmp_path.glob("out/*.tar"))
    keep, leave = caught.value.readings.values()
    assert fastshard.pack(source, tmp_path / "out", **keep).fields == {"json": 301}
    report = fastshard.pack(source, tmp_path / "other", **leave)
    assert report.fields["txt"] == 300 and report.left_out == [(f"{source}, line 301", "no caption")]
