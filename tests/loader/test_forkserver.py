"""Programs under Python 3.14's default start method."""

import json
import subprocess
import sys

import pytest
from shardlib import script

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14: ./dev newest")

AS_A_MODULE = """
    import json, multiprocessing, sys

    IMPORTED = set(sys.modules)

    def draw(results):
        import numpy, torch
        results.put([numpy.random.rand(), torch.rand(1, dtype=torch.double).item()])

    if __name__ == "__main__":
        import fastshard

        multiprocessing.set_forkserver_preload(["colorsys"])
        imported = lambda _: {"colorsys", "torch", "fastshard.pool.worker"} <= sys.modules["__main__"].IMPORTED
        [ready] = fastshard.DataLoader([0], num_workers=1, collate_fn=imported)
        results = multiprocessing.Queue()
        for _ in range(2):
            multiprocessing.Process(target=draw, args=[results]).start()
        print(json.dumps([ready, results.get(), results.get()]))
"""


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=90, **options)


def test_workers_start_with_torch_imported_and_the_programs_own_processes_draw_apart(tmp_path):
    script(tmp_path, AS_A_MODULE)
    result = run([sys.executable, "-m", "program"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    ready, first, second = json.loads(result.stdout)
    assert ready
    assert first[0] != second[0] and first[1] != second[1]


def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    (tmp_path / "program.py").write_text("import fastshard; list(fastshard.DataLoader([0], num_workers=1))")
    result = run([sys.executable, tmp_path / "program.py"])
    assert result.returncode == 1
    assert "if __name__ == '__main__':" in result.stderr
