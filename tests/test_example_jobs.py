"""Each whole job, killed and resumed under torchrun, ends with the weights of an unbroken run."""

import json
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from shardlib import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")

EXAMPLES = Path(__file__).parent.parent / "examples"
# The imports cost more than the jobs. So they are done once, and torchrun and its ranks are forked.
TORCHRUNS = """
    import json, multiprocessing, os, socket, sys
    import torch._dynamo, torch.distributed.run, torchvision

    def torchrun(arguments):
        os.dup2(os.open(arguments.pop(0), os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(1, 2)
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
        sys.path.insert(0, os.path.dirname(arguments[0]))
        forked = "--start-method", "fork", "--run-path"
        torch.distributed.run.main(["--nproc-per-node", "2", *address, *forked, *arguments])

    for arguments in json.loads(sys.argv[1]):
        process = multiprocessing.get_context("fork").Process(target=torchrun, args=(arguments,))
        process.start()
        process.join()
"""


@pytest.fixture
def broken_and_unbroken(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(example, *options):
        """Returns the number of steps, after checking that the kill changed nothing."""
        runs = {"unbroken": ["a"], "killed": ["b", "--die-at", "11"], "resumed": ["b"]}
        commands = [
            [tmp_path / name, EXAMPLES / example, tmp_path / folder, *rest, *options]
            for name, (folder, *rest) in runs.items()
        ]
        run_script(tmp_path, TORCHRUNS, json.dumps(commands, default=str))
        unbroken, killed, resumed = ((tmp_path / name).read_text() for name in runs)
        ending = re.search(r"^steps 0 to (\d+), weights \w+$", unbroken, re.MULTILINE)
        assert ending, unbroken
        assert "SIGKILL" in killed
        assert ending[0].replace("steps 0", "steps 8") in resumed
        # Weights that have diverged would be equal too.
        assert all(weights.isfinite().all() for weights in torch.load(tmp_path / "b/checkpoint.pt")["model"].values())
        return int(ending[1])

    return run


def test_language(broken_and_unbroken, tmp_path, monkeypatch):
    from tokenizers import ByteLevelBPETokenizer

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(topics.values(), 1000, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert broken_and_unbroken("language.py", "--tokenizer-file", tmp_path / "tokenizer.json") == 2 * 128 // (2 * 4)


def test_speech(broken_and_unbroken):
    # Two epochs of about 380 seconds, in batches of at most 12 on each of two ranks.
    assert 32 <= broken_and_unbroken("speech.py") <= 44


def test_captions(broken_and_unbroken):
    assert broken_and_unbroken("captions.py") == 2 * 13  # 200 of the subset for each rank, in batches of 16
