"""What must hold for any bytes given to each parser, and sound inputs to start from. Shared with the property tests."""

import contextlib
import io
import os
import struct
import tarfile
import types
import zlib
from unittest import mock

import numpy as np
from fuzz.jpegs import check_jpeg, check_markers, check_points, in_any_build, jpeg_seeds, points_seeds
from fuzz.pngs import check_png, png_seeds
from shardlib import special, tar_bytes

from fastshard.errors import ShardError
from fastshard.pool.unnamed import memory_file
from fastshard.shards import indexfile
from fastshard.shards._samples import SampleReader, find_samples, key_hash
from fastshard.shards._streaming import stream_samples
from fastshard.shards.fetch import OpenShards
from fastshard.shards.grouping import ReadOptions, group_members, read_group
from fastshard.shards.scan import NO_CHECKSUM, references
from fastshard.storage.files import stamp_of
from fastshard.tar import members
from fastshard.tar._parser import Parser

OPTIONS = ReadOptions()


class Trickle(io.BytesIO):
    def read(self, size=-1):
        return super().read(min(size, 777))


@contextlib.contextmanager
def as_file(data):
    with open(memory_file("shard", 0), "wb", buffering=0) as file:
        file.write(data)
        yield file.fileno()


def with_checksums(data):
    """Repairs each block that looks like a header, so that damage gets past the checksum."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 154 : at + 156] == b"\0 ":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def until_damage(items):
    """The items, and whether they end without an error."""
    found = []
    try:
        found.extend(items)
    except ShardError:
        return found, False
    return found, True


def entries(source, require_end=True):
    parser = Parser(source, "x.tar", require_end)
    return until_damage((*entry, parser.offset, parser.read()) for entry in parser)


def check_tar(data):
    """Only ShardError is raised, and files, streams, references and groups give the same samples."""
    data, require_end = with_checksums(data), len(data) % 2 == 0
    with as_file(data) as fd, mock.patch.object(members, "MAX_HOLES", 1 << 20):
        assert entries(fd, require_end) == entries(Trickle(data), require_end)
        streamed = until_damage(stream_samples(Parser(Trickle(data), "x.tar", require_end), OPTIONS))
        groups = group_members(Parser(fd, "x.tar", require_end), OPTIONS)
        grouped = until_damage(read_group(fd, "x.tar", group) for group in groups if group.error is None)
        try:
            table = find_samples(Parser(fd, "x.tar", require_end))
        except ShardError:
            assert groups[-1].error is not None
            return
        if table is not None:
            with contextlib.closing(OpenShards(["x.tar"], OPTIONS, lambda url: os.dup(fd))) as shards:
                reader = SampleReader(shards, types.SimpleNamespace(), None)
                reader.start(references(0, table, stamp_of(fd), False, NO_CHECKSUM).tobytes())
                samples = list(reader)
            assert (samples, True) == grouped == streamed
            assert table[:, indexfile.KEY_HASH].tolist() == [key_hash(sample["__key__"]) for sample in samples]


def with_pax(name, data, records):
    info = tarfile.TarInfo(name)
    info.size, info.pax_headers = len(data), records
    return info.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)


def tar_seeds():
    plain = [("a.cls", b"1"), ("a.txt", b"t" * 600), ("d" * 110 + "/é.TXT", b""), ("b.cls", b"2")]
    links = [special("d", tarfile.DIRTYPE), special("c.cls", tarfile.LNKTYPE, "a.cls"), special("c.txt", b"2", "a.txt")]
    formats = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
    archives = [tar_bytes(files, format) for format in formats for files in (plain, plain[:2] + links)]
    archives.append(tar_bytes([plain[0], plain[3], plain[1]], pax_headers={"comment": "global"}))
    sparse = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.name": "s.bin", "GNU.sparse.realsize": "99"}
    archives.append(with_pax("s", b"1\n7\n3\n".ljust(512, b"\0") + b"abc", sparse))
    archives.append(with_pax("s.bin", b"abc", {"GNU.sparse.size": "99", "GNU.sparse.map": "7,3", "size": "3"}))
    old_sparse = bytearray(tar_bytes([("s.bin", b"abc")], tarfile.GNU_FORMAT))
    old_sparse[156], old_sparse[386:410], old_sparse[483:495] = ord("S"), b"%011o\0%011o\0" % (7, 3), b"%011o\0" % 99
    archives.append(with_checksums(old_sparse))
    # Without the padding to 10 KiB, where most mutations would be wasted.
    archives = [(body := archive.rstrip(b"\0")) + bytes(-len(body) % 512 + 1024) for archive in archives]
    return [*archives, archives[1] + archives[4]]


def check_index(data):
    """Under repaired CRCs an index is refused, or its rows lie in order inside the shard."""
    data, size = bytearray(data), indexfile.HEADER_SIZE
    if len(data) >= size:
        struct.pack_into("<I", data, size - 12, zlib.crc32(data[size:]))
        struct.pack_into("<Q", data, size - 8, zlib.crc32(data[: size - 8]))
    try:
        header = indexfile.read_header(file := io.BytesIO(data))
        rows = indexfile.read_table(file, header).tolist()
    except indexfile.BadIndex:
        return
    assert len(rows) == header.samples
    if [row[:2] for row in rows] != [[ordinal, indexfile.IRREGULAR] for ordinal in range(len(rows))]:
        end = 0
        for offset, length, *_ in rows:
            assert end <= offset < offset + length <= (1 << 62 if header.compressed else header.shard_size)
            end = offset + length


def index_seeds():
    tables = [[[0, 600, 5], [1024, 513, -6]], [[0, 600, 5, 7], [1024, 513, -6, 8]], [[0, -1, 5, 7], [1, -1, 6, 8]]]
    return [
        indexfile.pack_index(indexfile.Header(True, compressed, len(table[0]), 2, 4096, 0, 1024, 2048), np.array(table))
        for table in tables
        for compressed in (False, True)
    ]


TARGETS = {
    "tar": (check_tar, tar_seeds),
    "index": (check_index, index_seeds),
    "jpeg": (in_any_build(check_jpeg), jpeg_seeds),
    "markers": (check_markers, jpeg_seeds),
    "points": (in_any_build(check_points), points_seeds),
    "png": (check_png, png_seeds),
}
