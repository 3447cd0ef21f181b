"""webdataset's modules, in each way that programs import them."""

import importlib
import pickle
import subprocess
import sys

import pytest
import webdataset
from comparing import assert_same
from shardlib import make_shards

import fastshard
from fastshard._webdataset import MODULES

IMPORTS = """
import PACKAGE.gopen as gopen_module
from PACKAGE.mix import RandomMix
from PACKAGE.gopen import Pipe, gopen, info
from PACKAGE import cache, filters, mix
from PACKAGE.pipeline import DataPipeline
from PACKAGE.pytorch import IterableDataset
import PACKAGE.utils

assert gopen_module.info is info is fastshard.writer.gopen.info and gopen_module.gopen is gopen is fastshard.gopen
assert mix.RandomMix is RandomMix is fastshard.RandomMix and fastshard.mix.__name__ == "mix" and callable(fastshard.mix)
assert PACKAGE.utils is fastshard.utils is fastshard._webdataset.utils and issubclass(DataPipeline, IterableDataset)
"""


@pytest.mark.parametrize("package", ["fastshard", "webdataset"])
def test_imports_in_a_fresh_process(package):
    start = "import fastshard, sys; fastshard.gopen; assert 'torch' not in sys.modules\n"
    start += "fastshard.replace_webdataset()" * (package == "webdataset")
    subprocess.run([sys.executable, "-c", start + IMPORTS.replace("PACKAGE", package)], check=True, timeout=100)


@pytest.mark.parametrize("name", sorted(MODULES))
def test_each_module_is_one_of_webdatasets_and_an_attribute(name):
    importlib.import_module(f"webdataset.{name}")
    assert importlib.import_module(f"fastshard.{name}") is getattr(fastshard, name)


SAMPLES = [{"__key__": str(n), "cls": b"%d" % n, "txt": b"text"} for n in range(5)]
CALLS = {
    "_associate": (SAMPLES, [{"1": {"more": 1}}], {}),
    "_batched": ([(1,), (2,), (3,)], [2], {"partial": False}),
    "_decode": (SAMPLES, [], {}),
    "_extract_keys": (SAMPLES, ["*.txt"], {}),
    "_info": (SAMPLES, [], {"n": 0}),
    "_log_keys": (SAMPLES, [], {}),
    "_map": (SAMPLES, [len], {}),
    "_map_dict": (SAMPLES, [], {"cls": int}),
    "_map_tuple": ([(1, 2)], [str, None], {}),
    "_rename": (SAMPLES, [], {"label": "cls"}),
    "_rename_keys": (SAMPLES, [], {"label": "cls"}),
    "_rsample": (SAMPLES, [1], {}),
    "_select": ([0, 1, 2], [bool], {}),
    "_shuffle": (SAMPLES, [1], {}),
    "_to_tuple": (SAMPLES, ["txt cls"], {}),
    "_unbatched": ([([1, 2], [3, 4])], [], {}),
    "_unlisted": ([[1, 2], [3]], [], {}),
    "_xdecode": (SAMPLES, [], {"must_decode": False}),
}


@pytest.mark.parametrize("name", [name for name in vars(webdataset.filters) if name[0] == "_" != name[1]])
def test_stages_as_plain_functions(name):
    results = []
    for wds in fastshard, webdataset:
        function, (data, args, kw) = pickle.loads(pickle.dumps((getattr(wds.filters, name), CALLS[name])))
        results.append(list(function(iter(data), *args, **kw)))
    assert_same(*results)


@pytest.mark.parametrize("wds", [fastshard, webdataset])
def test_composing_and_mixing_functions(wds):
    assert wds.filters.compose(len) is len and wds.filters.compose(str.strip, len, str)(" ab ") == "2"
    assert wds.filters.pipeline("ab", len, str) == "2"
    assert "".join(wds.mix.round_robin_shortest(iter("ab"), iter("xyz"))) == "axby"
    assert "".join(wds.mix.round_robin_longest(iter("ab"), iter("xyz"))) == "axbyz"
    assert sorted(wds.mix.random_samples([iter("ab"), iter("xyz")], longest=True)) == list("abxyz")


@pytest.mark.parametrize("folder", [None, "copies"])
def test_the_cached_stage_as_nemo_and_video2dataset_call_it(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    (path,) = make_shards(tmp_path, [3])
    stage = fastshard.cache.cached_tarfile_to_samples(
        handler=fastshard.reraise_exception, verbose=False, cache_size=-1, cache_dir=folder
    )
    dataset = fastshard.DataPipeline(fastshard.SimpleShardList([f"pipe:cat {path} && rm {path}"]), stage)
    assert len(list(dataset)) == len(list(dataset)) == 3
    assert len(list((tmp_path / (folder or "_cache")).iterdir())) == 1
