"""What version 0.1.0 left on users' disks.

`release-0.1.0.tar.gz` has sources and, for each, that version's finished result and a run that it was killed in. They
were packed from /proc/self/cwd, since a run records the source's path.
"""

import subprocess
import sys
from pathlib import Path

import pytest
from packlib import contents

import fastshard
from fastshard.cli.main import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.mark.parametrize("source", ["pets", "list.csv", "old.tar"])
def test_a_released_result_is_kept_and_an_interrupted_one_continues(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["tar", "xpzf", Path(__file__).with_name("release-0.1.0.tar.gz")], check=True)
    finished, interrupted = tmp_path / f"{source}.finished", tmp_path / f"{source}.interrupted"
    before = contents(finished)
    assert main(["verify", str(finished)]) == 0
    assert fastshard.pack(f"/proc/self/cwd/{source}", finished, shards=3).reused == 3
    assert fastshard.pack(f"/proc/self/cwd/{source}", interrupted, shards=3).reused == 1
    assert contents(finished) == contents(interrupted) == before
