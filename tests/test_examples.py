"""The examples run, and the package imports lazily."""

import re
import subprocess
import sys
from pathlib import Path

from shardlib import run_script

import fastshard

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name):
    result = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_network_learns():
    output = run_example("train.py")
    assert "fused: JPEG decoding" in output
    assert int(re.search(r"epoch 3: accuracy (\d+)%; 2,048 samples", output)[1]) >= 90


def test_every_exported_name_resolves():
    assert all(getattr(fastshard, name) is not None for name in fastshard.__all__)


def test_writing_does_not_import_torch(tmp_path):
    source = """
        import sys, fastshard
        with fastshard.TarWriter(sys.argv[1]) as writer:
            writer.write({"__key__": "a", "txt": "text", "json": {}})
        print("torch" in sys.modules)
    """
    assert run_script(tmp_path, source, tmp_path / "a.tar").strip() == "False"
