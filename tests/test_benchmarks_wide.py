"""The table of features and interfaces, at a tiny scale. Nothing here asserts on speed."""

import json
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)


def test_every_interface_is_timed_and_delivers_what_the_incumbent_does(tmp_path, monkeypatch, capsys):
    from benchmarks.wide.__main__ import main

    options = "--scale=0.01", "--seconds=0", "--workers=1", "--deadline=30"
    monkeypatch.setattr(sys, "argv", ["wide", "clip", f"--data={tmp_path}", f"--json={tmp_path}/wide.json", *options])
    assert main() == 0
    (result,) = json.loads((tmp_path / "wide.json").read_text())["results"]
    columns, line = result["columns"], capsys.readouterr().out.splitlines()[2]
    assert (result["row"], len(columns)) == ("clip", 5)
    assert columns["our-loader"]["webdataset"] == columns["shard-dataset"]["webdataset"]
    for cell in columns.values():
        assert cell["ratio"] == cell["webdataset"]["seconds"] / cell["fastshard"]["seconds"]
        assert f"{cell['ratio']:.2f} ({cell['cpu_ratio']:.2f})" in line


@pytest.mark.parametrize(
    ("ours", "complaint"),
    [
        ((["a"], [1.01]), None),
        ((["b"], [1.0]), "is ['b']"),
        ((["a"], [1.5]), "by 0.5"),
        ((["a"], [float("nan")]), "nan"),
    ],
)
def test_a_different_sample_is_noticed(ours, complaint):
    from benchmarks.wide.cell import difference

    found = difference({7: ours}, {7: (["a"], [1.0])}, tolerance=0.02)
    assert complaint in found if complaint else found is None
