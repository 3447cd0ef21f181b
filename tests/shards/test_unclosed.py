"""What becomes of the current shard when nobody closes its writer."""

import gc
import io
import json
import subprocess
import tarfile

import pytest
from shardlib import script

from fastshard import ShardWriter, TarWriter

PRELUDE = """
import atexit, json, multiprocessing, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from fastshard import ShardWriter

def fill(sink, keys="abcde"):
    for key in keys:
        sink.write({"__key__": key, "cls": 1})

def opened(pattern="%d.tar", **options):
    return ShardWriter(pattern, maxcount=3, verbose=0, **options)

def local(fails=False):
    fill(sink := opened())
    assert not fails

def kept(fails=False, **options):
    global sink
    fill(sink := opened(**options))
    assert not fails

def in_child(*args):
    multiprocessing.get_context("fork").Process(target=args[0], args=args[1:]).start()
"""
FINISHED = {
    "global": "kept()",
    "local": "local()",
    "exit": "kept(); sys.exit(0)",
    "caught exit": "kept()\ntry: sys.exit(1)\nexcept SystemExit: pass",
    "late thread": "sink = opened(); threading.Timer(0.2, fill, [sink]).start()",
    "own exit hook": "fill(sink := opened(), 'abcd'); atexit.register(fill, sink, 'e')",
    "child": "in_child(kept)",
    "child with a pool": "in_child(lambda: kept() or globals().setdefault('p', ThreadPoolExecutor()).submit(int))",
    "post uses threads": "kept(post=lambda name: ThreadPoolExecutor().submit(int).result())",
    "post uses a lasting pool": "pool = ThreadPoolExecutor(); kept(post=lambda name: pool.submit(int).result())",
    "a pool still writes": "pool = ThreadPoolExecutor(1); sink = opened(post=lambda name: pool.submit(int))\n"
    "pool.submit(fill, sink, 'abcd').result(); pool.submit(time.sleep, 0.2); pool.submit(fill, sink, 'e')",
}
DISCARDED = {
    "global": "kept(True)",
    "local": "local(True)",
    "exit": "kept(); sys.exit(1)",
    "built-in exit": "kept(); exit(2)",
    "exit with a local": "def main(): fill(sink := opened()); sys.exit('no disk')\nmain()",
    "interrupt": "kept(); raise KeyboardInterrupt",
    "thread": "threading.Thread(target=local, args=[True]).start()",
    "child": "in_child(local, True)",
}


def keys_in(source):
    with tarfile.open(fileobj=source) if isinstance(source, io.BytesIO) else tarfile.open(source) as archive:
        return "".join(name[0] for name in archive.getnames())


def run(folder, ending, *args):
    command = [*script(folder, PRELUDE + ending), *args]
    errors = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60).stderr
    return [keys_in(path) for path in sorted(folder.glob("*.tar"))], errors


@pytest.mark.parametrize("ending", FINISHED.values(), ids=FINISHED)
def test_a_program_that_ends_well_keeps_all_that_it_wrote(tmp_path, ending):
    assert run(tmp_path, ending) == (["abc", "de"], "")


@pytest.mark.parametrize("ending", DISCARDED.values(), ids=DISCARDED)
def test_a_failing_program_discards_the_current_shard(tmp_path, ending):
    shards, errors = run(tmp_path, ending)
    assert shards == ["abc"] and "1.tar was not saved" in errors


def test_the_last_shard_is_uploaded_and_indexed_at_exit(tmp_path, s3):
    options = json.dumps(s3.options).replace("127.0.0.1", "localhost")  # a name is looked up in a thread pool
    ending = "kept(pattern=sys.argv[1], storage_options=json.loads(sys.argv[2]), index=True)"
    assert run(tmp_path, ending, f"{s3.bucket}/%d.tar", options) == ([], "")
    assert keys_in(io.BytesIO(s3.fs.cat(f"{s3.bucket}/1.tar"))) == "de" and s3.fs.exists(f"{s3.bucket}/1.tar.fsidx")


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_writer_finishes_its_shard(tmp_path, in_a_cycle):
    finished, stream = [], io.BytesIO()
    owner = [ShardWriter(tmp_path / "%d.tar", post=finished.append), TarWriter(tmp_path / "a.tar"), TarWriter(stream)]
    for index in range(3):
        owner[index].write({"__key__": "a", "cls": 1})
    owner.append(owner if in_a_cycle else None)
    del owner
    gc.collect()
    assert list(map(keys_in, [*finished, tmp_path / "a.tar"])) == ["a", "a"] and len(stream.getvalue()) == 10240


def test_a_dropped_writer_replaces_no_file_with_nothing_or_with_an_earlier_attempt(tmp_path):
    first = TarWriter(path := tmp_path / "a.tar")
    first.write({"__key__": "a", "cls": 1})
    with TarWriter(path) as second:
        second.write({"__key__": "b", "cls": 1})
    with pytest.warns(RuntimeWarning, match="a later writer took its name"):
        del first
    TarWriter(path)
    assert keys_in(path) == "b"


def test_a_failure_to_finish_is_reported(tmp_path):
    with open(tmp_path / "a.tar", "wb") as file:
        (writer := TarWriter(file)).write({"__key__": "a", "cls": 1})
    with pytest.warns(RuntimeWarning, match=r"a\.tar has no end marker.*closed file"):
        del writer
