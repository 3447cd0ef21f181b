"""Broken shards say so, by every route, and give no partial sample."""

import bz2
import gzip
import lzma
import os
import re
import tarfile
import time
from pathlib import Path

import pytest
from routes import PLACES, READERS, samples_by, skipping, store
from shardlib import make_shards, special, tar_bytes, write_tar

import fastshard
from fastshard import DecodingError, ShardDataset, ShardError, WebDataset, ignore_and_continue

DATA = b"x" * 600
MEMBER = 1536
MEMBERS = [(f"{key}.{field}", DATA) for key in "abcd" for field in "xy"]
GOOD = tar_bytes(MEMBERS)
END = len(MEMBERS) * MEMBER
SCATTERED = tar_bytes(sorted(MEMBERS, key=lambda member: member[0][-1]))
LABELLED = tar_bytes([(name, b"1") for name, _ in MEMBERS])


def zeroed(data, start, size):
    return data[:start] + bytes(size) + data[start + size :]


def whole(keys, data=DATA):
    return [(key, {"x": data, "y": data}) for key in keys]


# name: the shard, the keys that survive a skipping handler, and the message
CASES = {
    "good": (GOOD, "abcd", None),
    "flipped": (GOOD[: 5 * MEMBER] + b"X" + GOOD[5 * MEMBER + 1 :], "ab", "at byte 7,680: .*checksum is wrong"),
    "zeroed-header": (zeroed(GOOD, 5 * MEMBER, 512), "ab", "at byte 7,680: .*all zeros"),
    "zeroed-member": (zeroed(GOOD, 5 * MEMBER, MEMBER), "ab", "at byte 7,680: there are zeros"),
    "zeroed-sample": (zeroed(GOOD, 4 * MEMBER, 2 * MEMBER), "a", "at byte 6,144: there are zeros"),
    "zeroed-tail": (GOOD[: 4 * MEMBER + 700].ljust(5 * 10240, b"\0"), "ab", "at byte 7,680: there are zeros"),
    "only-zeros": (bytes(5 * 10240), "", "at byte 0: there are zeros"),
    "cut-second-archive": (tar_bytes(MEMBERS[:4]) + GOOD[4 * MEMBER : 7 * MEMBER], "abc", "end marker"),
    "text-after-the-end": (GOOD + b"<html>", "abc", "ends inside a header"),
    "duplicate": (tar_bytes([*MEMBERS[:4], ("b.X", b""), *MEMBERS[4:]]), "acd", "'b' has field 'x' twice"),
    "link-out": (
        tar_bytes([*MEMBERS[:4], special("b.z", tarfile.SYMTYPE, "/etc/hosts"), *MEMBERS[4:]]),
        "acd",
        "'b.z' is a link.*dereference",
    ),
    "empty": (b"", "", "empty"),
    "html": (b"<!DOCTYPE html><title>404</title>" * 40, "", "HTML page.*Download"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "", "git lfs pull"),
    "noise": (b"x" * 2000, "", "not a tar file"),
    **{
        f"cut-{cut}": (GOOD[:cut], "abc"[: (cut - 512) // (2 * MEMBER)], f"at byte {cut:,}: .*Copy")
        for cut in range(512, END + 1024, 512)
    },
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("place", PLACES)
def test_a_skipping_handler_gets_each_loss_once_and_only_whole_samples_pass(nginx, tmp_path, place, reader):
    urls = store(nginx, place, {name: case[0] for name, case in CASES.items()})
    for name, (samples, messages) in skipping(reader, urls, tmp_path / "log").items():
        _, keys, message = CASES[name]
        assert samples == whole(keys), name
        assert len(messages) == (message is not None), name
        assert message is None or re.search(f"{name}.tar.*{message}", messages[0]), messages


@pytest.mark.parametrize("place", PLACES)
def test_damage_raises_by_default(nginx, place):
    urls = store(nginx, place, {name: data for name, (data, _, message) in CASES.items() if message})
    for name, url in urls.items():
        for reader in ["direct", *["random"] * (place == "file"), *["ours", "torch"] * (name == "flipped")]:
            with pytest.raises(ShardError, match=CASES[name][2]):
                list(samples_by(reader, [url]))
        if place != "pipe":
            with pytest.raises(ShardError, match=CASES[name][2]):
                fastshard.build_index(url)


@pytest.mark.parametrize("place", PLACES)
def test_a_zeroed_member_of_two_blocks_is_not_taken_for_an_end_marker(nginx, tmp_path, place):
    urls = store(nginx, place, {"a": zeroed(LABELLED, 5 * 1024, 1024)})
    samples, [message] = skipping("direct", urls, tmp_path / "log")["a"]
    assert "at byte 5,120: there are zeros" in message
    assert place != "file" or samples == whole("ab", b"1")


@pytest.mark.parametrize("data", [GOOD[:END], GOOD + bytes(5 * 10240), GOOD.ljust(1 << 16, b"\0") + tar_bytes([])])
def test_missing_or_unusual_end_markers_can_be_allowed(nginx, data):
    for place in PLACES:
        assert len(list(WebDataset(store(nginx, place, {"a": data})["a"], require_end=False))) == 4


@pytest.mark.parametrize("reader", ["direct", "ours", "torch"])
def test_a_cut_shard_is_caught_as_tarfiles_own_error(nginx, reader):
    with pytest.raises(tarfile.ReadError, match="ends inside"):
        list(samples_by(reader, [store(nginx, "file", {"a": GOOD[: MEMBER + 600]})["a"]]))


def test_a_cut_scattered_shard_gives_only_whole_samples(nginx, tmp_path):
    cuts = range(4 * MEMBER + 512, END + 1024, 512)  # from the first key that returns
    urls = store(nginx, "file", {cut: SCATTERED[:cut] for cut in cuts})
    for cut, (samples, messages) in skipping("direct", urls, tmp_path / "log").items():
        assert samples == whole("abc"[: (cut - 512) // MEMBER - 4]) and len(messages) == 1, cut


@pytest.mark.parametrize("place", ["file", "http"])
@pytest.mark.parametrize("data", [GOOD, SCATTERED], ids=["adjacent", "scattered"])
def test_an_index_finds_a_changed_payload_byte(nginx, tmp_path, place, data):
    urls = store(nginx, place, {"a": data}, indexed=True)
    at = data.index(b"b.y") + 600
    (nginx.root / "a.tar").write_bytes(data[:at] + b"?" + data[at + 1 :])
    for reader in READERS[:-1]:
        samples, [message] = skipping(reader, urls, tmp_path / "log")["a"]
        assert samples == whole("acd") and "'b' does not match the checksum" in message


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_shard_hidden_among_plain_ones_is_named(tmp_path, compress):
    paths = make_shards(tmp_path, [1, 1])
    Path(paths[1]).write_bytes(compress(GOOD))
    with pytest.raises(ShardError, match=r"shard-001.* data among plain tar files.*name it \.tar\."):
        list(WebDataset(paths))
    assert len(list(WebDataset(paths[::-1]))) == 5


@pytest.mark.parametrize("change", ["rename", "overwrite", "shorten"])
@pytest.mark.parametrize("route", ["direct", "stage", "ours", "random", "irregular", "beside a stream"])
def test_a_shard_that_changes_while_it_is_read_raises(tmp_path, route, change):
    members = [(f"{number}.x", b"old" * 4000) for number in range(600)]
    path, new = write_tar(tmp_path / "a.tar", members), tar_bytes(members).replace(b"old", b"new")
    os.utime(path, (0, 0))
    special_routes = {
        "irregular": WebDataset(path, select_files=bool),
        "beside a stream": WebDataset([path, f"pipe:cat {write_tar(tmp_path / 'b.tar', MEMBERS)}"]),
    }
    samples = iter(special_routes.get(route) or samples_by(route, [path]))
    next(samples)
    time.sleep(0.5 if route == "ours" else 0)  # a worker that is still prefetching may miss the change for 10 ms
    if change == "rename":
        (tmp_path / "new").write_bytes(new)
        os.replace(tmp_path / "new", path)
    else:
        with open(path, "r+b") as file:
            file.write(new) if change == "overwrite" else file.truncate(5 << 20)
    time.sleep(0.02)  # a reader looks at the file again after 10 ms
    with pytest.raises(ShardError, match=r"a\.tar.*while it was being read"):
        for sample in samples:
            assert sample["x"] == members[0][1]


@pytest.mark.parametrize("pattern", ["*.tar", "", "{a,b}*.tar", "file://{}/*.tar"])
def test_a_pattern_that_matches_nothing_raises_at_once(tmp_path, pattern):
    for kind in (WebDataset, ShardDataset, fastshard.SimpleShardList):
        with pytest.raises(FileNotFoundError, match=f"{tmp_path}"):
            kind(pattern.format(tmp_path) if "file:" in pattern else f"{tmp_path}/{pattern}")


@pytest.mark.parametrize(
    "stage",
    [
        fastshard.to_tuple("jpg;png"),
        fastshard.rename(image="jpg"),
        fastshard.map_dict(jpg=len),
        fastshard.extract_keys(".jpg"),
        fastshard.rename_keys(image="jpg"),
    ],
)
def test_a_missing_field_lists_the_others_and_points_out_a_dotted_key(tmp_path, stage):
    for name, hint in [("1.jpg", "first dot.*rename_files"), ("txt", "select")]:
        path = write_tar(tmp_path / "a.tar", [(f"clip.{name}", b"")])
        with pytest.raises((ValueError, KeyError), match=rf"'clip' in .*a.tar has no field .*\['{name}'\].*{hint}"):
            list(WebDataset(path).compose(stage))


@pytest.mark.parametrize("kind", [WebDataset, ShardDataset])
def test_a_decoding_error_from_a_worker_names_shard_key_and_field(tmp_path, kind):
    dataset = kind(write_tar(tmp_path / "a.tar", [("k.cls", b"cat")])).decode()
    with pytest.raises(DecodingError, match=r"'cls' of sample 'k' in .*a\.tar") as caught:
        list(fastshard.DataLoader(dataset, num_workers=1))
    assert (caught.value.key, caught.value.k) == ("k", "cls")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("lost", ["shard", "stream", "field"])
def test_an_endless_dataset_that_skips_everything_raises(tmp_path, lost, workers):
    path = write_tar(tmp_path / "a.tar", [(f"{number}.cls", b"cat") for number in range(500)])
    if lost != "field":
        os.truncate(path, 700)
    url = f"pipe:cat {path}" if lost == "stream" else path
    for dataset in (
        WebDataset(url, handler=ignore_and_continue, resampled=True),
        WebDataset(url, handler=ignore_and_continue).repeat(),
    ):
        with pytest.raises((RuntimeError, ValueError), match=r"every sample was skipped|no samples found"):
            list(fastshard.DataLoader(dataset.decode(handler=ignore_and_continue), 4, num_workers=workers))


@pytest.mark.parametrize("extents", ["0,2,8,2", "8,2,0,2", "0,3,2,1", "0,2,9,2", "0,2,8,1", "-2,2,8,2"])
def test_only_a_sound_sparse_map_is_expanded(tmp_path, extents):
    info = tarfile.TarInfo("a.bin")
    info.size, info.pax_headers = 4, {"GNU.sparse.size": "10", "GNU.sparse.map": extents}
    (tmp_path / "a.tar").write_bytes(info.tobuf(tarfile.PAX_FORMAT) + b"abcd".ljust(512 + 1024, b"\0"))
    if extents == "0,2,8,2":
        assert next(iter(WebDataset(tmp_path / "a.tar")))["bin"] == b"ab\0\0\0\0\0\0cd"
    else:
        with pytest.raises(ShardError, match="map of holes"):
            list(WebDataset(tmp_path / "a.tar"))
