"""The writers, against tarfile, GNU tar and webdataset."""

import errno
import io
import os
import signal
import subprocess
import sys
import tarfile
import time

import numpy as np
import pytest
import torch
import webdataset as wds
from hypothesis import given, settings, strategies as st

from fastshard.shards.writer import ShardWriter, TarWriter
from fastshard.storage import publish
from fastshard.tar._header import HeaderWriter

# webdataset leaves the files that it reads open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def samples(count):
    return [{"__key__": f"{index:04d}", "txt": "x" * (index * 37 % 600), "cls": index} for index in range(count)]


def write(target, items, writer_class=TarWriter, **options):
    with writer_class(target, **options) as writer:
        return [writer.write(sample) for sample in items]


def members(source):
    with tarfile.open(fileobj=io.BytesIO(source if isinstance(source, bytes) else source.read_bytes())) as archive:
        return [(member.name, archive.extractfile(member).read()) for member in archive]


def names(folder):
    return sorted(os.listdir(folder))


@pytest.fixture(params=["unnamed", "hidden", "copied"])
def any_file_system(request, monkeypatch):
    """Also acts as one without O_TMPFILE, and as one that cannot link such a file."""

    def no_link(*arguments, **options):
        raise OSError(errno.EXDEV, "no link")

    if request.param == "hidden":
        monkeypatch.setattr(publish, "_open_unnamed", lambda folder: None)
    elif request.param == "copied":
        monkeypatch.setattr(os, "link", no_link)


@pytest.mark.parametrize("options", [{}, {"keep_meta": True, "user": "me", "group": "us", "mode": 0o640}])
def test_the_bytes_and_sizes_equal_those_of_webdataset(options):
    items = [*samples(30), {"__key__": "a.b/c", "__url__": "u", "_note": "n", "b.JPG": os.urandom(10**5), "a": b""}]
    ours, theirs = io.BytesIO(), io.BytesIO()
    assert write(ours, items, mtime=5, **options) == write(theirs, items, wds.TarWriter, mtime=5, **options)
    assert ours.getvalue() == theirs.getvalue()


@settings(deadline=None, derandomize=True)
@given(
    st.dictionaries(
        st.text(st.characters(codec="utf-8", exclude_characters="\0./_"), min_size=1, max_size=150),
        st.binary(max_size=1100),
        max_size=5,
    )
)
def test_tarfile_reads_any_names_and_contents(contents):
    stream = io.BytesIO()
    write(stream, [{"__key__": key, "bin": data} for key, data in contents.items()])
    assert members(stream.getvalue()) == [(f"{key}.bin", data) for key, data in contents.items()]


def test_names_of_every_length_read_back():
    keys = [start + "k" * length for start in ("k", "é") for length in range(1100)]
    stream = io.BytesIO()
    write(stream, [{"__key__": key, "a": b""} for key in keys])
    assert members(stream.getvalue()) == [(f"{key}.a", b"") for key in keys]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"])
def test_gnu_tar_and_webdataset_read_odd_names(tmp_path, suffix):
    keys = ["plain", "k" * 96, "k" * 97, "d" * 200 + "/" + "e" * 200, "v1.0/猫 é", os.fsdecode(b"caf\xe9")]
    path = tmp_path / f"shard{suffix}"
    write(path, [{"__key__": key, "cls": index} for index, key in enumerate(keys)])
    assert (b"ustar" in path.read_bytes()) == (suffix == ".tar")
    subprocess.run(["tar", "xf", path, "-C", tmp_path], check=True, capture_output=True)
    assert [int((tmp_path / f"{key}.cls").read_bytes()) for key in keys] == list(range(len(keys)))
    read = wds.WebDataset(str(path), shardshuffle=False).decode().to_tuple("cls", "__key__")
    assert list(read) == list(enumerate(keys))


@pytest.mark.parametrize("size", [2**33 - 512, 2**33, 2**34 + 512])
def test_headers_hold_sizes_over_8_gb(tmp_path, size):
    headers = HeaderWriter("u", "g", 0o444, 1)
    with open(tmp_path / "sparse.tar", "wb") as file:
        file.write(headers.header("big.bin", size))
        file.seek(size, os.SEEK_CUR)
        file.write(headers.header("next.bin", 0) + bytes(10240))
    with tarfile.open(file.name) as archive:
        assert [(member.name, member.size) for member in archive] == [("big.bin", size), ("next.bin", 0)]
    listing = subprocess.check_output(["tar", "tvf", file.name], text=True)
    os.unlink(file.name)
    assert [int(line.split()[2]) for line in listing.splitlines()] == [size, 0]


@pytest.mark.parametrize("compress", [False, True, "bz2", "xz"])
def test_repeat_runs_give_the_same_bytes(monkeypatch, compress):
    def run(now):
        monkeypatch.setattr(time, "time", lambda: now)
        tensors = [torch.ones(3), torch.ones(3, dtype=torch.bfloat16)]
        sample = {"__key__": "a", "json.gz": [1], "npz": {"a": np.ones(3)}, "pth": tensors, "pkl": tensors}
        stream = io.BytesIO()
        write(stream, [sample], compress=compress)
        return stream.getvalue(), tensors

    # The first run's tensors stay alive, so that the second's have other addresses.
    first, second = run(1e9), run(2e9)
    assert first[0] == second[0]


def test_buffers_are_written_as_their_bytes():
    stream = io.BytesIO()
    sample = {"__key__": np.str_("k"), "a": bytearray(b"ab"), "b": np.array([1], "<u2").data, "c": np.bytes_(b"c")}
    assert write(stream, [sample], encoder=False) == [5]
    assert members(stream.getvalue()) == [("k.a", b"ab"), ("k.b", b"\1\0"), ("k.c", b"c")]


@pytest.mark.parametrize("encoder", [{"x": lambda n: bytes(n)}, lambda sample: {**sample, "x": bytes(sample["x"])}])
def test_custom_encoders(encoder):
    stream = io.BytesIO()
    write(stream, [{"__key__": "a", "x": 2}], encoder=encoder)
    assert members(stream.getvalue()) == [("a.x", b"\0\0")]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"__key__": "clip.1", "cls": 1}, "'clip_1' instead"),
        ({"__key__": "first", "txt": "x"}, "same key"),
        ({"__key__": "dir/", "cls": 1}, "file name"),
        ({"__key__": "a\0b", "cls": 1}, "NUL"),
        ({"__key__": "__meta__/a", "cls": 1}, "skip folders"),
        ({"__key__": 7, "cls": 1}, "string under '__key__'"),
        ({"cls": 1}, "string under '__key__'"),
        ({"__key__": "a", "_note": "x"}, "no field"),
        ({"__key__": "a", "a/b": b""}, "no slash"),
        ({"__key__": "a", "": b""}, "file extension"),
        ({"__key__": "a", 0: b""}, "must be strings"),
        ({"__key__": "a", "jpg": b"", "JPG": b""}, "clash"),
        ({"__key__": "a", "cls": 1, "png": np.full((2, 2), np.nan)}, "NaN"),
        ({"__key__": "a", "cls": 1, "txt": None}, "expected a str"),
    ],
)
def test_a_refused_sample_leaves_no_trace(tmp_path, sample, message):
    with TarWriter(tmp_path / "all.tar") as one, ShardWriter(tmp_path / "%d.tar", maxcount=1, verbose=0) as many:
        for writer in one, many:
            writer.write({"__key__": "first", "cls": 1})
            with pytest.raises(ValueError, match=message):
                writer.write(sample)
        one.write({"__key__": "last", "cls": 2})
    assert members(tmp_path / "all.tar") == [("first.cls", b"1"), ("last.cls", b"2")]
    assert (names(tmp_path), many.total) == (["0.tar", "all.tar"], 1)


@pytest.mark.parametrize(
    "options",
    [{"maxcount": 11}, {"maxcount": 19}, {"maxsize": 2000}, {"maxsize": 3e3, "maxcount": 10, "start_shard": 4}],
)
def test_shards_roll_over_where_those_of_webdataset_do(tmp_path, monkeypatch, capsys, options):
    def run(writer_class, folder):
        folder.mkdir()
        monkeypatch.chdir(folder)
        log = []
        with writer_class("s-%05d.tar", post=lambda name: log.append(members(folder / name)), **options) as writer:
            for sample in samples(57):
                log.append((writer.shard, writer.count, writer.size, writer.total, writer.fname))
                writer.write(sample)
        return log, names(folder), capsys.readouterr().out

    assert run(ShardWriter, tmp_path / "ours") == run(wds.ShardWriter, tmp_path / "theirs")


def test_finish_starts_a_new_shard_only_if_a_sample_follows(tmp_path):
    with ShardWriter(tmp_path / "%d.tar", verbose=0) as writer:
        for sample in samples(2):
            writer.write(sample)
            writer.finish()
    assert names(tmp_path) == ["0.tar", "1.tar"]
    with pytest.raises(ValueError, match="closed"):
        writer.write(samples(1)[0])


@pytest.mark.parametrize("opener", [None, lambda name: open(name, "wb")])  # noqa: SIM115
def test_next_stream_before_a_sample_leaves_no_empty_shard(tmp_path, opener):
    finished = []
    with ShardWriter(tmp_path / "%d.tar", verbose=0, opener=opener, post=finished.append) as writer:
        for sample in samples(2):
            writer.next_stream()
            writer.next_stream()
            writer.write(sample)
    assert names(tmp_path) == [os.path.basename(name) for name in finished] == ["0.tar", "1.tar"]
    assert [len(members(tmp_path / name)) for name in finished] == [2, 2]


def test_no_other_way_of_ending_a_shard_leaves_an_empty_one(tmp_path):
    with ShardWriter(tmp_path / "unused-%d.tar", verbose=0) as writer:
        writer.pattern = str(tmp_path / "%d.tar")
        writer.next_stream()
        writer.finish()
        writer.write(samples(1)[0])
        writer.next_stream()
    assert names(tmp_path) == ["0.tar"] and writer.shard == 1


def test_streams_from_an_opener_are_closed_before_post(tmp_path):
    opened, closed = [], []

    def opener(name):
        opened.append(open(tmp_path / name, "wb"))  # noqa: SIM115
        return opened[-1]

    write("%d.tar", samples(3), ShardWriter, maxcount=2, opener=opener, post=lambda _: closed.append(opened[-1].closed))
    assert closed == [True, True]
    assert [len(members(tmp_path / name)) for name in names(tmp_path)] == [4, 2]


def test_a_file_appears_only_when_complete(tmp_path, any_file_system):
    path = tmp_path / "a.tar"
    path.write_bytes(b"old")
    with TarWriter(path) as writer:
        writer.write({"__key__": "a", "bin": bytes(10**6)})
        assert path.read_bytes() == b"old"
    assert members(path) == [("a.bin", bytes(10**6))]
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert names(tmp_path) == ["a.tar", "plain"]


def test_an_exception_keeps_only_the_finished_shards(tmp_path, any_file_system):
    finished, descriptors = [], names("/proc/self/fd")
    with pytest.raises(KeyboardInterrupt), ShardWriter(tmp_path / "%d.tar", maxcount=2, post=finished.append) as writer:
        for sample in samples(5):
            writer.write(sample)
        raise KeyboardInterrupt
    assert names(tmp_path) == [os.path.basename(name) for name in finished] == ["0.tar", "1.tar"]
    assert set(names("/proc/self/fd")) <= set(descriptors)


def test_a_kill_keeps_only_the_finished_shards(tmp_path):
    program = """
import os, signal
from fastshard.shards.writer import ShardWriter
writer = ShardWriter("%d.tar", maxcount=2)
for key in "abc":
    writer.write({"__key__": key, "bin": bytes(10**6)})
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGKILL
    assert [path.name for path in tmp_path.glob("*.tar")] == ["0.tar"]
    assert len(members(tmp_path / "0.tar")) == 2
    if (descriptor := publish._open_unnamed(tmp_path)) is not None:
        os.close(descriptor)
        assert names(tmp_path) == ["0.tar"]


def test_a_forked_child_that_exits_does_not_touch_the_file(tmp_path):
    program = """
import os, sys
from fastshard.shards.writer import TarWriter
writer = TarWriter("a.tar")
writer.write({"__key__": "a", "cls": 1})
if not os.fork():
    sys.exit()
os.wait()
writer.close()
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True).stderr == b""
    assert members(tmp_path / "a.tar") == [("a.cls", b"1")]


def test_a_stream_gets_no_end_marker_after_an_exception():
    stream = io.BytesIO()
    with pytest.raises(KeyError), TarWriter(stream) as writer:
        writer.write({"__key__": "a", "cls": 1})
        raise KeyError
    assert len(stream.getvalue()) == 1024


def test_a_failed_write_is_not_forgotten():
    writer = TarWriter("/dev/full")
    with pytest.raises(OSError, match="No space"):
        writer.write({"__key__": "a", "bin": bytes(10**6)})
    for call in lambda: writer.write({"__key__": "b", "cls": 1}), writer.close:
        with pytest.raises(OSError, match="earlier write"):
            call()


def test_short_writes_are_completed():
    class Trickle(io.RawIOBase):
        received = b""

        def write(self, data):
            self.received += data[:700]
            return len(data[:700])

    trickle, whole = Trickle(), io.BytesIO()
    for stream in trickle, whole:
        write(stream, samples(3))
    assert trickle.received == whole.getvalue()


def test_a_symbolic_link_is_written_through(tmp_path):
    (tmp_path / "link.tar").symlink_to("real.tar")
    write(tmp_path / "link.tar", samples(1))
    assert (tmp_path / "link.tar").is_symlink()
    assert len(members(tmp_path / "real.tar")) == 2


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: TarWriter("missing/a.tar"), FileNotFoundError, "Create the folder first: 'missing/a.tar'"),
        (lambda: TarWriter("."), IsADirectoryError, "directory"),
        (lambda: TarWriter("pipe:cat > a.tar", index=True), ValueError, "no place for a sidecar"),
        (lambda: TarWriter(io.StringIO()), TypeError, "'wb'"),
        (lambda: TarWriter("a.tar", compress="lz4"), ValueError, "choose 'gz'"),
        (lambda: TarWriter("a.tar", encoder="json"), ValueError, "encoder must be"),
        (lambda: TarWriter("a.tar", mtime=-1), ValueError, "mtime"),
        (lambda: TarWriter("a.tar", user="u" * 32), ValueError, "at most 31"),
        (lambda: ShardWriter("a.tar"), ValueError, "%05d"),
        (lambda: ShardWriter("%d.tar", maxcount=0), ValueError, "positive"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, monkeypatch, create, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        create()
    assert names(tmp_path) == []
