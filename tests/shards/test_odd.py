"""Shards that are odd but sound read right, by every route."""

import os
import shutil
import subprocess
import tarfile
from urllib.parse import quote

import pytest
from routes import PLACES, READERS, by_shard, samples_by, store
from shardlib import needs_gnu_tar, special, tar_bytes, write_tar

import fastshard
from fastshard import ShardDataset, WebDataset

A, B = [("a.x", b"1"), ("a.y", b"2")], [("b.x", b"3"), ("b.y", b"4")]
AB = [("a", {"x": b"1", "y": b"2"}), ("b", {"x": b"3", "y": b"4"})]
LONG = "d" * 300 + "/" + "é猫" * 200


def bare(members):
    """With an end marker but no padding, as Go, Rust and Node write."""
    return tar_bytes(members)[: 1024 * len(members) + 1024]


PLAIN = {
    "concatenated": (tar_bytes(A) + tar_bytes(B), AB),
    "concatenated-bare": (bare(A) + bare(B), AB),
    "concatenated-mixed": (bare(A[:1]) + tar_bytes(A[1:]) + tar_bytes(B[:1]) + bare(B[1:]), AB),
    "after-an-empty-archive": (tar_bytes([]) + tar_bytes(A + B), AB),
    "large-records": (tar_bytes(A + B).ljust(1 << 20, b"\0"), AB),
    "global-header": (tar_bytes(A + B, pax_headers={"comment": "a commit"}), AB),
    "clutter": (
        tar_bytes(
            [
                *[(".DS_Store", b"?"), special("d.v1", tarfile.DIRTYPE), ("._a.x", b"?"), A[0], ("._a.y", b"?")],
                *[("d/.DS_Store", b"?"), ("README", b"?"), special("p.x", tarfile.FIFOTYPE), A[1]],
                *[("__MACOSX/._b.x", b"?"), *B],
            ]
        ),
        AB,
    ),
    "dot-slash": (
        tar_bytes([special("./", tarfile.DIRTYPE), ("./._a.x", b""), ("./a.x", b"1")]),
        [("./a", {"x": b"1"})],
    ),
    **{
        f"names-{format}": (
            tar_bytes([("a b#?;:${}.X", b"1"), ("caf\udce9.x", b"2"), (f"{LONG}.x", b"3")], format),
            [("a b#?;:${}", {"x": b"1"}), ("caf\udce9", {"x": b"2"}), (LONG, {"x": b"3"})],
        )
        for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    },
    "empty-and-zeros": (
        tar_bytes([("a.x", b""), ("a.y", bytes(20480)), ("b.x", b"")]),
        [("a", {"x": b"", "y": bytes(20480)}), ("b", {"x": b""})],
    ),
    "fields-differ": (tar_bytes([*A, ("b.z", b"3")]), [AB[0], ("b", {"z": b"3"})]),
}
REPEATED = {"key-returns": (tar_bytes(A + B + A), [AB[0], *AB])}
IRREGULAR = {
    "non-ascii-field": (tar_bytes([("a.É", b"1")]), [("a", {"é": b"1"})]),
    "hard-link": (
        tar_bytes([*A, B[0], special("b.y", tarfile.LNKTYPE, "./a.y")]),
        [AB[0], ("b", {"x": b"3", "y": b"2"})],
    ),
    "symbolic-links": (
        tar_bytes([special("d/c.x", tarfile.SYMTYPE, "../e.x"), special("e.x", tarfile.SYMTYPE, "raw"), ("raw", b"1")]),
        [("d/c", {"x": b"1"}), ("e", {"x": b"1"})],
    ),
}
SCATTERED = {"scattered": (tar_bytes([A[0], B[0], B[1], A[1]]), AB)}
ROUTES = [(place, indexed) for place in PLACES for indexed in (False, True) if (place, indexed) != ("pipe", True)]


def check(nginx, cases, place, indexed, reader):
    urls = store(nginx, place, {name: data for name, (data, _) in cases.items()}, indexed)
    assert by_shard(samples_by(reader, list(urls.values())), urls) == {name: case[1] for name, case in cases.items()}


@pytest.mark.parametrize(("place", "indexed"), ROUTES)
def test_odd_shards_read_right(nginx, place, indexed):
    every = PLAIN | REPEATED | IRREGULAR | SCATTERED
    for reader in READERS:
        check(nginx, PLAIN | REPEATED if reader == "steps" else every, place, indexed, reader)
    if place == "file" or (place, indexed) == ("http", True):
        check(nginx, every if place == "file" else PLAIN, place, indexed, "random")


@needs_gnu_tar
@pytest.mark.parametrize("options", ["--format=gnu", "--format=pax", "--format=pax --sparse-version=0.1 -b 128"])
def test_a_folder_packed_by_gnu_tar_reads_as_the_folder(nginx, tmp_path, options):
    (folder := tmp_path / "data").mkdir()
    for field in ("jpg", "txt"):
        for number in range(20):
            (folder / f"{number:02}.{field}").write_bytes(os.urandom(100 * number))
    os.link(folder / "01.jpg", folder / "02.copy")
    os.symlink("03.txt", folder / "04.link")
    with open(folder / "05.holes", "wb") as file:
        for start in range(0, 1 << 20, 1 << 15):
            os.pwrite(file.fileno(), b"x", start)
    data = subprocess.check_output(["tar", "-cS", *options.split(), "data/"], cwd=tmp_path)
    samples = [(f"data/{n:02}", {p.suffix[1:]: p.read_bytes() for p in folder.glob(f"{n:02}.*")}) for n in range(20)]
    for route in [
        ("file", False, "direct"),
        ("file", False, "random"),
        ("gzip", True, "direct"),
        ("http", True, "stage"),
    ]:
        check(nginx, {"folder": (data, samples)}, *route)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_samples_around_a_member_over_8_gib(tmp_path, format):
    info = tarfile.TarInfo("a.bin")
    info.size = 10 << 30
    with open(path := tmp_path / "big.tar", "wb") as file:
        file.write(info.tobuf(format))
        file.seek(info.size, os.SEEK_CUR)
        file.write(bare(B))
    assert len(dataset := ShardDataset(path)) == 2 and dataset[1]["y"] == b"4"
    assert list(WebDataset(path, select_files=lambda name: name != "a.bin").to_tuple("x y")) == [(b"3", b"4")]


@pytest.mark.parametrize(
    "name",
    ["a b", "a#b", "a?b", "a;b", "a:b", "$a", "${a}", "{1,2}", "{1..2}", "a{", "[a]", "a%20b", "a\\b", "é\udce9"],
)
def test_odd_names_of_shards_and_their_folders(nginx, name):
    (folder := nginx.root / name).mkdir()
    path = write_tar(folder / f"{name}.tar", A)
    shutil.copy(path, folder / "0.tgz")
    (nginx.root / "a").write_bytes(tar_bytes(B))  # what is left of the name if it is cut at # or ?
    escaped = quote(os.fsencode(f"{name}/{name}.tar"))
    named = [path, [path], f"file://{path}", f"file://{nginx.root}/{escaped}", f"{nginx.url}/{escaped}"]
    patterns = [f"{folder}/*.tar", f"{folder.as_uri()}/*.tar", f"{folder}/{{0..0}}.tgz"]
    for indexed in (False, True):
        for urls in [*named, *patterns]:
            assert list(WebDataset(urls).to_tuple("x y")) == [(b"1", b"2")], (urls, indexed)
        assert fastshard.build_index(folder) == fastshard.build_index(folder.as_uri()) == 2
    assert len(ShardDataset(path)) == 1


@needs_gnu_tar
def test_archives_joined_by_gnu_tar(tmp_path):
    for count in range(1, 21):
        first = write_tar(tmp_path / "a.tar", [(f"a{number}.x", b"") for number in range(count)])
        second = write_tar(tmp_path / "b.tar", [(f"b{number}.x", b"") for number in range(21 - count)])
        subprocess.run(["tar", "--concatenate", "-f", first, second], check=True)
        assert len(list(fastshard.WebDataset(first))) == 21
