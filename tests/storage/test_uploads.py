"""Writing to URLs, on real servers."""

import gc
import io
import os
import subprocess
import sys
import tarfile
import traceback
from types import SimpleNamespace

import pytest

from fastshard import ShardWriter, TarWriter, build_index, gopen_schemes
from fastshard.shards.destinations import numbered
from fastshard.storage.uploads import open_upload

SAMPLES = [{"__key__": f"{index:04d}", "txt": "x" * index * 50, "cls": index} for index in range(5)]


def write(target, writer_class=TarWriter, **options):
    with writer_class(target, **options) as writer:
        for sample in SAMPLES:
            writer.write(sample)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def contents(files, folder):
    return {path.rpartition("/")[2]: files.cat_file(path) for path in files.find(folder)}


@pytest.fixture
def place(request, tmp_path_factory, monkeypatch):
    """The `url` of an empty folder, its `options`, and a function that gives its `files`."""
    folder, options = tmp_path_factory.mktemp("place"), None
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return SimpleNamespace(url=s3.bucket, options=s3.options, files=lambda: contents(s3.fs, s3.bucket))
    if request.param == "http":
        nginx = request.getfixturevalue("nginx")
        url, folder = nginx.url, nginx.root
    elif request.param == "fsspec":
        url = f"local://{folder}"
    else:
        monkeypatch.setitem(gopen_schemes, "own", lambda url, mode, bufsize: open(url[4:], mode))  # noqa: SIM115
        url = {"file": "file://", "pipe": "pipe:cat > ", "own": "own:"}[request.param] + str(folder)
    return SimpleNamespace(url=url, options=options, files=lambda: files_in(folder))


def places(*names):
    return pytest.mark.parametrize("place", names, indirect=True)


@places("http", "s3", "fsspec", "file", "pipe", "own")
def test_only_closing_publishes(place):
    def started():
        upload = open_upload(f"{place.url}/a", place.options)
        upload.write(bytes(6 << 20))
        upload.flush()
        return upload

    with open_upload(f"{place.url}/a", place.options) as upload:
        upload.write(b"old")
    with pytest.raises(KeyboardInterrupt), started():
        raise KeyboardInterrupt
    aborted = started()
    aborted.abort()
    aborted.close()
    started()
    gc.collect()
    assert place.files() == {"a": b"old"}
    started().close()
    assert place.files() == {"a": bytes(6 << 20)}


@places("http", "pipe")
def test_a_kill_publishes_nothing_and_a_fork_changes_nothing(place):
    code = f"""
import os, sys, fastshard.storage.uploads as uploads
whole, cut = (uploads.open_upload({place.url!r} + name) for name in ("/whole", "/cut"))
whole.write(b"one"); cut.write(bytes(3 << 20))
if not os.fork():
    cut.close(); sys.exit()
os.wait(); whole.write(b"two"); whole.close(); os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == -9
    assert place.files() == {"whole": b"onetwo"}


@places("http", "s3", "fsspec", "file", "pipe", "own")
@pytest.mark.parametrize("suffix", ["tar", "tar.zst"])
def test_remote_shards_equal_local_ones(place, tmp_path, suffix):
    write(f"{place.url}/%02d.{suffix}", ShardWriter, maxcount=3, storage_options=place.options)
    write(tmp_path / f"%02d.{suffix}", ShardWriter, maxcount=3)
    assert place.files() == files_in(tmp_path)
    assert len(place.files()) == 2


@places("http", "s3", "file")
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_sidecar_is_uploaded_and_goes_with_its_shard(place, tmp_path, name):
    write(f"{place.url}/{name}", index=True, storage_options=place.options)
    write(tmp_path / name)
    build_index(tmp_path / name)
    assert place.files() == files_in(tmp_path)
    write(f"{place.url}/{name}", storage_options=place.options)
    assert list(place.files()) == [name]


@places("fsspec")
def test_a_file_system_that_shows_partial_files_keeps_the_old_one(place, monkeypatch):
    def interrupted(source, target, size):
        target.write(source.read(1))
        raise KeyboardInterrupt

    write(f"{place.url}/a.tar")
    before = place.files()
    monkeypatch.setattr("shutil.copyfileobj", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(f"{place.url}/a.tar")
    assert place.files() == before


def test_a_failed_put_is_repeated_from_the_start(faulty):
    faulty.script = [{"status": 503}, {"drop": -1}]
    with open_upload(f"{faulty.url}/a", {"headers": {"X-Own": "1"}}) as upload:
        upload.write(data := os.urandom(100_000))
    assert files_in(faulty.root) == {"a": data}
    assert [headers["X-Own"] for headers in faulty.headers] == ["1"] * 3


def test_a_refusal_says_so_without_the_signature(faulty, capsys):
    faulty.always, url = {"status": 403}, f"{faulty.url}/my%20data-%d.tar.gz?sig=SECRET%2F"
    with pytest.raises(OSError, match="403") as caught:
        write(url, ShardWriter)
    assert "SECRET" not in "".join([*traceback.format_exception(caught.value), *capsys.readouterr()])
    assert [r.path for r in faulty.requests() if r.method == "PUT"] == ["/my%20data-0.tar.gz?sig=SECRET%2F"]


def test_a_failed_command_fails_the_writer_and_skips_post():
    finished = []
    with pytest.raises(OSError, match="status 3"):
        write("pipe:cat > /dev/null; exit 3 # %d", ShardWriter, post=finished.append)
    assert finished == []


def test_an_openers_upload_is_aborted_with_its_shard(tmp_path):
    with pytest.raises(KeyError), ShardWriter(tmp_path / "%d.tar", maxcount=2, opener=open_upload) as writer:
        for sample in SAMPLES[:3]:
            writer.write(sample)
        raise KeyError
    assert list(files_in(tmp_path)) == ["0.tar"]


@pytest.mark.parametrize("writer", ["TarWriter('-')", "ShardWriter('pipe:cat # %d')"])
def test_standard_output_gets_the_shard_alone(writer):
    code = f"import fastshard\nwith fastshard.{writer} as w:\n for s in {SAMPLES}: w.write(s)"
    write(expected := io.BytesIO())
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60).stdout == expected.getvalue()


@pytest.mark.parametrize("target", ["{}/a.tar.gz", "pipe:cat > {}/a.tar.gz", "pipe:gzip > {}/a.tar.gz"])
def test_a_shard_is_compressed_once(tmp_path, target):
    write(target.format(tmp_path))
    with tarfile.open(tmp_path / "a.tar.gz", "r:gz") as archive:
        assert len(archive.getnames()) == 10


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("100%%-%03x.tar", "100%-007.tar"),
        (
            "https://h/my%20data/%d0%b0%C3%A9/%05d.tar?s=a%2Fb%3d",
            "https://h/my%20data/%d0%b0%C3%A9/00007.tar?s=a%2Fb%3d",
        ),
        ("s3://b/my%%20set-%d.tar", "s3://b/my%20set-7.tar"),
        ("pipe:curl -w %{http_code} -T - h/%06d.tar", "pipe:curl -w %{http_code} -T - h/000007.tar"),
    ],
)
def test_a_url_keeps_its_escapes(pattern, name):
    assert numbered(pattern, 7) == name


@pytest.mark.parametrize("pattern", ["-", "https://h/my%20data.tar?sig=SECRET", "s3://b/%d-%d.tar"])
def test_a_url_needs_one_place_for_the_number(pattern):
    with pytest.raises(ValueError, match="one place") as caught:
        ShardWriter(pattern)
    assert "SECRET" not in str(caught.value)
