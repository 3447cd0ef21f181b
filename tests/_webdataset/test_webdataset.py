"""Programs written for webdataset give the same results with `import fastshard as wds`."""

import importlib
import io
import itertools
import pickle
import random
import tarfile
from collections import Counter

import numpy as np
import pytest
import torch
import webdataset
from comparing import assert_same
from shardlib import image_fields, make_shards, special, write_tar
from torchvision import transforms as T

import fastshard

pytestmark = pytest.mark.filterwarnings("ignore:.with_length", "ignore:WebDataset.shardshuffle")

LEFT_OUT = {"LMDBCached", "LRUCleanup", "MultiShardSample", "pipe_cleaner", "pytorch_weights_only"}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    def fields(n):
        return {**image_fields(n), "txt": b"text %d" % n, "meta.json": b'{"n": %d}' % n}

    return make_shards(tmp_path_factory.mktemp("compat"), [5, 6, 4, 7], fields)


def normal(value):
    if isinstance(value, dict):
        return {key: normal(value[key]) for key in sorted(value) if "__local_path__" not in key}
    return type(value)(map(normal, value)) if isinstance(value, (list, tuple)) else value


def first_label(sample):
    return sample[0]


def hand_built(wds, urls, *stages):
    return wds.DataPipeline(wds.SimpleShardList(urls), wds.split_by_worker, wds.tarfile_to_samples(), *stages)


def by_steps(wds, urls):
    steps = importlib.import_module(f"{wds.__name__}.tariterators")
    return wds.DataPipeline(wds.SimpleShardList(urls), steps.url_opener, steps.tar_file_expander, steps.group_by_keys)


def every_other(source, start=0):
    return (item for index, item in enumerate(source) if index % 2 == start)


def labels(dataset):
    return dataset.decode().to_tuple("cls", "txt")


FLUENT = {
    "raw": lambda wds, d: d,
    "decode": lambda wds, d: d.decode("torchrgb8"),
    "only": lambda wds, d: d.decode("rgb", only=["jpg"]),
    "partial": lambda wds, d: d.decode(only="cls").decode("l8", partial=True),
    "handler": lambda wds, d: d.decode(wds.handle_extension("txt", bytes.upper)),
    "to_tuple": lambda wds, d: d.decode().to_tuple("png;jpg cls"),
    "all fields": lambda wds, d: d.decode("rgb8").to_tuple("jpg", "cls", "txt", "meta.json", "__key__"),
    "repeated field": lambda wds, d: d.shuffle(0).decode().to_tuple("cls", "cls"),
    "missing": lambda wds, d: d.to_tuple("cls", "png", missing_is_error=False),
    "skipping": lambda wds, d: labels(d).map_tuple(lambda n: 6 // (n % 3), handler=wds.ignore_and_continue),
    "stopping": lambda wds, d: labels(d).map(lambda s: (6 // (s[0] - 7),), handler=wds.ignore_and_stop),
    "map": lambda wds, d: d.decode().map(lambda s: {"n": s["cls"]} if s["cls"] % 4 else None),
    "map_dict": lambda wds, d: d.decode().map_dict(cls=float, txt=len),
    "map_tuple": lambda wds, d: labels(d).map_tuple(None, str.upper, len, len),
    "rename": lambda wds, d: d.rename(image="png;jpg", label="cls"),
    "rename, not keeping": lambda wds, d: d.rename(keep=False, label="cls"),
    "rename_keys": lambda wds, d: d.rename_keys(("meta", "*.json"), label="cls"),
    "keep_unselected": lambda wds, d: d.rename_keys(image="*.png", label="c*", keep_unselected=True, must_match=False),
    "extract_keys": lambda wds, d: d.extract_keys("*.png;*.jpg", "*.json", "*.none", ignore_missing=True),
    "xdecode": lambda wds, d: d.xdecode(("*.jpg", False), cls=lambda stream: int(stream.read()), must_decode=False),
    "select and slice": lambda wds, d: labels(d).select(first_label).slice(2, 15, 3),
    "rsample": lambda wds, d: labels(d).rsample(0.5),
    "associate": lambda wds, d: d.compose(wds.associate({"000003": {"extra": 1}})),
    "batched": lambda wds, d: d.decode("torch").to_tuple("jpg cls txt meta.json").batched(8),
    "batched dicts": lambda wds, d: d.decode("rgb8").batched(8, partial=False),
    "collation_fn": lambda wds, d: labels(d).batched(5, collation_fn=torch.utils.data.default_collate),
    "unbatched": lambda wds, d: labels(d).batched(5).unbatched(),
    "unbatched dicts": lambda wds, d: d.decode().batched(5).unbatched(),
    "listed": lambda wds, d: labels(d).listed(5),
    "unlisted": lambda wds, d: labels(d).listed(5).unlisted(),
    "compose": lambda wds, d: labels(d).compose(every_other, wds.pipelinefilter(every_other)(start=1)),
    "repeat": lambda wds, d: labels(d).batched(5).repeat(2),
    "repeat a slice": lambda wds, d: labels(d).slice(3).repeat(3, 7),
    "with_epoch": lambda wds, d: labels(d).with_epoch(50),
    "mcached": lambda wds, d: labels(d).map(lambda s: (*s, random.random())).mcached().repeat(2),
    "round robin": lambda wds, d: wds.RoundRobin([labels(d), labels(d).slice(3)]),
    "longest": lambda wds, d: wds.RoundRobin([labels(d).slice(3), labels(d), labels(d).slice(5)], longest=True),
    "repeatedly": lambda wds, d: wds.repeatedly(labels(d).batched(5), nsamples=30),
    "wrapper": lambda wds, d: wds.FluidWrapper(wds.MockDataset((1, 2.0), 5)).batched(2),
    "loader": lambda wds, d: wds.WebLoader(labels(d), batch_size=4, num_workers=1).unbatched().batched(7),
    "loader epoch": lambda wds, d: wds.WebLoader(labels(d).batched(4), batch_size=None).with_epoch(9),
}
BUILT = {
    "stages": lambda wds, urls: hand_built(
        wds,
        urls,
        wds.decode("rgb8"),
        wds.rename(x="jpg"),
        wds.map_dict(x=np.mean),
        wds.to_tuple("x cls"),
        wds.batched(4),
    ),
    "steps": by_steps,
    "seeded list": lambda wds, urls: wds.DataPipeline(wds.SimpleShardList(urls, seed=3), wds.tarfile_samples),
    "one worker": lambda wds, urls: wds.WebLoader(hand_built(wds, urls, wds.to_tuple("cls")), 3, num_workers=1),
    "workers": lambda wds, urls: wds.WebLoader(
        hand_built(wds, urls, every_other, wds.to_tuple("cls")), 3, num_workers=3
    ),
    "slice per worker": lambda wds, urls: wds.WebLoader(
        labels(wds.WebDataset(urls, shardshuffle=False)).slice(3), batch_size=None, num_workers=2
    ),
    "epoch per worker": lambda wds, urls: wds.WebLoader(
        hand_built(wds, urls, every_other, wds.to_tuple("cls"), wds.batched(2)).with_epoch(9),
        batch_size=None,
        num_workers=2,
    ),
    "torch's loader": lambda wds, urls: torch.utils.data.DataLoader(
        labels(wds.WebDataset(urls, shardshuffle=False)), 3, num_workers=2
    ),
}


def compare(program):
    results = []
    for wds in (fastshard, webdataset):
        random.seed(0)
        results.append(normal(list(program(wds))))
    assert results[0]
    assert_same(*results)


@pytest.mark.parametrize("name", FLUENT)
def test_fluent_programs(urls, name):
    compare(lambda wds: FLUENT[name](wds, wds.WebDataset(urls, shardshuffle=False, seed=0)))


@pytest.mark.parametrize("name", BUILT)
def test_hand_built_programs(urls, name):
    compare(lambda wds: BUILT[name](wds, urls))


def test_every_name_that_webdataset_exports_is_there_or_listed():
    names = {name for name, value in vars(webdataset).items() if callable(value) and not name.startswith("_")}
    assert names - set(dir(fastshard)) == LEFT_OUT - {"pytorch_weights_only"}
    for module, name in [("gopen", "gopen_schemes"), ("pipeline", "DataPipeline"), ("filters", "_shuffle")]:
        assert hasattr(importlib.import_module(f"fastshard.{module}"), name)
    assert callable(fastshard.gopen) and fastshard.utils.pytorch_worker_seed() == 0


@fastshard.pipelinefilter
def take(source, count):
    return (item for _, item in zip(range(count), source))


def test_datasets_pickle_and_print(urls):
    fluent = fastshard.WebDataset(urls, seed=1).shuffle(5).decode("pil").rsample(1).extract_keys("cls").mcached()
    built = fastshard.DataPipeline(
        fastshard.ResampledShards(urls, deterministic=True),
        fastshard.tarfile_to_samples(),
        take(9),
        fastshard.xdecode(must_decode=False),
    )
    for dataset in (fluent.with_length(3), built, fastshard.WebLoader(fluent, batch_size=None).shuffle(4)):
        assert list(pickle.loads(pickle.dumps(dataset))) == list(dataset)
    assert "shuffle(5), decode('pil')" in str(fluent.pipeline)


def test_len_follows_batching(urls):
    dataset = labels(fastshard.WebDataset(urls).with_length(22))
    for sized in (
        dataset.batched(5),
        dataset.batched(5, partial=False).unbatched(),
        dataset.listed(4).batched(2, None),
    ):
        assert len(sized) == sum(1 for _ in sized)
    loader = fastshard.WebLoader(dataset, batch_size=4)
    assert (len(loader), len(loader.listed(4)), len(loader.unbatched().with_epoch(9))) == (6, 2, 9)
    with pytest.raises(TypeError, match="with_length"):
        len(loader.unbatched())


def test_unbatched_undoes_nested_collation():
    samples = [{"a": {"b": torch.tensor(i)}, "box": [i, 2 * i], "name": str(i)} for i in range(3)]
    for size in (2, 3):
        assert list(fastshard.WebLoader(samples, batch_size=size).unbatched()) == samples


def test_stages_after_the_loader_mix_workers_and_keep_keys(urls):
    dataset = hand_built(fastshard, urls, fastshard.decode(), fastshard.to_tuple("cls"), fastshard.batched(3))
    loader = fastshard.WebLoader(dataset, batch_size=None, num_workers=2).unbatched().shuffle(100, seed=0).batched(11)
    loader.num_batches = 2
    epochs = []
    for _ in range(2):
        epochs.append([])
        for (batch,) in loader:
            assert loader.last_keys == [f"{label:06d}" for label in batch]
            assert len({5 <= label < 11 or label >= 15 for label in batch.tolist()}) == 2
            epochs[-1] += batch.tolist()
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(22))


def test_rows_in_a_shuffle_after_the_loader_do_not_hold_their_batch():
    loader = fastshard.WebLoader([(torch.ones(100, 100),)] * 32, batch_size=16, num_workers=1).unbatched().shuffle(8)
    assert {row.untyped_storage().nbytes() for (row,) in loader} == {40_000}


@pytest.mark.parametrize("stage", [fastshard.detshuffle(10), fastshard.shuffle(10)])
def test_shuffling_shards_before_the_split_loses_none(urls, stage):
    dataset = fastshard.DataPipeline(fastshard.SimpleShardList(urls * 3), stage, fastshard.split_by_worker)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2)
    first, second = ([entry["url"] for entry in loader] for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == sorted(urls * 3)


def test_resampled_shards_are_uniform_and_differ_by_worker_and_epoch(urls):
    loader = fastshard.DataLoader(fastshard.ResampledShards(urls, 200, deterministic=True), None, num_workers=2)
    first, second = ([entry["url"] for entry in loader] for _ in range(2))
    assert first[0::2] != first[1::2] and first != second
    assert all(70 < count < 130 for count in Counter(first).values())


def test_random_mix_follows_its_probabilities():
    random.seed(0)
    assert 650 < "".join(fastshard.RandomMix(["a" * 3000, "b" * 3000], [3, 1]))[:1000].count("a") < 850
    assert sorted(fastshard.RandomMix(["aa", "bbbbbb"], longest=True)) == list("aabbbbbb")


def test_a_hand_built_image_pipeline_fuses(urls, capsys):
    def loader(fuse):
        torch.manual_seed(0)
        transform = T.Compose([T.RandomResizedCrop(32), T.ToTensor()])
        stages = [fastshard.decode("pilrgb"), fastshard.rename(image="jpg;png"), fastshard.map_dict(image=transform)]
        dataset = hand_built(fastshard, urls, *stages, fastshard.to_tuple("image"), fastshard.batched(4))
        return fastshard.WebLoader(dataset, batch_size=None, num_workers=2, fuse=fuse)

    torch.testing.assert_close(list(loader(True)), list(loader(False)), atol=1.01 / 255, rtol=0)
    loader(True).explain()
    assert "decode what is needed of the JPEG" in capsys.readouterr().out


def test_the_expander_yields_only_files(tmp_path):
    path = write_tar(tmp_path / "a.tar", [special("d", tarfile.DIRTYPE), ("d/a.x", b"1"), ("d/b.x", b"")])
    steps = fastshard.tariterators
    files = list(steps.tar_file_expander(steps.url_opener([{"url": path}] * 2)))
    assert (
        files
        == [{"fname": "d/a.x", "data": b"1", "__url__": path}, {"fname": "d/b.x", "data": b"", "__url__": path}] * 2
    )


def test_an_endless_list_of_missing_shards_raises(tmp_path):
    skipping = fastshard.tarfile_to_samples(handler=fastshard.ignore_and_continue)
    with pytest.raises(RuntimeError, match=r"every sample was skipped.*missing\.tar"):
        list(fastshard.DataPipeline(fastshard.ResampledShards(tmp_path / "missing.tar"), skipping))


def test_watching_stages(urls, tmp_path):
    shown = io.StringIO()
    dataset = fastshard.WebDataset(urls).compose(fastshard.info("{__key__}", n=2, stream=shown), fastshard.non_empty)
    assert len(list(dataset.log_keys(tmp_path / "keys"))) == 22
    assert shown.getvalue() == "000000\n000001\n"
    assert (tmp_path / "keys").read_text().splitlines()[21] == "21\t0\t0\t000021"


def test_a_missing_field_names_the_sample_and_a_dotted_key(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("clip.1.jpg", b"")])
    with pytest.raises(ValueError, match=r"sample 'clip' in .*a.tar has no field 'jpg'.*\['1.jpg'\].*first dot"):
        list(fastshard.WebDataset(path).decode().to_tuple("jpg"))


def every_nth(source):
    _, _, worker, workers = fastshard.utils.pytorch_worker_info()
    return itertools.islice(source, worker, None, workers)


@pytest.mark.parametrize("kind", [fastshard.DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize(
    "make",
    [
        lambda wds, u: wds.DataPipeline(wds.SimpleShardList(u), wds.detshuffle(9), every_nth, wds.tarfile_to_samples()),
        lambda wds, u: wds.DataPipeline(wds.SimpleShardList(u), wds.shuffle(9, seed=0), every_nth, wds.tarfile_samples),
        lambda wds, u: wds.WebDataset(u, shardshuffle=9, workersplitter=None).shuffle(9, seed=1).compose(every_nth),
    ],
)
def test_a_seeded_order_can_be_split_by_hand_whatever_ran_before(urls, kind, make):
    dataset = make(fastshard, urls)
    for workers in (1, 2, 3, 2):
        assert sorted(int(s["__key__"]) for s in kind(dataset, None, num_workers=workers)) == list(range(22))


def test_subclasses_and_their_attributes(urls):
    class Own(fastshard.WebDataset):
        def iterator1(self):
            self.epochs = 10
            return itertools.islice(super().iterator1(), 2)

    loader = fastshard.WebLoader(Own(urls).repeat(2), batch_size=None)
    loader.epochs = loader.loader = loader.stats = 3
    assert [sample["__key__"] for sample in loader] == ["000000", "000001"] * 2


def test_an_endless_list_of_empty_shards_raises(tmp_path):
    shards = fastshard.ResampledShards(write_tar(tmp_path / "empty.tar", []))
    with pytest.raises(RuntimeError, match="yields nothing"):
        list(fastshard.DataPipeline(shards, fastshard.tarfile_to_samples()).with_epoch(3))
