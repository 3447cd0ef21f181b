"""The header parser, against tarfile and GNU tar."""

import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import given, settings, strategies as st
from shardlib import needs_gnu_tar, special, tar_bytes

from fastshard import ShardError
from fastshard.tar._parser import Parser
from fastshard.tar.members import expand, members


class Trickle(io.BytesIO):
    """A stream that returns less than it is asked for, as pipes do."""

    def read(self, size=-1):
        return super().read(min(size, 777))


@pytest.fixture(params=["file", "stream"])
def parse(request, tmp_path):
    def files(data, require_end=True):
        path = tmp_path / "x.tar"
        path.write_bytes(data)
        with open(path, "rb") as file:
            parser = Parser(file.fileno() if request.param == "file" else Trickle(data), "x.tar", require_end)
            return [(m.name, expand(m, parser.read(), "x.tar")) for m in members(parser) if m.target is None]

    return files


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_reads_what_tarfile_wrote(parse, format):
    files = [("a.txt", b""), ("d" * 120 + "/" + "n" * 90 + ".bin", os.urandom(513)), ("é猫.x", os.urandom(300_000))]
    assert parse(tar_bytes([special("d", tarfile.DIRTYPE), *files], format)) == files


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.text("ab/. é猫\udce9", min_size=1, max_size=300), st.binary(max_size=1500)), max_size=6),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_any_name_and_size_round_trips(files, format):
    files = [(name + "x", data) for name, data in files]
    parser = Parser(Trickle(tar_bytes(files, format)), "x.tar")
    assert [(member.name, parser.read()) for member in members(parser)] == files


@needs_gnu_tar
@pytest.mark.parametrize("format", ["v7", "oldgnu", "gnu", "ustar", "pax"])
def test_reads_what_gnu_tar_wrote(parse, tmp_path, format):
    files = {"a.jpg": os.urandom(5000), "b.cls": b"3"}
    if format in ("oldgnu", "gnu", "pax"):
        files["n" * 200 + ".txt"] = b"long"
        files["holes.bin"] = (bytes(65536) + b"x" * 4096) * 30
    for name, data in files.items():
        with open(tmp_path / name, "wb") as file:
            for start in range(0, len(data), 4096):
                piece = data[start : start + 4096]
                file.write(piece) if any(piece) else file.seek(len(piece), os.SEEK_CUR)
    sparse = ["--sparse"] if "holes.bin" in files else []
    archive = subprocess.check_output(["tar", "-c", f"--format={format}", *sparse, *files], cwd=tmp_path)
    assert dict(parse(archive)) == files


def test_every_cut_before_the_end_marker_raises(parse):
    data = tar_bytes([("a.x", b"1" * 700), ("n" * 150 + ".x", b"2" * 1024)])
    needed = len(data.rstrip(b"\0")) + 1024
    for cut in [*range(0, needed, 512), *range(100, needed, 331)]:
        with pytest.raises(ShardError) as caught:
            parse(data[:cut])
        assert (caught.value.url, caught.value.offset) == ("x.tar", cut)
    assert len(parse(data[:needed])) == 2
    assert len(parse(data[: needed - 1024], require_end=False)) == 2


def test_a_cut_member_is_named_with_its_sizes(parse):
    with pytest.raises(ShardError, match=r"x.tar, at byte 1,512: .*'a.jpg' \(18,911 bytes declared, 1,000 present"):
        parse(tar_bytes([("a.jpg", b"j" * 18911)])[:1512])


def test_any_flipped_header_byte_raises(parse):
    data = tar_bytes([("a.x", b"1"), ("b.x", b"2")])
    for position in range(1024, 1536, 3):
        damaged = bytearray(data)
        damaged[position] ^= 0x41
        with pytest.raises(ShardError, match="at byte 1,024"):
            parse(bytes(damaged))


@needs_gnu_tar
def test_agrees_with_gnu_tar_on_a_corpus(parse, request, tmp_path):
    corpus = request.config.getoption("--tar-corpus")
    if corpus is None:
        pytest.skip("pass --tar-corpus DIR to compare with GNU tar on a folder of archives")
    paths = sorted(corpus.glob("*.tar"))
    assert paths
    for path in paths:
        ours = parse(path.read_bytes(), require_end=False)
        listing = subprocess.run(["tar", "--quoting-style=literal", "-tf", path], capture_output=True).stdout
        kinds = subprocess.run(["tar", "-tvf", path], capture_output=True).stdout.splitlines()
        names = [os.fsdecode(name) for name, line in zip(listing.splitlines(), kinds) if line[:1] in b"-C"]
        assert [name for name, _ in ours] == names, path
        (folder := tmp_path / path.stem).mkdir()
        command = ["tar", "-xf", path, "-C", folder, "--no-wildcards", "--", *dict(ours)]
        if ours and subprocess.run(command, capture_output=True).returncode:
            with tarfile.open(path) as archive:  # GNU tar cannot extract sparse data that is not in whole blocks
                assert ours == [(info.name, archive.extractfile(info).read()) for info in archive if info.isreg()], path
        else:
            assert dict(ours) == {name: (folder / name).read_bytes() for name in names}, path
