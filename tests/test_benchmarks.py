"""The benchmark harness, at a tiny scale. Nothing here asserts on speed."""

import http.client
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from cliplib import ffmpeg_video, sndfile

ROOT = Path(__file__).parent.parent


def benchmark(tmp_path, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--data", tmp_path / "data", "--scale", "0.002", "--rounds", "1"]
    return subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=110)


def test_a_run_reports_each_contender_and_that_they_did_the_same_work(tmp_path):
    names = ["fastshard", "webdataset", "torch-dataloader"]
    only = [f"--only={name}" for name in [*names, "dali"]]
    results, chart = tmp_path / "report.json", tmp_path / "chart.svg"
    run = benchmark(tmp_path, "160px", "peers-160px", *only, "--workers", "1", "--deadline", "50", "--json", results)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped dali; python -m benchmarks.setup_peers" in run.stderr

    report = json.loads(results.read_text())
    assert {"Python", "torch", "webdataset"} <= set(report["machine"]["versions"])
    delivered = []
    for result in report["results"]:
        assert result["same_work"]
        assert result["ratio"] > 0
        for name, figures in result["contenders"].items():
            delivered.append((name, figures["work"]["samples"]))
            assert figures["work"]["fields"] == ["0: torch.float32[3, 224, 224]", "1: torch.int64[]"]
            for figure in "samples_per_second", "cpu_seconds_per_sample", "first_batch_seconds":
                assert figures[figure] > 0
    assert delivered == [("fastshard", 25), ("webdataset", 25), ("fastshard", 25), ("torch-dataloader", 16)]
    header, _, *rows = (line.split("|")[1:-1] for line in run.stdout.splitlines() if line.startswith("|"))
    assert [row[1].strip() for row in rows] == ["fastshard", "webdataset", "fastshard", "torch-dataloader [1]"]
    assert [len(row) for row in rows] == [len(header)] * 4
    assert "[1] reads loose files" in run.stdout

    subprocess.run([sys.executable, "-m", "benchmarks.chart", results, chart], cwd=ROOT, check=True, timeout=50)
    widths = [float(bar.get("width")) for bar in ElementTree.parse(chart).iterfind(".//{*}rect")]
    ratio = report["results"][0]["ratio"]
    assert len(widths) == 4
    assert widths[1] / widths[0] == pytest.approx(min(ratio, 1 / ratio), abs=0.001)


def test_a_footprint_counts_pages_shared_with_the_idle_parent_once(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import footprint

    program = """if True:
        import os
        inherited = b"a" * 40_000_000
        if os.fork() == 0:
            own = b"b" * 20_000_000
            print(flush=True)
            os.read(0, 1)
        else:
            os.wait()
    """
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert 60e6 < footprint.of_trial(psutil.Process(parent.pid)) < 90e6


def test_a_trial_past_its_deadline_is_reported_as_failed(tmp_path):
    run = benchmark(tmp_path, "raw", "--deadline", "0.05")
    assert run.returncode == 1
    assert "webdataset failed: still running after 0.05 s" in run.stdout


def test_the_distant_server_answers_ranges_on_one_connection(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import servers

    (tmp_path / "a.tar").write_bytes(data := os.urandom(600_000))
    with servers.serving("distant", str(tmp_path), "") as url:
        client = http.client.HTTPConnection(url.removeprefix("http://"))
        for name, wanted, status, body in [
            ("a.tar", "", 200, data),
            ("b.tar", "", 404, b""),
            ("a.tar", "bytes=5-300000", 206, data[5:300_001]),
            ("a.tar", "bytes=600000-", 416, b""),
        ]:
            client.request("GET", f"/{name}", headers={"Range": wanted})
            response = client.getresponse()
            assert (response.status, response.read(), response.will_close) == (status, body, False)
        client.close()


def test_a_cached_epoch_reports_its_requests(tmp_path):
    run = benchmark(tmp_path, "http-cached", "--only", "fastshard")
    assert run.returncode == 0, run.stdout + run.stderr
    if "skipped" in run.stderr:
        pytest.skip(run.stderr)
    assert "fastshard made 0 requests for data" in run.stdout


def test_an_unknown_workload_is_refused(tmp_path):
    run = benchmark(tmp_path, "nonsense")
    assert run.returncode == 2
    assert "--list" in run.stderr


@pytest.mark.parametrize(
    ("batches", "dtype", "complaint"),
    [
        ([[3], [2, 1]], "float32", None),
        ([[1, 2]], "float32", "other delivered 2 of 3 samples"),
        ([[2, 2, 2]], "float32", "label_checksum"),
        ([[1, 2, 3]], "float16", "fields"),
    ],
)
def test_the_same_work_check_forgives_only_order_and_batching(monkeypatch, batches, dtype, complaint):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.work import differences, tally

    def work(batches, dtype):
        return tally((np.zeros((len(labels), 4), dtype), np.array(labels)) for labels in batches)

    found = differences({"one": work([[1, 2, 3]], "float32"), "other": work(batches, dtype)}, 3)
    assert found[0].startswith(complaint) if complaint else not found


@pytest.mark.parametrize(
    ("dtype", "labels", "pattern", "complaint"),
    [
        ("float32", [2, 0, 1], None, None),
        ("uint8", [2, 0, 1], r"uint8\[\d+\]", None),
        ("uint8", [2, 0, 1], None, "fields"),
        ("int8", [2, 0, 1], r"uint8\[\d+\]", "fields"),
        ("uint8", [2, 1, 1], r"uint8\[\d+\]", "label_checksum"),
        ("float32", [0, 1], None, "peer delivered 2 of 3 samples"),
    ],
)
def test_a_peer_may_differ_only_as_it_declares(monkeypatch, dtype, labels, pattern, complaint):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.work import departures, tally

    work = tally([(np.zeros((len(labels), 4), dtype), np.array(labels))])
    found = departures("peer", work, 3, ["0: float32[4]", "1: int64[]"], pattern)
    assert found[0].startswith(complaint) if complaint else not found


def test_the_clips_benchmark_compares_equal_clips(tmp_path):
    (video := tmp_path / "a.mp4").write_bytes(ffmpeg_video("mp4", "libx264"))
    (sound := tmp_path / "a.flac").write_bytes(sndfile("FLAC", seconds=5))
    command = [sys.executable, "-m", "benchmarks.clips", video, sound, "--clips", "2", "--data", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("| a.mp4 |") == run.stdout.count("| a.flac |") == 2
