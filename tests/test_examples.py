"""The examples run, and the package imports lazily."""

import re
import socket
import subprocess
import sys
from pathlib import Path

from shardlib import run_script

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name):
    result = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_network_learns():
    output = run_example("train.py")
    assert "kernel: decode what is needed of the JPEG" in output
    assert int(re.search(r"epoch 3: accuracy (\d+)%; 2,048 samples", output)[1]) >= 90


def test_writing_does_not_import_torch(tmp_path):
    source = """
        import sys, fastshard
        with fastshard.TarWriter(sys.argv[1]) as writer:
            writer.write({"__key__": "a", "txt": "text", "json": {}})
        print("torch" in sys.modules)
    """
    assert run_script(tmp_path, source, tmp_path / "a.tar").strip() == "False"


def test_packing_reads_everything_back():
    assert run_example("packing.py").count(": 10 samples") == 5


def test_custom_decoder():
    assert run_example("custom_decoder.py") == "two cars [[0.0, 0.0, 4.0, 4.0], [2.0, 2.0, 8.0, 9.0]]\n"


def test_image_and_mask_stay_aligned():
    agreement = [int(share) for share in re.findall(r"(\d+)%", run_example("image_and_mask.py"))]
    assert len(agreement) == 2 and min(agreement) >= 97


def test_every_shuffle_shows_all_57_samples_in_its_own_order():
    orders = [re.findall(r"[a-f]\d\d", part) for part in run_example("shuffling.py").split(":")[1:]]
    assert len(orders[0]) == 57 and len(set(map(tuple, orders))) == 5
    assert all(sorted(order) == orders[0] for order in orders)


def test_a_killed_job_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

    def torchrun(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
        return subprocess.run(
            [*command, EXAMPLES / "resume.py", *arguments], capture_output=True, text=True, timeout=100
        )

    unbroken = torchrun(tmp_path / "unbroken")
    assert unbroken.stdout.startswith("steps 0 to 34, weights"), unbroken.stderr
    assert "SIGKILL" in torchrun(tmp_path / "broken", "--die-at", "11").stderr
    assert torchrun(tmp_path / "broken").stdout == unbroken.stdout.replace("steps 0", "steps 8")
