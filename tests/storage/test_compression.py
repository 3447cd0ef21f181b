"""Compression, against the gzip, bzip2, xz and zstd commands."""

import io
import random
import shutil
import struct
import subprocess
import tracemalloc
import zlib

import pytest

from fastshard.storage.compression import MAGIC_SIZE, compression_of, compressor, decompressing

pytestmark = pytest.mark.filterwarnings("error")
each_format = pytest.mark.parametrize("name", ["gzip", "bzip2", "xz", "zstd"])
TEXT = bytes(random.Random(0).choices(b"etaoin shrdlu", k=300))


def run(command, data):
    if not shutil.which(program := command.split()[0]):
        pytest.skip(f"needs {program}")
    return subprocess.run(command.split(), input=data, capture_output=True, check=True).stdout


class Trickle:
    def __init__(self, data, step):
        self.file, self.step = io.BytesIO(data), step

    def read(self, size):
        return memoryview(self.file.read(min(size, self.step)))


def unpack(data, name, step=1 << 20, size=1 << 20):
    reader = decompressing(Trickle(data, step), name)
    pieces = list(iter(lambda: reader.read(size), b""))
    assert max(map(len, pieces), default=0) <= size
    assert reader.read(size) == b""
    return b"".join(pieces)


@each_format
@pytest.mark.parametrize(("step", "size"), [(1, 1000), (7, 1), (1 << 20, 13), (1 << 20, 1 << 40)])
def test_every_member_is_read_however_the_bytes_arrive(name, step, size):
    member, empty = run(name, TEXT), run(name, b"")
    assert compression_of(member[:MAGIC_SIZE]) == compression_of(empty[:MAGIC_SIZE]) == name
    assert unpack(empty + member + bytes(8) + empty + member + bytes(513), name, step, size) == 2 * TEXT


@pytest.mark.parametrize(
    ("name", "command"),
    [("gzip", "gzip"), ("bzip2", "bzip2"), ("xz", "xz -0 -T2"), ("zstd", "pzstd -1 -c"), ("zstd", "zstd --long=31")],
)
def test_large_files_and_the_variants_of_each_format(name, command):
    data = random.Random(1).randbytes(600_000) + TEXT * 1000
    packed = run(command, data)
    assert compression_of(packed[:MAGIC_SIZE]) == name
    assert unpack(packed * 2, name) == data * 2


def test_gzip_headers_with_every_optional_field_may_arrive_in_pieces():
    header = b"\x1f\x8b\x08\x1e" + bytes(6) + b"\x06\x00BC\x02\x00\x00\x00" + b"name\0comment\0"
    member = header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + run("gzip", TEXT)[10:]
    assert run("gzip -d", member) == TEXT
    assert unpack(member * 2, "gzip", step=1) == TEXT * 2


@each_format
def test_a_cut_inside_any_member_raises(name):
    member = run(name, TEXT)
    for length in set(range(2 * len(member))) - {len(member)}:
        with pytest.raises(OSError, match=f"{name} data is cut short"):
            unpack((member * 2)[:length], name)


@each_format
def test_no_damaged_byte_changes_the_content_silently(name):
    member, caught = run(name, TEXT), 0
    for position in range(2 * len(member)):
        damaged = bytearray(member * 2)
        damaged[position] ^= 0x10
        try:
            assert unpack(damaged, name) == TEXT * 2
        except OSError:
            caught += 1
    assert caught >= 2 * (len(member) - 10)  # a header has bytes that mean nothing


@each_format
@pytest.mark.parametrize("tail", [b"x", b"garbage" * 10, bytes(300_000) + b"x"], ids=len)
def test_trailing_garbage_raises_on_every_read(name, tail):
    reader = decompressing(io.BytesIO(run(name, TEXT) + tail), name)
    for _ in range(2):
        with pytest.raises(OSError, match=name):
            reader.read()


@each_format
def test_an_error_of_the_source_passes_through(name):
    class Failing:
        def read(self, size):
            raise ConnectionResetError("gone")

    with pytest.raises(ConnectionResetError, match="gone"):
        decompressing(Failing(), name).read(1)


@each_format
def test_memory_stays_bounded_on_a_long_run_of_zeros(name):
    reader = decompressing(io.BytesIO(run(f"{name} -1", bytes(30 << 20))), name)
    tracemalloc.start()
    try:
        assert sum(map(len, iter(lambda: reader.read(1 << 30), b""))) == 30 << 20
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@each_format
def test_the_commands_read_what_we_write(name):
    packer = compressor(name)
    packed = packer.compress(TEXT) + packer.compress(TEXT) + packer.flush()
    assert run(f"{name} -d", packed) == TEXT * 2
    assert name != "zstd" or packed[4] & 4  # the frame's checksum flag


@pytest.mark.parametrize("start", [b"", b"BZh91.jpg\0", b"BZh-1AY&SY", b"P*M.jpg\0\0\0", bytes(10)])
def test_a_member_name_is_not_taken_for_compression(start):
    assert compression_of(start) is None
