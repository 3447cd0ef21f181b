"""The benchmark of whole jobs, at a tiny scale and without its peers. Nothing here asserts on speed."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)


def test_our_side_runs(tmp_path, monkeypatch, capsys):
    from benchmarks.jobs.__main__ import main

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(topics.values(), 1000, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    files = f"--data={tmp_path}", f"--json={tmp_path}/jobs.json", f"--tokenizer={tmp_path}/tokenizer.json"
    options = "--scale=0.005", "--seconds=0", "--rounds=1", "--workers=1", "--deadline=60"
    monkeypatch.setattr(sys, "argv", ["jobs", "tokens", "waste", *files, *options])
    main()
    results, output = json.loads((tmp_path / "jobs.json").read_text()), capsys.readouterr()
    assert f"tokens, fastshard: {results['tokens']['fastshard'][0]['rate']:,.0f} tokens a second" in output.out
    assert "litdata is not installed" in output.err
    assert 50 < results["waste"]["% full, bins of 2048"] <= 100


def test_a_caption_from_outside_the_subset_is_noticed(tmp_path):
    from benchmarks.jobs.job import Job, check

    (tmp_path / "kept.txt").write_text("1\n3\n")
    job, images = Job("captions", str(tmp_path), 1, 0), torch.zeros(2, 3, 224, 224)
    check(job, (images, ["key 1", "key 3"]))
    with pytest.raises(ValueError, match="no batch of captions"):
        check(job, (images, ["key 1", "key 2"]))
