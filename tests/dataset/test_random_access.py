"""ShardDataset, against tarfile, webdataset and torchvision."""

import copy
import os
import pickle
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from itemlib import Wrapper
from shardlib import image_fields, make_shards, run_script, special, write_tar
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms

import fastshard
from fastshard import DataLoader, DecodingError, ShardDataset, ShardError
from fastshard.vision import picture

TRANSFORM = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32), transforms.ToTensor()])


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("images"), [5, 0, 7], image_fields)


def staged(dataset):
    return dataset.decode("pil").rename(image="jpg").to_tuple("image", "cls").map_tuple(TRANSFORM)


def test_positions_and_keys_give_webdatasets_samples(shards):
    expected = list(webdataset.WebDataset(shards, shardshuffle=False))
    expected = [{name: sample[name] for name in ("__key__", "__url__", "txt", "cls")} for sample in expected]
    dataset = ShardDataset(shards)
    assert len(dataset) == 203 and list(dataset) == expected
    assert [dataset[sample["__key__"]] for sample in expected] == expected
    assert dataset.__getitems__([-1, np.int32(5), torch.tensor(-203), "000005"]) == [expected[i] for i in (-1, 5, 0, 5)]
    assert "000007" in dataset and "7" not in dataset
    for index, error in (
        (203, IndexError),
        (-204, IndexError),
        ("7", KeyError),
        (1.0, TypeError),
        (slice(2), TypeError),
    ):
        with pytest.raises(error):
            dataset[index]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(dataset.__getitem__, range(203))) == expected
    assert list(pickle.loads(pickle.dumps(dataset))) == list(copy.deepcopy(dataset)) == expected


@pytest.mark.parametrize("indexed", [False, True])
def test_irregular_shards_and_repeated_keys(tmp_path, indexed):
    members = [("é.txt", b"1"), ("b.txt", b"2"), ("é.cls", b"3"), special("b.cls", tarfile.LNKTYPE, "é.cls")]
    paths = [write_tar(tmp_path / "a.tar", members), write_tar(tmp_path / "b.tar", [("b.txt", b"4"), ("b.cls", b"5")])]
    if indexed:
        fastshard.build_index(paths)
    dataset = ShardDataset(paths).to_tuple("txt", "cls")
    assert list(dataset) == [(b"1", b"3"), (b"2", b"3"), (b"4", b"5")] and dataset["é"] == (b"1", b"3")
    with pytest.raises(KeyError, match=r"\[1, 2\]"):
        dataset["b"]
    assert "cls" not in ShardDataset(paths, select_files=lambda name: name.endswith("txt"))["é"]


def test_damage_raises(tmp_path):
    (path,) = make_shards(tmp_path, [5])
    fastshard.build_index(path)
    before = ShardDataset(path)
    Path(path).write_bytes(Path(path).read_bytes().replace(b"sample 2", b"simple 2"))
    os.utime(path, (1, 1))
    with pytest.raises(ShardError, match="changed"):
        before[0]
    with pytest.raises(ShardError, match=r"'000002'.*checksum"):
        ShardDataset(path)[2]
    os.remove(f"{path}.fsidx")
    os.truncate(path, 3000)
    for url, error in ((path, ShardError), (tmp_path / "no.tar", FileNotFoundError), ("a.tgz", ValueError)):
        with pytest.raises(error):
            ShardDataset(url)
    with pytest.raises(ValueError, match="no samples"):
        ShardDataset([])
    assert list(ShardDataset([], empty_check=False)) == []


def test_only_a_loader_may_drop_a_sample(shards):
    dataset = ShardDataset(shards)
    for stage, argument in (("shuffle", 9), ("select", bool), ("batched", 2), ("compose", iter)):
        with pytest.raises(TypeError, match="works on a stream"):
            getattr(dataset, stage)(argument)
    with pytest.raises(ValueError, match="would drop sample '000003'"):
        dataset.map(lambda sample: None)[3]
    with pytest.raises(IndexError):
        list(dataset.map(lambda sample: [][0]))


def test_a_fused_decoding_error_names_the_sample(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("bad.jpg", b"no image"), ("bad.cls", b"1")])
    with pytest.raises(DecodingError, match="'jpg' of sample 'bad'"):
        staged(ShardDataset(path))[0]


WRAPPERS = {
    "plain": lambda dataset: dataset,
    "subset": lambda dataset: Subset(dataset, range(12)),
    "concat": lambda dataset: ConcatDataset([Subset(dataset, range(4)), Subset(dataset, range(4, 12))]),
    "opaque": Wrapper,
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_fusing_follows_the_loader_and_matches_torchvision(images, wrapper, fuse, monkeypatch):
    expected = torch.stack([image for image, _ in staged(webdataset.WebDataset(images, shardshuffle=False))])
    kernel, open_jpeg = [], picture.open_jpeg
    monkeypatch.setattr(picture, "open_jpeg", lambda *args: kernel.append(1) or open_jpeg(*args))
    batches = list(DataLoader(WRAPPERS[wrapper](staged(ShardDataset(images))), batch_size=5, fuse=fuse))
    pixels, labels = map(torch.cat, zip(*batches))
    assert labels.tolist() == list(range(12))
    assert (pixels - expected).abs().max() <= (1.01 / 255 if fuse else 0)
    assert len(kernel) == 12 * fuse


def test_explain_shows_the_fusing(images, capsys):
    for fuse in (True, False):
        DataLoader(Subset(staged(ShardDataset(images)), [0]), batch_size=2, fuse=fuse).explain()
        text = capsys.readouterr().out
        assert "12 samples" in text and ("kernel: decode" in text) == fuse


@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
def test_a_subclass_keeps_its_own_getitem(shards, loader):
    class Labels(ShardDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)["cls"]

    assert next(iter(loader(Labels(shards).decode(), batch_size=3))).tolist() == [0, -1, -2]


def label_and_index_file(sample):
    index = torch.utils.data.get_worker_info().dataset._catalog
    return int(sample["cls"]), os.fstat(index.mapped._fd).st_ino


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
def test_workers_share_one_index_and_shuffle_as_torch_does(shards, loader, start):
    def seeded():
        return {"batch_size": 16, "shuffle": True, "generator": torch.Generator().manual_seed(0)}

    dataset = ShardDataset(shards).map(label_and_index_file)
    workers = 2 if start == "fork" else 1
    labels, files = map(
        torch.cat, zip(*loader(dataset, num_workers=workers, multiprocessing_context=start, **seeded()))
    )
    assert torch.equal(labels, torch.cat(list(torch.utils.data.DataLoader(range(203), **seeded()))))
    assert set(files.tolist()) == {os.fstat(dataset._catalog.mapped._fd).st_ino}


def test_ten_thousand_shards_need_few_descriptors_and_mappings(tmp_path):
    paths = make_shards(tmp_path, [1] * 10)
    for number in range(10_000):
        os.link(paths[number % 10], tmp_path / f"many-{number:05d}.tar")
    program = """
        import resource, sys
        from fastshard import DataLoader, ShardDataset

        def mappings():
            return len(open("/proc/self/maps").readlines())

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        before = mappings()
        dataset = ShardDataset(sys.argv[1]).decode().to_tuple("cls")
        loader = DataLoader(dataset, batch_size=1000, shuffle=True, num_workers=2)
        print(sum(int(labels.sum()) for labels, in loader), mappings() - before < 500)
    """
    assert run_script(tmp_path, program, str(tmp_path / "many-*.tar")).split() == ["45000", "True"]
