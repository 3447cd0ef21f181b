"""The checksums that are taken during a scan, against zlib's."""

import io
import random
import tarfile
import zlib

import pytest

from fastshard.errors import ShardError
from fastshard.shards._checksums import SummingParser
from fastshard.shards._samples import find_samples, key_hash


def test_every_length_gives_zlibs_checksum(tmp_path):
    rng, expected = random.Random(0), []
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for size in [*range(300), 4096, 131_071, 131_072, 400_003]:
            key = f"{'é' * (size % 70)}/{size}"
            first, second = rng.randbytes(size), rng.randbytes(rng.randrange(2000))
            for name, data in (f"{key}.a", first), ("README", b"no part of a sample"), (f"{key}.b.c", second):
                (member := tarfile.TarInfo(name)).size = len(data)
                tar.addfile(member, io.BytesIO(data))
            expected.append(zlib.crc32(first + second, key_hash(key) & 0xFFFFFFFF))
    with open(tmp_path / "a.tar", "r+b") as file:
        assert len(find_samples(parser := SummingParser(file.fileno(), "a.tar"))) == len(expected)
        assert parser.checksums().tolist() == expected
        file.truncate(file.seek(-100_000, 2))
        with pytest.raises(ShardError, match="ends inside"):
            find_samples(SummingParser(file.fileno(), "a.tar", False))
