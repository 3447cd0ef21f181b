"""webdataset's secure mode forbids here what it forbids there."""

import os
import pickle
import subprocess
import sys

import pytest
import webdataset
from shardlib import make_shards

import fastshard

USES = {
    "gopen": lambda wds, url: wds.gopen(url).read(),
    "gopen for writing": lambda wds, url: wds.gopen(url, "wb"),
    "the table": lambda wds, url: wds.gopen_schemes["pipe"](url, "rb", 8192),
    "WebDataset": lambda wds, url: list(wds.WebDataset([url], shardshuffle=False)),
    "stages": lambda wds, url: list(wds.DataPipeline(wds.SimpleShardList([url]), wds.tarfile_to_samples())),
    "TarWriter": lambda wds, url: wds.TarWriter(url),
}


@pytest.fixture(params=[fastshard, webdataset])
def wds(request, monkeypatch):
    monkeypatch.setattr(request.param.utils, "enforce_security", True)
    return request.param


@pytest.mark.parametrize("use", USES)
def test_no_command_runs(wds, use, tmp_path):
    with pytest.raises(ValueError, match=r"WDS_SECURE|unsafe_gopen"):
        USES[use](wds, f"pipe:touch {tmp_path}/ran")
    assert not os.listdir(tmp_path)


def test_gopen_refuses_local_files_but_a_dataset_reads_them_and_servers(wds, nginx):
    (path,) = make_shards(nginx.root, [3])
    for url in path, f"file://{path}":
        with pytest.raises(ValueError, match="local file"):
            wds.gopen(url)
    assert len(USES["WebDataset"](wds, path)) == len(USES["stages"](wds, f"{nginx.url}/shard-000.tar")) == 3


def test_the_environment_variable(tmp_path):
    command = [sys.executable, "-c", "import fastshard; fastshard.gopen('pipe:touch ran').read()"]
    for value in "1", "true", "0":
        environment = os.environ | {"WDS_SECURE": value}
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
        assert ("may not run" in run.stderr) == (value != "0") == (not os.listdir(tmp_path))


def test_the_switch_reaches_spawned_workers(monkeypatch, tmp_path):
    dataset = fastshard.WebDataset([f"pipe:touch {tmp_path}/ran"])
    monkeypatch.setattr(fastshard.utils, "enforce_security", True)
    with pytest.raises(ValueError, match="may not run"):
        next(iter(fastshard.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn")))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("field", ["pyd", "pkl", "pth"])
def test_no_pickle_is_loaded(wds, field):
    data = fastshard.torch_dumps(1) if field == "pth" else pickle.dumps(1)
    with pytest.raises(wds.DecodingError) as caught:
        wds.Decoder([])({"__key__": "a", field: data})
    assert "enforce_security" in str(caught.value.__cause__)
