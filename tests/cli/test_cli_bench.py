"""`fastshard bench`. Its advice is tested on given rates, since nothing here asserts on speed."""

import io
import json

import numpy as np
import pytest
from shardlib import image_fields, make_shards

from fastshard.cli import bench
from fastshard.cli.main import main


def test_every_part_is_timed_for_every_worker_count(tmp_path, capsys):
    pytest.importorskip("webdataset")
    paths = make_shards(tmp_path, [10], image_fields)
    assert main(["bench", *paths, "--seconds=0", "--workers=0,2", "--batch-size=4", "--size=16", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["workers"] for row in report["samples_per_second"]] == [0, 2]
    for row in report["samples_per_second"]:
        assert all(row[name] > 0 for name in ("read", "decode", "transport", "whole", "webdataset"))
    assert report["settings"] == {"num_workers": 2}
    assert "kernel: decode" in "".join(report["explain"]) and "Pillow" in report["machine"]["pillow"]


def test_remote_arrays_of_unequal_shapes_are_timed(faulty, capsys):
    def tokens(number):
        np.save(file := io.BytesIO(), np.arange(number + 1))
        return {"npy": file.getvalue(), "json": b"{}"}

    make_shards(faulty.root, [20], tokens)
    arguments = ["--seconds=0", "--workers=1", "--batch-size=4", "--no-webdataset"]
    assert main(["bench", f"{faulty.url}/shard-000.tar", *arguments]) == 0
    assert "Use num_workers=1." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("slowest", "wholes", "workers", "words"),
    [
        ("decode", [100, 100, 200], 2, "should help"),
        ("read", [100, 195, 200], 1, "larger --batch-size"),
        ("transport", [900, 100, 50], 1, "uint8"),
    ],
)
def test_the_advice_follows_the_rates(tmp_path, capsys, monkeypatch, slowest, wholes, workers, words):
    common = {"read": 5000, "decode": 5000, "transport": 5000, "worker_utilization": 1, "skipped": 0}
    rows = [{"workers": count, **common, slowest: rate, "whole": rate} for count, rate in enumerate(wholes)]
    monkeypatch.setattr(bench, "_measure", lambda *_, **__: (rows, None))
    assert main(["bench", *make_shards(tmp_path, [4], image_fields)]) == 0
    text = capsys.readouterr().out
    assert f"Bottleneck: {slowest}." in text and f"Use num_workers={workers}." in text and words in text
    assert ("should help" in text) == (slowest == "decode")


def test_stdin_is_refused(capsys):
    assert main(["bench", "-"]) == 1
    assert "many times" in capsys.readouterr().err
