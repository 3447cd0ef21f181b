"""The command line, except pack and bench."""

import base64
import gzip
import html.parser
import io
import json
import os
import pickle
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from shardlib import image_fields, jpeg, make_shards, run_script, tar_bytes, write_tar

import fastshard
from fastshard.cli.main import main
from fastshard.cli.output import error_text

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J\u202e\"'"


@pytest.fixture
def cli(capsysbinary):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, run.err = (stream.decode() for stream in capsysbinary.readouterr())
        return out

    return run


def report(cli, *arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status))


def damage(path, member, offset):
    """Changes a byte of a member, counted from its data: a negative offset lies in its header."""
    with tarfile.open(path) as archive:
        position = archive.getmember(member).offset_data + offset
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 1
    Path(path).write_bytes(data)


@pytest.fixture(params=["local", "gzip", "http"])
def anywhere(request, tmp_path):
    """The arguments that name 12 samples in two shards, and the shards' paths."""
    if request.param == "http":
        server = request.getfixturevalue("faulty")
        server.always = {"auth": "Bearer hush"}
        paths = make_shards(server.root, [7, 5], image_fields)
        options = json.dumps({"headers": {"Authorization": "Bearer hush"}})
        return ["--storage-options", options, f"{server.url}/shard-{{000..001}}.tar"], paths
    paths = make_shards(tmp_path, [7, 5], image_fields)
    if request.param == "gzip":
        for path in map(Path, paths):
            path.write_bytes(gzip.compress(path.read_bytes()))
    return paths, paths


def test_the_commands_agree_with_tarfile_wherever_the_shards_are(cli, anywhere, tmp_path):
    shards, paths = anywhere
    members = []
    for path in paths:
        with tarfile.open(path) as archive:
            members += archive.getmembers()
    assert cli("ls", *shards).split() == [f"{number:06d}" for number in range(12)]
    listed = [line.split("\t")[1:] for line in cli("ls", "-l", *shards).splitlines()]
    assert listed == [[str(member.size), member.name] for member in members]
    assert json.loads(cli("ls", "--json", *shards).splitlines()[0])["fields"] == {"jpg": len(jpeg(0)), "cls": 1}

    info = report(cli, "info", *shards)
    assert (info["samples"], info["bytes"], info["warnings"]) == (12, sum(map(os.path.getsize, paths)), [])
    assert info["fields"]["jpg"]["max_bytes"] == max(member.size for member in members)
    assert "samples  12; 5 to 7 a shard" in cli("info", *shards)
    assert cli("cat", *shards, "000010.cls") == "10"
    assert "0 problems; read 12 samples in 2 shards" in cli("verify", "--decode", *shards)
    assert "wrote 5 samples" in cli("show", *shards, "-n", 5, "-o", tmp_path / "a.html")


@pytest.mark.parametrize("anywhere", ["local", "gzip"], indirect=True)
def test_index_writes_sidecars_that_the_other_commands_use(cli, anywhere):
    shards, paths = anywhere
    assert report(cli, "verify", *shards)["indexed"] == 0
    assert cli("index", *shards) == "indexed 12 samples in 2 shards\n"
    assert report(cli, "verify", *shards)["indexed"] == 2
    assert cli("cat", *shards, "000010.cls") == "10"
    os.remove(f"{paths[1]}.fsidx")
    assert [shard["kept"] for shard in report(cli, "index", "--missing", *shards)["shards"]] == [True, False]


def test_a_bucket_is_indexed_and_its_checksums_are_compared(cli, s3, tmp_path):
    [path] = make_shards(tmp_path, [9])
    s3.fs.put(path, f"{s3.bucket}/a.tar")
    shards = ["--storage-options", json.dumps(s3.options), f"{s3.bucket}/*.tar"]
    assert report(cli, "index", *shards)["samples"] == 9
    damage(path, "000004.txt", 0)
    s3.fs.put(path, f"{s3.bucket}/a.tar")
    [problem] = report(cli, "verify", *shards, status=1)["problems"]
    assert "'000004' does not match the checksum" in problem["message"]
    assert cli("cat", *shards, "000005.txt") == "sample 5"
    cli("index", *shards, status=1)
    cli("index", *shards, "--force")
    cli("verify", *shards)


def test_index_goes_on_after_a_damaged_shard(cli, tmp_path):
    paths = make_shards(tmp_path, [5, 5, 5])
    os.truncate(paths[0], 3000)
    assert "10 samples in 2 shards; 1 failed" in cli("index", tmp_path, status=1)
    assert "shard-000.tar" in cli.err and "handler" not in cli.err
    assert [os.path.exists(f"{path}.fsidx") for path in paths] == [False, True, True]


def test_verify_lists_every_problem(cli, tmp_path):
    flipped, header, stale, cut, good = make_shards(tmp_path, [10] * 5)
    cli("index", flipped, header, stale)
    damage(flipped, "000002.txt", 0)
    damage(flipped, "000007.txt", 0)
    damage(header, "000016.txt", 0)
    damage(header, "000013.txt", -500)
    write_tar(Path(stale), [("000041.txt", b"again"), ("x.txt", b"1"), ("x.txt", b"2"), ("y.txt", b"")])
    os.truncate(cut, 5000)
    found = report(cli, "verify", flipped, header, stale, cut, tmp_path / "gone.tar", good, status=1)["problems"]
    expected = [
        (flipped, "'000002' does not match the checksum"),
        (flipped, "'000007' does not match the checksum"),
        (header, "header"),
        (header, "'000016' does not match the checksum"),
        (stale, "is stale"),
        (stale, "field 'txt' twice"),
        (cut, "cut short"),
        (str(tmp_path / "gone.tar"), "No such file"),
        (good, "2 samples have the key '000041'"),
    ]
    assert [problem["shard"] for problem in found] == [shard for shard, _ in expected]
    for problem, (_, words) in zip(found, expected):
        assert words in problem["message"]


def test_verify_decodes_every_field_and_runs_no_code(cli, tmp_path):
    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    members = [("a.jpg", jpeg(0)[:700]), ("a.cls", b"cat"), ("b.pyd", pickle.dumps(Bomb())), ("b.bin", b"?")]
    path = write_tar(tmp_path / "a.tar", [*members, ("c.json.gz", gzip.compress(b"{")), ("d.pyd", pickle.dumps([1]))])
    assert report(cli, "verify", path)["problems"] == []
    found = report(cli, "verify", "--decode", path, status=1)
    assert [f"{p['key']}.{p['field']}" for p in found["problems"]] == ["a.jpg", "a.cls", "b.pyd", "c.json.gz"]
    assert found["fields_without_decoder"] == ["bin"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", ["info", "ls", "verify", "index"])
def test_a_missing_end_marker_names_the_option_that_accepts_it(cli, tmp_path, command):
    (path := tmp_path / "a.tar").write_bytes(tar_bytes([("a.txt", b"1"), ("b.txt", b"2")])[:2048])
    assert "--no-require-end" in cli(command, path, status=1) + cli.err
    cli(command, path, "--no-require-end")


@pytest.mark.parametrize("quick_bytes", [1 << 30, 0], ids=["read whole", "surveyed"])
@pytest.mark.parametrize("order", ["sorted", "sorted by shard", "shuffled", "imbalanced"])
def test_info_warns_of_sorted_classes_only(cli, tmp_path, monkeypatch, order, quick_bytes):
    monkeypatch.setattr("fastshard.shards.counts.QUICK_BYTES", quick_bytes)
    rng = random.Random(0)
    label = {
        "sorted": lambda number: number // 20,
        "sorted by shard": lambda number: number // 300 * 4 + rng.randrange(4),
        "shuffled": lambda number: rng.randrange(10),
        "imbalanced": lambda number: rng.random() < 0.05,
    }[order]
    info = report(cli, "info", *make_shards(tmp_path, [300] * 3, lambda number: {"cls": b"%d" % label(number)}))
    assert (info["samples"], info["inspected"]) == (900, 900 if quick_bytes else 768)
    assert ["sorted by class" in warning for warning in info["warnings"]] == [True] * order.startswith("sorted")


@pytest.mark.parametrize(("counts", "uneven"), [([20, 20, 1], False), ([20, 1, 20, 20], True), ([5, 5, 50], True)])
def test_info_warns_of_uneven_shards_but_not_of_a_short_last_one(cli, tmp_path, counts, uneven):
    assert ("very uneven" in cli("info", *make_shards(tmp_path, counts))) == uneven


def test_info_does_not_read_large_streams_whole_to_count_them(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fastshard.shards.counts.QUICK_BYTES", 0)
    (path := tmp_path / "a.tgz").write_bytes(gzip.compress(tar_bytes((f"{n}.txt", b"") for n in range(300))))
    assert "samples  unknown" in (text := cli("info", path)) and "fastshard index" in text
    assert report(cli, "info", "--all", path)["samples"] == 300


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]

    def handle_data(self, data):
        self.text += data


def test_names_and_captions_stay_text(cli, tmp_path, monkeypatch):
    members = [(f"{HOSTILE}.jpg", jpeg(1)), (f"{HOSTILE}.txt", f"<script>{HOSTILE}".encode()), (f"b.{HOSTILE}", b"")]
    path = write_tar(tmp_path / f"{HOSTILE}.tar", members)
    shown = "".join(cli(*command, path) for command in (["ls"], ["ls", "-l"], ["info"], ["verify", "--decode"]))
    shown += cli("verify", path, path, status=1) + cli("cat", path, HOSTILE, status=1) + cli.err
    assert cli("cat", path, f"{HOSTILE}.txt") == f"<script>{HOSTILE}"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown += cli("cat", path, f"{HOSTILE}.txt") + cli("cat", path, f"{HOSTILE}.jpg", status=1)
    assert "redirect it" in cli.err
    assert r"\x1b[2J\u202e" in shown and not {"\x1b", "\u202e"} & set(shown)

    cli("show", path, "-o", tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert "script" not in page.tags and r"<script><img src=x onerror=alert(1)>\x1b" in page.text
    assert [source[:23] for source in page.sources] == ["data:image/jpeg;base64,"]


def test_show_draws_class_names_faint_masks_and_flaws(cli, tmp_path):
    Image.fromarray(np.array([[0, 2]], np.uint8)).save(mask := io.BytesIO(), "PNG")
    path = write_tar(tmp_path / "a.tar", [("a.png", mask.getvalue()), ("a.cls", b"1"), ("b.jpg", b"not one")])
    (tmp_path / "classes.json").write_text('["cat", "dog"]')
    cli("show", path, "-o", tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert "cls: 1 (dog)" in page.text and "jpg cannot be decoded" in page.text
    image = Image.open(io.BytesIO(base64.b64decode(page.sources[0].partition(",")[2])))
    assert (image.getpixel((10, 10)), image.getpixel((200, 10))) == (0, 255)


@pytest.mark.parametrize("name", ["a.html", "a.png"])
def test_show_overwrites_only_its_own_files(cli, shards, tmp_path, name):
    Image.new("L", (9, 9)).save(output := tmp_path / name, "PNG")
    before = output.read_bytes()
    cli("show", *shards, "-o", output, status=1)
    assert "--force" in cli.err and output.read_bytes() == before
    cli("show", *shards, "-o", output, "--force", "-n", 2)
    small = output.stat().st_size
    cli("show", *shards, "-o", output)
    assert output.stat().st_size > small


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["info", "gone.tar"], "gone.tar: No such file"),
        (["ls", "gone-*.tar"], "gone-*.tar"),
        (["cat", "a.tar", "b.txt"], "no readable sample has the key 'b'"),
        (["cat", "a.tar", "a"], "a.txt"),
        (["show", "a.tar", "-o", "a.tar"], ".html or .png"),
        (["show", "a.tar", "-o", "gone/a.html"], "Create the folder"),
        (["index", "pipe:cat a.tar"], "no place for an index"),
    ],
)
def test_a_mistake_gets_one_line(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    write_tar(tmp_path / "a.tar", [("a.txt", b"")])
    cli(*arguments, status=1)
    assert words in cli.err and cli.err.count("\n") == 1


def test_secrets_stay_out_of_the_output(cli, faulty, capsysbinary):
    make_shards(faulty.root, [2])
    urls = [f"{faulty.url}/{name}?signature=hush" for name in ("shard-000.tar", "gone.tar")]
    for command in ["verify"], ["verify", "--json"], ["ls", "-l"], ["info"], ["index", "--json"]:
        assert "hush" not in cli(*command, *urls, status=1) + cli.err
    with pytest.raises(SystemExit):
        main(["ls", "a.tar", "--storage-options", "{secret: hush}"])
    assert b"hush" not in capsysbinary.readouterr().err


def test_a_closed_pipe_ends_ls_quietly(shards):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fastshard", "ls", "-"]
    with open(shards[0], "rb") as shard:
        result = subprocess.run(command, stdin=shard, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_help_imports_no_library_and_only_bench_imports_torch(tmp_path):
    [path] = make_shards(tmp_path, [3], image_fields)
    source = """
        import sys
        from fastshard.cli.main import build_parser, main

        build_parser().format_help()
        assert not {"numpy", "PIL", "tqdm", "urllib3"} & set(sys.modules)
        path = sys.argv[1]
        for command in ["info"], ["ls"], ["index"], ["verify", "--decode"], ["show", "-o", path + ".png"]:
            assert main([*command, path]) == 0
        assert main(["cat", path, "000001.cls"]) == 0
        print("torch" in sys.modules)
    """
    assert run_script(tmp_path, source, path).endswith("False\n")


def test_index_keeps_the_evidence_of_damage_unless_forced(cli, tmp_path):
    path, _ = make_shards(tmp_path, [5, 5])
    cli("index", tmp_path)
    damage(path, "000004.txt", 0)
    assert "1 failed" in cli("index", tmp_path, status=1) and "pass --force" in cli.err
    with pytest.raises(fastshard.ShardError, match="force=True"):
        fastshard.build_index(path)
    assert "index --force" in cli("verify", tmp_path, status=1)
    assert fastshard.build_index(path, force=True) == 5
    cli("verify", tmp_path)


def test_a_packed_folder_is_read_through_a_star_and_missed_when_incomplete(cli, tmp_path):
    make_shards(tmp_path, [6])
    cli("pack", tmp_path / "shard-000.tar", out := tmp_path / "out", "--shards", 3)
    (out / "classes.json").write_text('["cat"]')
    for number, shards in enumerate([[out / "*"], sorted(out.iterdir())]):
        assert len(cli("ls", *shards).split()) == report(cli, "index", *shards)["samples"] == 6
        assert report(cli, "pack", *shards, tmp_path / str(number))["classes"] == ["cat"]
        cli("verify", *shards)
    (out / "shard-00002.tar").unlink()
    for shards in [out], [f"{out}/"], [out / "*"], sorted(out.iterdir()):
        assert "shard-00002.tar is missing" in cli("verify", *shards, status=1)
    cli("verify", out / "shard-00000.tar")


def test_pack_takes_the_options_for_reading(cli, anywhere, tmp_path):
    assert report(cli, "pack", *anywhere[0], tmp_path / "out")["samples"] == 12
    (path := tmp_path / "a.tar").write_bytes(tar_bytes([("a.txt", b"1"), ("b.txt", b"2")])[:2048])
    assert "--no-require-end" in cli("pack", path, tmp_path / "cut", status=1) + cli.err
    assert report(cli, "pack", path, tmp_path / "cut", "--no-require-end")["samples"] == 2


@pytest.mark.parametrize(
    "option", ["shards=0", "quality=101", "max-side=0", "workers=0", "seed=-1", "shard-size=1e999", "\x1b[2J"]
)
def test_a_bad_option_exits_with_2(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["pack", "a", "b", f"--{option}"])
    assert "\x1b" not in capsys.readouterr().err


def test_remedies_are_data_and_a_name_that_looks_like_one_is_left_alone(tmp_path):
    path = tmp_path / "pass force=True.tar"
    path.write_bytes(b"")
    with pytest.raises(fastshard.ShardError, match=r"Copy the shard again, or pass handler=") as caught:
        list(fastshard.WebDataset([path]))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error_text(error) == f"{path}, at byte 0: the file is empty. Copy the shard again."
