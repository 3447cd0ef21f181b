"""`replace_dataloader` and `fastshard run`, on programs and libraries that never name fastshard."""

import copy
import inspect
import json
import multiprocessing
import os
import subprocess
import sys
import types

import pytest
from shardlib import jpeg, make_shards, script
from torch.utils.data import DataLoader

import fastshard
from fastshard.integrations.hooks import wrap

TINY_CLIP = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "layers": 1, "width": 64},
    "text_cfg": {"context_length": 8, "vocab_size": 49408, "width": 8, "heads": 1, "layers": 1},
}


def test_torchs_loader_is_replaced_under_a_name_imported_earlier_but_its_subclasses_are_not():
    class Own(DataLoader): ...

    def check():
        fastshard.replace_dataloader()
        loader = DataLoader(range(4), 2)
        assert type(loader) is type(copy.copy(loader)) is fastshard.DataLoader and isinstance(loader, DataLoader)
        assert type(Own(range(4))) is Own and "batch_size" in inspect.signature(DataLoader).parameters
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]

    (child := multiprocessing.get_context("fork").Process(target=check, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_a_method_that_was_bound_before_it_was_wrapped_goes_through_the_wrapper():
    class Library:
        def double(self, number=2):
            return 2 * number

    bound = Library().double
    assert wrap(types.SimpleNamespace(Library=Library), "Library.double", lambda original, *args: -original(*args))
    assert (bound(), bound(3)) == (-4, -6)


@pytest.mark.parametrize("method", ["spawn", "forkserver"][: 1 + (sys.version_info >= (3, 14))])
def test_run_keeps_the_scripts_arguments_imports_and_errors_and_reaches_spawned_workers(tmp_path, method):
    (tmp_path / "beside.py").write_text("")
    source = """
        import sys
        assert __name__ != "__main__" or "torch" not in sys.modules  # a script may set OMP_NUM_THREADS first
        import beside, torch, webdataset

        def where(samples):
            return webdataset.__name__

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=where, multiprocessing_context="METHOD")
            print(sys.argv[1:], list(loader))
            raise ValueError("its own")
    """.replace("METHOD", method)
    command = [sys.executable, "-m", "fastshard", "run", script(tmp_path, source)[1], "-m", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.stdout == "['-m', '--help'] ['fastshard']\n"
    assert result.returncode == 1 and result.stderr.endswith("ValueError: its own\n")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of two ranks under torchrun saw of timm's loader and of open_clip's training."""
    folder = tmp_path_factory.mktemp("run")
    make_shards(folder, [8] * 4, lambda number: {"jpg": jpeg(number), "cls": b"%d" % number, "txt": b"a %d" % number})
    (folder / "clip").mkdir()
    (folder / "clip" / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY_CLIP}))
    source = """
        import json, multiprocessing, os, sys
        import timm.data, torch
        multiprocessing.set_start_method("fork")  # this script has no guard
        import open_clip_train.main as clip

        made, shards = {}, "shard-{000..003}.tar"
        get_data = clip.get_data
        clip.get_data = lambda *args, **kw: made.update(get_data(*args, **kw)) or made
        destroy, torch.distributed.destroy_process_group = torch.distributed.destroy_process_group, lambda: None
        parallel = torch.nn.parallel.DistributedDataParallel  # to which open_clip names a CPU as it would a GPU
        parallel.__init__ = lambda *args, init=parallel.__init__, device_ids, **kw: init(*args, **kw)
        clip.main(
            f"--model local-dir:clip --train-data {shards} --train-num-samples 32 --dataset-type webdataset --epochs 1 "
            "--batch-size 4 --workers 1 --device cpu --dist-backend gloo --precision fp32 --name run".split()
        )
        dataset = timm.data.create_dataset("wds/", ".", split=shards + "|32", is_training=True, batch_size=4)
        loader = timm.data.create_loader(
            dataset, (3, 32, 32), 4, is_training=True, num_workers=1, distributed=True, device=torch.device("cpu")
        )
        labels = [label for _, labels in loader for label in labels.tolist()]
        seen = {"labels": labels, "timm": loader.loader.stats.samples, "clip": made["train"].dataloader.stats.batches}
        with open(os.environ["RANK"] + ".json", "w") as file:
            json.dump(seen, file)
        destroy()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = ["timeout", "-k", "5", "100", *torchrun, "-m", "fastshard", "run", script(folder, source)[1]]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    assert (folder / "logs/run/checkpoints/epoch_1.pt").exists()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_open_clip_trains_on_our_loader(ranks):
    assert [rank["clip"] for rank in ranks] == [4, 4]


def test_timm_reads_each_sample_once_on_our_loader(ranks):
    assert [rank["timm"] for rank in ranks] == [16, 16]
    assert sorted(ranks[0]["labels"] + ranks[1]["labels"]) == list(range(32))
