"""Seeded properties of the tar parser, the header writer, the index reader and the spool."""

import io
import random
import tarfile
from pathlib import Path

import pytest
from fuzz.targets import TARGETS, Trickle, as_file, check_tar, entries, with_checksums, with_pax
from hypothesis import given, settings, strategies as st
from shardlib import special, tar_bytes

from fastshard import ShardError
from fastshard.shards._records import pieces_of, read_record, write_record
from fastshard.shards._space import Space
from fastshard.tar._header import HeaderWriter

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
names = st.text("ab/. =\né猫\udce9", max_size=130).map(lambda name: f"n{name}x")
KINDS = {b"0": "file", b"1": "hardlink", b"2": "symlink", b"3": "other", b"5": "other", b"6": "other"}
INSERTS = [
    b"\0",
    b" ",
    b"/",
    b".",
    b"\n",
    b"=",
    b"-1",
    b"0",
    b"7",
    b"9" * 19,
    b"\x80",
    b"\xff" * 8,
    *b"g x L K S".split(),
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        # Half of the changes hit the size, the type or the text of a block.
        at = rng.randrange(len(data))
        at = at if rng.random() < 0.5 else at // 512 * 512 + rng.choice([rng.randrange(124, 136), 156, at % 64])
        piece = rng.choice([rng.randbytes(1), rng.choice(INSERTS)])
        data[at : at + len(piece)] = piece
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


@pytest.mark.parametrize("target", TARGETS)
def test_mutated_inputs_are_refused_or_read_consistently(target):
    check, make_seeds = TARGETS[target]
    rng, seeds = random.Random(0), make_seeds()
    for data in [*seeds, *(mutated(rng.choice(seeds), rng) for _ in range(2000))]:
        check(data)


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("fuzz/found/*")), ids=lambda path: path.name)
def test_inputs_that_the_fuzzer_found(path):
    TARGETS[path.name.partition("-")[0]][0](path.read_bytes())


@seeded
@given(
    st.lists(st.tuples(names, st.binary(max_size=1100)) | st.builds(special, names, st.sampled_from([*KINDS]), names)),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_members_of_every_kind_equal_those_of_tarfile(members, format):
    data = tar_bytes(members, format)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [
            (KINDS[info.type], info.name, info.offset, archive.extractfile(info).read() if info.isreg() else b"")
            for info in archive
        ]
        links = [info.linkname for info in archive if info.islnk() or info.issym()]
    with as_file(data) as fd:
        found, whole = entries(fd)
    assert whole
    assert [(kind, name.rstrip("/"), offset, content) for kind, name, _, offset, content in found] == expected
    assert [link for kind, _, link, *_ in found if kind.endswith("link")] == links
    check_tar(data)


def file_names(data):
    found, whole = entries(Trickle(data), require_end=False)
    return [name for kind, name, *_ in found if kind == "file"], whole


def global_header(**records):
    return tarfile.TarInfo.create_pax_global_header(records)


@pytest.mark.parametrize("kind", [b"1", b"2", b"3", b"4", b"5", b"6"])
def test_a_size_on_a_member_without_data_skips_nothing(kind):
    info = special("node", kind, "a.x")
    info.size = 1024
    assert file_names(info.tobuf() + tar_bytes([("a.x", b"1"), ("b.x", b"2")])) == (["a.x", "b.x"], True)


def test_a_global_path_holds_until_it_is_overridden_or_withdrawn_or_the_archive_ends():
    start, plain = global_header(path="all.x"), with_pax("own.x", b"", {})
    others = with_pax("own.x", b"", {"comment": "c"}) + with_pax("own.x", b"", {"path": "pax.x"})
    assert file_names(start + others + global_header(comment="c") + plain) == (["all.x", "pax.x", "all.x"], True)
    assert file_names(start + plain + global_header(path="") + plain) == (["all.x", "own.x"], True)
    assert file_names(start + plain + bytes(1024) + plain) == (["all.x", "own.x"], True)


def test_global_headers_that_would_be_misread_are_refused():
    plain, extension = with_pax("own.x", b"", {}), with_pax("own.x", b"", {"path": "pax.x"})[:1024]
    for start in (global_header(size="0"), global_header(linkpath="a"), extension + global_header(comment="c")):
        assert file_names(start + plain) == ([], False)


def test_a_pax_path_overrides_a_gnu_long_name():
    pax, gnu = with_pax("a", b"", {"path": "pax.x"})[:1024], tarfile.TarInfo("g" * 200).tobuf(tarfile.GNU_FORMAT)
    assert file_names(pax + gnu) == file_names(gnu[:1024] + pax + gnu[1024:]) == (["pax.x"], True)


@seeded
@given(
    names,
    st.integers(0, 1 << 61) | st.integers((1 << 33) - 2, (1 << 33) + 1),
    st.tuples(*[st.text("aé", max_size=15)] * 2, st.integers(0, 0o7777), st.integers(0, (1 << 33) - 1)),
)
def test_tarfile_reads_any_header_back(name, size, shared):
    header = HeaderWriter(*shared).header(name, size)
    assert with_checksums(header) == header
    # In another encoding, so that only what the header declares as UTF-8 comes back right.
    encoding = "utf-8" if "\udce9" in name else "latin-1"
    with tarfile.open(fileobj=io.BytesIO(header), mode="r:", encoding=encoding) as archive:
        info = archive.firstmember
    assert (info.name, info.size, (info.uname, info.gname, info.mode, info.mtime)) == (name, size, shared)


@seeded
@given(names, st.dictionaries(names, st.binary(max_size=200), min_size=1), st.integers(0, 70))
def test_a_spool_record_round_trips_and_stays_within_its_range(key, fields, offset):
    sample = {"__key__": key, "__url__": "u", **fields}
    pieces, size = pieces_of(sample)
    write_record(pieces, spool := bytearray(b"?" * (offset + size + 9)), offset)
    assert spool[:offset] + spool[offset + size :] == b"?" * (offset + 9)
    assert list(read_record(spool, offset, size, "u").items()) == list(sample.items())
    for at, length in [(offset, size - 1), (offset, size + 9), (offset + 10, size), (-1, size), (offset, -1)]:
        with pytest.raises(ValueError, match="spool"):
            read_record(spool, at, length, "u")
    for at in (-1, offset + 10):
        with pytest.raises(ValueError, match="does not fit"):
            write_record(pieces, spool, at)


def test_a_spooled_error_keeps_its_place():
    pieces, size = pieces_of(ShardError("u", 512, "cause"))
    write_record(pieces, spool := bytearray(size), 0)
    assert str(read_record(spool, 0, size, "u")) == str(ShardError("u", 512, "cause"))


@seeded
@given(st.integers(0, 62), st.randoms(use_true_random=True))
def test_space_keeps_to_any_limit_and_all_of_it_comes_back(bits, rng):
    space, held = Space(limit := 1 << bits), []
    for _ in range(200):
        size = rng.randint(1, 1 << rng.randint(0, min(bits, 61)))
        if (start := space.take(size)) is None:
            assert space.top + size + 63 > limit
        else:
            assert 0 <= start <= limit - size
            assert all(start + size <= other or other + length <= start for other, length in held)
            held.append((start, size))
        if held and rng.random() < 0.45:
            space.give_back(*held.pop(rng.randrange(len(held))))
    for entry in held:
        space.give_back(*entry)
    assert space.top == 0
