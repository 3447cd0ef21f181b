"""Past a limit, input is refused under a memory cap. Below it, the work is linear."""

import gzip
import io
import json
import tarfile
import tracemalloc

import braceexpand
import pytest
from PIL import Image
from shardlib import run_script, tar_bytes, write_tar

from fastshard import WebDataset
from fastshard.storage import urls

CAPPED = """
import json, resource, sys
import psutil, PIL.Image
from fastshard import WebDataset

cap = psutil.Process().memory_info().data + (400 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for url in sys.argv[1:]:
    try:
        outcome = len(list(WebDataset(url).decode("pil", max_decompressed=50 << 20)))
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    print(json.dumps(outcome))
"""


def declaring(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("a.bin")
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT) + b"x" * 5000


def sparse(size, extents, data):
    info = tarfile.TarInfo("a.bin")
    info.size = len(data)
    info.pax_headers = {"GNU.sparse.size": str(size), "GNU.sparse.map": ",".join(f"{at},1" for at in extents)}
    return info.tobuf() + data + bytes(-len(data) % 512 + 1024)


def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    Image.new("L", (8, 8)).save(image := io.BytesIO(), "JPEG")
    huge = image.getvalue().replace(b"\x08\x00\x08\x00\x08\x01", b"\x08\xf0\x00\xf0\x00\x01")
    shards = [
        (declaring(1 << 40), "1,099,511,627,776 bytes declared, 5,000 present"),
        (declaring(1 << 61), "bytes declared, 5,000 present"),
        (declaring(1 << 32, tarfile.GNUTYPE_LONGNAME), "limit of 16 MiB"),
        (declaring(1 << 32, tarfile.XHDTYPE), "limit of 16 MiB"),
        (sparse(1 << 40, [0], b"x"), "limit of 1 GiB"),
        (sparse(15 << 30, [0], b"x"), "16,106,127,360 bytes, and its holes exceed the limit"),
        (tar_bytes([("a.bin.gz", gzip.compress(bytes(1 << 20)) * 2000)]), "max_decompressed="),
        (tar_bytes([("a.jpg", huge)]), "DecompressionBombError"),
        (tar_bytes([("a.json", b"[" * 200_000)]), "DecodingError"),
    ]
    patterns = ["{0..99999999999}", "{9..-99999999999..2}", "{a,{0..99999999999}}", "{0..9999}{0..9999}", "{a,b}" * 40]
    cases = {f"{pattern}.tar": "more than 5,000,000 shards" for pattern in patterns}
    for number, (data, message) in enumerate(shards):
        (tmp_path / f"{number}.tar").write_bytes(data)
        cases |= {f"{tmp_path}/{number}.tar": message, f"pipe:cat {tmp_path}/{number}.tar": message}
    outcomes = map(json.loads, run_script(tmp_path, CAPPED, *cases).splitlines())
    for (url, message), outcome in zip(cases.items(), outcomes, strict=True):
        assert message in str(outcome), url


@pytest.mark.parametrize(
    "pattern",
    ["a{0..10..3}", "{9..-2}", "{a..e}{1,2}", "{a,b{1..3},{c,d}e,}", "{x}{1..2},", r"\{1,2\}{0..4..0}", "{{1..3}}"],
)
def test_the_brace_limit_counts_as_braceexpand_does(monkeypatch, pattern):
    names = list(braceexpand.braceexpand(f"{pattern}.tar"))
    monkeypatch.setattr(urls, "MAX_SHARDS", len(names))
    assert urls.expand_urls(f"{pattern}.tar") == names
    monkeypatch.setattr(urls, "MAX_SHARDS", len(names) - 1)
    with pytest.raises(ValueError, match="the limit"):
        urls.expand_urls(f"{pattern}.tar")


GROWING = {
    "samples": lambda n: (tar_bytes([(f"{i}.x", b"1") for i in range(n)]), n),
    "fields": lambda n: (tar_bytes([(f"a.{i}", b"1") for i in range(n)]), n),
    "scattered": lambda n: (tar_bytes([(f"{i}.{field}", b"1") for field in "xy" for i in range(n)]), 2 * n),
    "name": lambda n: (tar_bytes([("n" * 1000 * n + ".x", b"1")]), 1),
    "holes": lambda n: (sparse(1000 * n, range(0, 1000 * n, 1000), b"x" * n), 1000 * n),
}


@pytest.mark.parametrize("shape", GROWING)
def test_memory_is_linear_at_ten_times_the_size(tmp_path, shape):
    def peak(n):
        data, expected = GROWING[shape](n)
        (path := tmp_path / f"{n}.tar").write_bytes(data)
        tracemalloc.start()
        try:
            values = (value for sample in WebDataset(path) for value in sample.values() if type(value) is bytes)
            assert sum(map(len, values)) == expected
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    list(WebDataset(write_tar(tmp_path / "imports.tar", [("a.x", b"")])))
    assert peak(5000) < 15 * peak(500)
