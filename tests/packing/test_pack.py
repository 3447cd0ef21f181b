"""`fastshard pack`, checked by reading its shards with tarfile."""

import io
import json
import multiprocessing
import os
import random
import signal
import struct
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from packlib import contents, left_out, make, picture, read
from PIL import Image

import fastshard
from fastshard.cli.main import main
from fastshard.shards.indexing import index_bytes


@pytest.fixture
def pets(tmp_path):
    return make(tmp_path / "pets", [f"{name}/{name}{number}.jpg" for name in ("cat", "dog") for number in range(200)])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_labels_and_bytes_are_those_of_image_folder(tmp_path, out):
    from torchvision.datasets import ImageFolder

    names = ["b/1.jpg", "b/1.png", "b/1.JPEG", "B/1.jpg", "10/x.y.z.JPG", "10/x_y_z.jpg", "9/deep/er/a b.jpg"]
    source = make(tmp_path / "src", [*names, "__x__/é\x1b.png", "v1.0/\udcff.jpg"])
    (source / "a-empty").mkdir()
    (source / "linked").symlink_to(source / "9")
    report = fastshard.pack(source, out)
    reference = ImageFolder(source, allow_empty=True)
    assert json.loads((out / "classes.json").read_text()) == report.classes == reference.classes
    packed = [(sample.get("jpg") or sample["png"], int(sample["cls"])) for sample in read(out).values()]
    assert sorted(packed) == sorted((Path(path).read_bytes(), label) for path, label in reference.samples)
    assert all(key.isprintable() for key in read(out))
    assert len(list(fastshard.WebDataset(report.urls, shardshuffle=False))) == len(reference)


def test_every_file_left_out_is_reported_and_the_last_lines_read_the_rest(tmp_path, out, capsys):
    junk = {"cat/empty.jpg": b"", "cat/404.jpg": b"<html>", "cat/._a.jpg": b"x", "cat/notes.md": b"x", "cat/x": b"x"}
    source = make(make(tmp_path / "src", junk), ["cat/a.jpg", "dog/b.png", "dog/c.jpg", "top.jpg", ".git/d.jpg"])
    (source / "dog/gone.jpg").symlink_to("nowhere")
    (source / "dog/loop").symlink_to(source)
    os.mkfifo(source / "dog/pipe.jpg")
    assert main(["pack", str(source), str(out)]) == 0
    summary = capsys.readouterr().out
    for name in [*junk, "top.jpg", ".git", "dog/gone.jpg", "dog/loop", "dog/pipe.jpg"]:
        assert f"{source / name}\n" in summary
    exec("\n".join(summary.splitlines()[-2:]), scope := {"fastshard": fastshard})
    [(images, labels)] = scope["loader"]
    assert (images.shape, sorted(labels.tolist())) == ((3, 3, 224, 224), [0, 1, 1])


def test_a_file_that_vanishes_before_it_is_read_is_left_out(pets, out):
    class Deleting(ThreadPoolExecutor):
        def submit(self, task):
            (pets / "cat/cat0.jpg").unlink(missing_ok=True)
            return super().submit(task)

    with Deleting() as executor:
        report = fastshard.pack(pets, out, executor=executor)
    assert (report.samples, left_out(report, pets)) == (399, {"cat/cat0.jpg": "No such file or directory"})


@pytest.mark.parametrize(
    ("names", "expected", "dropped"),
    [
        ("a.v1.jpg a.v1.txt b.PNG b.txt c.jpg", {"a_v1": "jpg txt", "b": "png txt"}, "c.jpg"),
        ("a.jpg a.png b.jpg b.png", {"a": "jpg png", "b": "jpg png"}, ""),
        ("a.jpg a.png b.jpg c.jpg README.md", {"a": "jpg", "a~2": "png", "b": "jpg", "c": "jpg"}, "README.md"),
        ("a.jpg a_mask.png b.jpg b.mask.png", {"a": "jpg mask.png", "b": "jpg mask.png"}, ""),
        ("cat.jpg cat.1.jpg cat.2.jpg", {"cat": "jpg", "cat_1": "jpg", "cat_2": "jpg"}, ""),
        (
            "images/x/a.png masks/x/a.png images/b.png masks/b_mask.png images/c.png",
            {"x/a": "images.png masks.png", "b": "images.png masks.png"},
            "images/c.png",
        ),
        (
            "images/wine-label.jpg images/wine.jpg masks/wine.png images/b.jpg masks/b.png",
            dict.fromkeys(["wine", "b"], "images.jpg masks.png"),
            "images/wine-label.jpg",
        ),
        ("images/a-label.jpg masks/a-label_mask.png", {"a-label": "images.jpg masks.png"}, ""),
        ("images/a.jpg masks/a_gt.png depth/a_gt.png", {"a": "depth.png images.jpg masks.png"}, ""),
        ("audio/a.wav words/a.txt", {"a": "audio.wav words.txt"}, ""),
        ("cat/0.jpg cat/0.txt dog/0.jpg", {"cat/0": "cls jpg txt", "dog/0": "cls jpg"}, ""),
    ],
)
def test_files_are_grouped_into_samples(tmp_path, out, names, expected, dropped):
    source = make(tmp_path / "src", names.split())
    report = fastshard.pack(source, out)
    assert {key: " ".join(sample) for key, sample in read(out).items()} == expected
    assert list(left_out(report, source)) == dropped.split()
    exec(report.python, scope := {"fastshard": fastshard})
    assert len(list(scope["dataset"])) == len(expected) and len(list(scope["loader"])) == 1


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("images/a.jpg masks/other.png", {}, "few of their file names match"),
        (".hidden.jpg", {}, "nothing to pack.*hidden"),
        ("a.jpg", {"quality": 101}, "at most 100"),
        ("a.jpg", {"shards": 0}, "at least 1"),
        ("a.jpg", {"label_column": "x"}, "for lists"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, out, names, options, message):
    with pytest.raises(ValueError, match=message):
        fastshard.pack(make(tmp_path / "src", names.split()), out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nx/a.jpg,dog\nx/é.jpg,cat\n",
        '\ufeffsep=;\r\nMy photos;;\r\n;;\r\nClass ;File Name;\r\n" dog ";x\\a.jpg;\r\n;;\r\ncat;x\\e\u0301.jpg;\r\n',
        "x/a.jpg\t1.0\rx/é.jpg\t0.0",
        ",path,breed\n0,x/gone.jpg,cat\n1,x/a.jpg,dog\n,path,breed\n2,x/é.jpg,cat\n3,x/a.jpg,#N/A\n,Total,3\n",
        '{"file_name": "x/a.jpg", "label": 1}\n\n{"file_name": "x/é.jpg", "label": 0}\n',
    ],
)
def test_a_list_reads_alike_however_it_was_saved(tmp_path, out, text):
    make(tmp_path, ["x/a.jpg", "x/é.jpg"])
    (path := tmp_path / ("list.jsonl" if text[0] == "{" else "list.csv")).write_bytes(text.encode())
    report = fastshard.pack(path, out)
    labels = {"x/a": b"1", "x/é": b"0"}
    assert read(out) == {
        key: {"cls": cls, "jpg": (tmp_path / f"{key}.jpg").read_bytes()} for key, cls in labels.items()
    }
    assert len(report.left_out) == (3 if "Total" in text else 0)


def test_a_list_keeps_captions_second_files_and_other_columns(tmp_path, out):
    root = make(tmp_path / "root", ["a.jpg", "m.png"])
    (path := tmp_path / "list.csv").write_text('image,mask,caption,age,city\na.jpg,m.png,"é,\nb",3,Oslo\n', "cp1252")
    with pytest.raises(ValueError, match="encoding='cp1252'"):
        fastshard.pack(path, out, root=root)
    fastshard.pack(path, out, root=root, encoding="cp1252", label_column="Age")
    files = {"image.jpg": (root / "a.jpg").read_bytes(), "mask.png": (root / "m.png").read_bytes()}
    assert read(out) == {"a": {**files, "txt": "é,\nb".encode(), "cls": b"3", "json": b'{"city": "Oslo"}'}}


def test_a_second_column_is_captions_or_labels_by_its_content(tmp_path, out):
    lists = {"captions.csv": b"a.jpg,a cat asleep\na.jpg,one more cat\n", "labels.csv": b"a.jpg,cat\nb.jpg,Cat.\n"}
    make(tmp_path, {"a.jpg": picture(), "b.jpg": picture(), **lists})
    assert fastshard.pack(tmp_path / "captions.csv", out).fields == {"jpg": 2, "txt": 2}
    report = fastshard.pack(tmp_path / "labels.csv", out, overwrite=True)
    assert report.classes == ["Cat.", "cat"] and "nearly the same: Cat., cat" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.jpg,1.000\n", "line 2 has the label '1.000'"),
        ("file,label\na.jpg,1\nb.jpg,2\nc.jpg,O\n", "line 4 has the label 'O'"),
        ("file,caption\na.jpg,one, two\n", "line 2 has more cells"),
        ('file,caption\na.jpg,"one\na.jpg,two\n', "line 2 cannot be read"),
        ('caption,file\nx,a.jpg\n"one,a.jpg\n5 inch",a.jpg\n', "on line 3 joins lines"),
        ("file,label\na.jpg,\n", "holds no labels"),
        ("file,label,Label\na.jpg,1,2\n", "two columns"),
        ("file,label\nelsewhere.jpg,1\n", "root="),
    ],
)
def test_an_ambiguous_list_is_refused(tmp_path, out, text, message):
    make(tmp_path, {"a.jpg": picture(), "list.csv": text.encode()})
    with pytest.raises(ValueError, match=message):
        fastshard.pack(tmp_path / "list.csv", out)


def test_max_side_turns_photos_upright_and_keeps_alpha_and_small_files(tmp_path, out):
    (exif := Image.Exif())[0x0112] = 6
    sideways = Image.new("RGB", (400, 200))
    sideways.paste("white", (0, 0, 200, 200))
    sideways.save(stream := io.BytesIO(), "JPEG", exif=exif)
    large = picture(size=(80, 80))
    files = {"turned.jpg": stream.getvalue(), "alpha.png": picture("PNG", (80, 20), "RGBA"), "small.jpg": picture()}
    source = make(tmp_path / "src", {**files, "cut.jpg": large[: len(large) // 2]})
    assert list(left_out(fastshard.pack(source, out, max_side=40), source)) == ["cut.jpg"]
    samples = read(out)
    turned, alpha = Image.open(io.BytesIO(samples["turned"]["jpg"])), Image.open(io.BytesIO(samples["alpha"]["png"]))
    assert turned.size == (20, 40) and 0x0112 not in turned.getexif()
    assert turned.getpixel((10, 5))[0] > 250 and turned.getpixel((10, 35))[0] < 5
    assert (alpha.mode, alpha.size) == ("RGBA", (40, 10))
    assert samples["small"]["jpg"] == files["small.jpg"]
    fastshard.pack(source, out, quality=10, overwrite=True)
    assert read(out)["alpha"]["png"] == files["alpha.png"]
    assert len(read(out)["turned"]["jpg"]) < len(files["turned.jpg"])


def test_a_shrunken_mask_keeps_its_values_and_fits_its_photo(tmp_path, out):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.random.default_rng(0).choice(np.uint8([0, 7]), (40, 80))).save(mask := io.BytesIO(), "PNG")
    files = {"images/a.jpg": picture(size=(80, 40), exif=exif), "masks/a.png": mask.getvalue()}
    fastshard.pack(make(tmp_path / "src", files), out, max_side=30)
    photo, mask = (Image.open(io.BytesIO(data)) for data in read(out)["a"].values())
    assert photo.size == mask.size == (30, 15)
    assert np.unique(mask).tolist() == [0, 7]


def test_shards_are_shuffled_balanced_and_indexed(tmp_path, out):
    rng = random.Random(0)
    source = make(tmp_path / "src", {f"{n // 150}/{n}.bin": bytes(rng.randint(1, 60 * n + 1)) for n in range(300)})
    report = fastshard.pack(source, out, shards=5)
    sizes = [os.path.getsize(shard) for shard in report.shards]
    assert len(sizes) == 5 and max(sizes) < 1.1 * min(sizes)
    assert 15 < sum(int(sample["cls"]) for sample in list(read(out).values())[:60]) < 45
    for shard in report.shards:  # an index from reading every byte
        assert Path(shard + ".fsidx").read_bytes() == index_bytes(shard)
    fastshard.pack(source, tmp_path / "other", shards=5, seed=1)
    assert read(tmp_path / "other") == read(out) and list(read(tmp_path / "other")) != list(read(out))


def test_one_huge_file_leaves_no_shard_empty(tmp_path, out):
    source = make(tmp_path / "src", {f"{n}.bin": bytes(10**6 if n == 3 else 1) for n in range(6)})
    assert len(fastshard.pack(source, out, shards=5).shards) == 5


def test_any_executor_gives_the_same_bytes(pets, tmp_path, out):
    fastshard.pack(pets, out, shards=3)
    fastshard.pack(out, tmp_path / "again", shards=2)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        fastshard.pack(pets, tmp_path / "spawned", shards=3, executor=executor)
        fastshard.pack(out, tmp_path / "spawned-again", shards=2, executor=executor)
        assert not executor.submit(eval, "'torch' in __import__('sys').modules").result()
    assert contents(tmp_path / "spawned") == contents(out)
    assert contents(tmp_path / "spawned-again") == contents(tmp_path / "again")


def test_nothing_is_overwritten_unasked_even_inside_the_source(pets):
    out = pets / "packed" / "train"
    first, before = fastshard.pack(pets, out, shards=4), contents(out)
    assert fastshard.pack(pets, out, shards=4).reused == 4
    with pytest.raises(FileExistsError, match="seed was 0 then but is 1 now"):
        fastshard.pack(pets, out, shards=4, seed=1)
    assert contents(out) == before
    (out / "mine.tar").write_bytes(b"mine")
    second = fastshard.pack(pets, out, shards=2, overwrite=True)
    assert first.classes == second.classes == ["cat", "dog"]
    assert sorted(path.name for path in out.glob("*.tar")) == ["mine.tar", "shard-00000.tar", "shard-00001.tar"]
    assert len(list(fastshard.WebDataset(second.urls, shardshuffle=False))) == 400
    assert fastshard.pack(pets, pets.parent / "elsewhere").classes == ["cat", "dog"]
    with pytest.raises(FileExistsError, match=r"holds a\.tar"):
        fastshard.pack(pets, make(pets.parent / "taken", ["a.tar"]))


# Sends itself a signal at a given rename, and exits with 99 if torch was imported.
INTERRUPTED = """
import itertools, os, signal, sys, time
from fastshard.cli.main import main
number, left = int(sys.argv[1]), itertools.count(int(sys.argv[2]), -1)
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, arguments):
    if event == "os.rename" and next(left) == 0:
        os.kill(os.getpid(), number)
        time.sleep(0.2)
sys.addaudithook(interrupt)
status = main(sys.argv[3:])
sys.exit(99 if "torch" in sys.modules else status)
"""


def interrupt(number, renames, *arguments):
    command = [sys.executable, "-c", INTERRUPTED, int(number), renames, "pack", *arguments, "--shards=4", "--workers=1"]
    return subprocess.run(list(map(str, command)), capture_output=True, timeout=60).returncode


@pytest.mark.parametrize(
    ("number", "renames", "reused"),
    [(signal.SIGINT, 7, 2), (signal.SIGKILL, 5, 1), (signal.SIGKILL, 13, 4), (signal.SIGKILL, 17, 4)],
)
def test_the_same_command_continues_to_the_same_bytes(pets, tmp_path, out, number, renames, reused):
    assert interrupt(number, renames, pets, out) == (130 if number == signal.SIGINT else -number)
    assert renames > 13 or not list(out.glob("*.tar"))
    assert reused <= fastshard.pack(pets, out, shards=4).reused <= reused + (number == signal.SIGINT)
    fastshard.pack(pets, tmp_path / "whole", shards=4)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_source_that_changed_is_not_mixed_with_the_earlier_one(pets, out):
    assert interrupt(signal.SIGKILL, 10, pets, out) == -signal.SIGKILL
    (pets / "cat/cat0.jpg").write_bytes(new := picture(seed=999))
    with pytest.raises(FileExistsError, match="the source has changed"):
        fastshard.pack(pets, out, shards=4)
    assert fastshard.pack(pets, out, shards=4, overwrite=True).reused == 0
    assert read(out)["cat/cat0"]["jpg"] == new


def test_resharding_keeps_every_sample_and_renames_repeated_keys(tmp_path, out):
    (source := tmp_path / "src").mkdir()
    for number, suffix in enumerate(["tar", "tar.gz", "tar.zst"]):
        with fastshard.TarWriter(source / f"{number}.{suffix}") as writer:
            for index in range(100):
                writer.write({"__key__": f"{index}", "cls": 100 * number + index, "bin": bytes(100_000)})
    urls = [f"pipe:cat {source}/0.tar", source / "1.tar.gz", source / "2.tar.zst"]
    assert interrupt(signal.SIGKILL, 4, *urls, out) == -signal.SIGKILL
    report = fastshard.pack(urls, out, shards=4)
    labels = {key: int(sample["cls"]) for key, sample in read(out).items()}
    assert sorted(labels.values()) == list(range(300)) != list(labels.values())
    assert all(int(key.partition("~")[0]) == label % 100 for key, label in labels.items())
    assert sum("~" in key for key in labels) == 200 and "200 samples repeat" in report.notes[0]
    tracemalloc.start()
    try:
        fastshard.pack(out, tmp_path / "again", shards=1, workers=1)
        assert tracemalloc.get_traced_memory()[1] < report.bytes / 10
    finally:
        tracemalloc.stop()


def test_resharding_carries_class_names_and_stops_at_damage(pets, tmp_path, out):
    report = fastshard.pack(pets, out, shards=2)
    again = fastshard.pack(out, tmp_path / "again", seed=5)
    assert (again.classes, again.left_out, read(tmp_path / "again")) == (["cat", "dog"], [], read(out))
    with pytest.raises(ValueError, match="name another folder"):
        fastshard.pack(report.shards, out, overwrite=True)
    os.truncate(report.shards[1], 50_000)
    os.unlink(report.shards[1] + ".fsidx")
    with pytest.raises(fastshard.ShardError, match="shard-00001"):
        fastshard.pack(out, tmp_path / "damaged")
    assert fastshard.pack(pets, tmp_path / "damaged").samples == 400  # the failed run is not in the way


@pytest.mark.parametrize("header", ["file,label\n", ""])
@pytest.mark.parametrize("gone", ["gone.png", "gone.JPG", "gone"])
def test_first_rows_whose_files_are_missing_are_no_header(tmp_path, out, header, gone):
    make(
        tmp_path,
        {"a.jpg": picture(), "list.csv": f"{header or 'x.gif,ant'}\n{gone},ant\n{gone},bee\na.jpg,dog".encode()},
    )
    report = fastshard.pack(tmp_path / "list.csv", out)
    assert len(json.loads((out / "pack.json").read_text())["left_out"]) == (2 if header else 3)
    assert report.classes[int(read(out)["a"]["cls"])] == "dog"


def test_a_class_folder_that_holds_shards_stays_a_class(tmp_path, out):
    source = make(tmp_path / "src", ["cat/a.jpg", "dog/b.jpg", "eel/c.jpg"])
    assert "meant to be the destination" in fastshard.pack(source, source / "dog").notes[0]
    assert fastshard.pack(source, source / "dog").reused == 1
    fastshard.pack(source, source / "packed")
    assert fastshard.pack(source, out).classes == ["cat", "dog", "eel"]
    assert read(out) == read(source / "dog") and read(out)["eel/c"]["cls"] == b"2"


def test_overwrite_spares_names_that_pack_never_writes(pets, out):
    make(out, theirs := ["shard-000007.tar", "shard-000007.tar.fsidx"])
    make(out, ["shard-00007.tar"])
    with pytest.raises(FileExistsError, match=r"delete or replace 1 file$"):
        fastshard.pack(pets, out)
    fastshard.pack(pets, out, overwrite=True)
    assert sorted(path.name for path in out.glob("*7.tar*")) == theirs


@pytest.mark.parametrize(
    ("orientation", "size", "mask_size"), [(3, (80, 40), (80, 40)), (6, (80, 80), (80, 80)), (3, (80, 40), (40, 20))]
)
def test_a_photo_is_not_turned_away_from_a_mask_that_fits_both_ways(tmp_path, out, orientation, size, mask_size):
    (exif := Image.Exif())[0x0112] = orientation
    (photo := Image.new("L", size)).paste(255, (0, 0, 30, 20))
    photo.save(stream := io.BytesIO(), "JPEG", exif=exif)
    files = {"images/a.jpg": stream.getvalue(), "masks/a.png": picture("PNG", mask_size, "L")}
    [note] = fastshard.pack(make(tmp_path / "src", files), out, max_side=40).notes
    assert "Not turned" in note and Image.open(io.BytesIO(read(out)["a"]["images.jpg"])).getpixel((3, 3)) > 250


def test_16_bit_colour_keeps_its_bytes(tmp_path, out):
    chunks = (
        b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(bytes(range(49)) * 8),
        b"IEND",
    )
    deep = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )
    [note] = fastshard.pack(make(tmp_path / "src", {"a.png": deep}), out, max_side=4).notes
    assert "16-bit" in note and read(out)["a"]["png"] == deep


def test_the_same_command_restores_lost_companions(pets, out):
    fastshard.pack(pets, out)
    before = contents(out)
    (out / "classes.json").unlink()
    (out / "shard-00000.tar.fsidx").unlink()
    assert fastshard.pack(pets, out).reused == 1 and contents(out) == before


@pytest.mark.parametrize("foreign", ['{"0": "cat"}', "[1, 2]", "{", "7"])
def test_class_names_are_carried_only_if_all_shards_have_them(pets, tmp_path, out, foreign):
    for name in "ab":
        fastshard.pack(pets, tmp_path / name)
    (tmp_path / "b/classes.json").write_text(foreign)
    with pytest.warns(RuntimeWarning, match="b/classes.json"):
        report = fastshard.pack([tmp_path / "a", tmp_path / "b"], out)
    assert report.classes == [] and "not carried over" in report.notes[0]


def test_files_are_no_shards_and_a_shard_is_no_destination(pets, tmp_path):
    for source in list(pets.glob("cat/*")), f"{pets}/cat/*", f"{pets}/*", list(pets.iterdir()):
        with pytest.raises((ValueError, FileNotFoundError), match=r"name the (one )?folder"):
            fastshard.pack(source, tmp_path / "out")
    with pytest.raises(ValueError, match="name a folder"):
        fastshard.pack(pets, tmp_path / "out.tar")
    assert os.listdir(tmp_path) == ["pets"]
