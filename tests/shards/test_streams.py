"""Remote and compressed shards give what the same shards give from a local disk."""

import gzip
import json
import os
import random
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from shardlib import image_fields, make_shards, run_script
from torchvision import transforms as T

import fastshard
from fastshard import DataLoader, ShardDataset, ShardError, WebDataset, WorkerError
from fastshard.shards import counts, spool
from fastshard.shards._space import Space

COUNTS = [40, 300, 3, 40, 0, 17, 23]
TOTAL = sum(COUNTS)


def keys(dataset):
    return [int(sample["__key__"]) for sample in dataset]


def labels(loader):
    return [batch[0].tolist() for batch in loader]


def shuffled(urls, **options):
    return WebDataset(urls, shardshuffle=True, seed=3, **options).shuffle(50).decode().to_tuple("cls")


def served(server, paths):
    return [f"{server.url}/{Path(path).name}" for path in paths]


def gzipped(paths):
    for path in paths:
        Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    return [f"{path}.gz" for path in paths]


def data_sent(server):
    return sum(request.sent for request in server.requests() if request.path.endswith(".tar") and request.status < 300)


def size_of(paths):
    return sum(map(os.path.getsize, paths))


def blob(size):
    return lambda number: {"bin": random.Random(number).randbytes(size), "cls": b"%d" % number}


@pytest.fixture
def paths(nginx):
    return make_shards(nginx.root, COUNTS)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("place", ["http", "gzip", "pipe", "mixed"])
def test_two_epochs_equal_the_local_ones(nginx, paths, place, workers):
    urls = {
        "http": served(nginx, paths),
        "gzip": gzipped(paths),
        "pipe": [f"pipe:cat {path}" for path in paths],
        "mixed": [*paths[:3], *served(nginx, paths[3:])],
    }[place]
    local = DataLoader(shuffled(paths, interleave=3), 16)
    remote = DataLoader(shuffled(urls, interleave=3), 16, num_workers=workers, persistent_workers=workers == 3)
    assert [labels(remote), labels(remote)] == [labels(local), labels(local)]


def test_an_object_store_gives_the_local_order_and_can_be_indexed(s3, tmp_path):
    paths = make_shards(tmp_path, [20, 30])
    urls = [f"{s3.bucket}/{Path(path).name}" for path in paths]
    for path, url in zip(paths, urls):
        s3.fs.put_file(path, url)
    assert fastshard.build_index(f"{s3.bucket}/*.tar", storage_options=s3.options) == 50
    loader = DataLoader(shuffled(urls, storage_options=s3.options), 8, num_workers=2)
    assert len(loader) == 7 and labels(loader) == labels(DataLoader(shuffled(paths), 8))
    assert ShardDataset(urls, storage_options=s3.options)["000031"]["cls"] == b"31"
    assert s3.options["secret"] not in json.dumps(loader.state_dict()) + repr(loader.dataset)


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_other_start_methods(nginx, paths, context):
    dataset = shuffled(served(nginx, paths), select_files=lambda name: name.endswith("cls"))
    loader = DataLoader(dataset, 16, num_workers=1, multiprocessing_context=context)
    assert labels(loader) == labels(DataLoader(shuffled(paths), 16))


def test_a_scheme_that_the_program_registers_reaches_workers_that_are_not_forked(paths, monkeypatch):
    monkeypatch.setitem(fastshard.gopen_schemes, "mine", lambda url, mode, bufsize: Path(url[5:]).open(mode))  # noqa: SIM115
    loader = DataLoader(
        shuffled([f"mine:{path}" for path in paths]), 16, num_workers=1, multiprocessing_context="spawn"
    )
    assert labels(loader) == labels(DataLoader(shuffled(paths), 16))


def drawing(sample):
    return None if sample[0] % 9 == 4 else (*sample, random.random(), torch.rand(()).item())


class Twice(fastshard.Stage):
    window = 1

    def run(self, source):
        return iter([drawing(sample) for sample in source for _ in range(2)])


@pytest.mark.parametrize(
    ("between", "workers"),
    [
        (lambda d: d, 2),
        (lambda d: d.map_batched(lambda rows: list(map(drawing, rows))), 0),
        (lambda d: d.compose(Twice()), 0),
    ],
)
@pytest.mark.filterwarnings("ignore:.*in this epoch of")
def test_large_unbatched_samples_are_augmented_as_local_ones_are(nginx, between, workers):
    paths = make_shards(nginx.root, [20, 25], blob(400_000))

    def draws(urls):
        dataset = between(shuffled(urls).map(drawing)).map(drawing)
        return list(DataLoader(dataset, None, num_workers=workers))

    local = draws(paths)
    assert draws(served(nginx, paths)) == local == draws([f"pipe:cat {path}" for path in paths])
    assert len({sample[-1] for sample in local}) == len(local) >= 40 == len({sample[1] for sample in local})


def test_a_task_takes_few_of_a_streams_large_samples(nginx):
    loaded = []
    dataset = WebDataset(served(nginx, make_shards(nginx.root, [20], blob(2 << 20))))
    next(iter(DataLoader(dataset.map(lambda sample: loaded.append(1) or sample), None)))
    assert len(loaded) <= 3


def test_fused_images_equal_the_local_ones(nginx, capsys):
    paths, augment = make_shards(nginx.root, [9, 9], image_fields), T.Compose([T.RandomResizedCrop(24), T.ToTensor()])

    def images(urls):
        dataset = WebDataset(urls, seed=0).shuffle(8).decode("pil").to_tuple("jpg").map_tuple(augment)
        loader = DataLoader(dataset, 4, num_workers=2)
        loader.explain()
        assert "fused" in capsys.readouterr().out
        return torch.cat([batch[0] for batch in loader])

    assert torch.equal(images(served(nginx, paths)), images(paths))


@pytest.mark.parametrize("shards", [1, 7])
def test_torchs_loader_gives_the_local_order(nginx, paths, shards):
    def epoch(urls):
        return labels(torch.utils.data.DataLoader(shuffled(urls[:shards]), 16, num_workers=2))

    assert epoch(served(nginx, paths)) == epoch(paths)
    assert sorted(sum(epoch([f"pipe:cat {path}" for path in paths]), [])) == list(range(sum(COUNTS[:shards])))  # noqa: RUF017


def test_each_byte_is_fetched_once_by_a_process_of_its_own(nginx):
    paths = make_shards(nginx.root, [60, 60], blob(100_000))
    nginx.forget()
    batches = iter(DataLoader(shuffled(served(nginx, paths)), 4, num_workers=3))
    count = len(next(batches)[0])
    assert not [link for link in psutil.Process().net_connections() if link.raddr and link.raddr.port == nginx.port]
    assert count + sum(len(batch[0]) for batch in batches) == 120
    assert data_sent(nginx) == size_of(paths)


@pytest.mark.parametrize("counted_by", ["index", "sizes.json", "reading"])
@pytest.mark.parametrize("compressed", [False, True])
def test_ranks_get_their_local_shares(nginx, paths, counted_by, compressed):
    stored = gzipped(paths) if compressed else paths
    if counted_by == "index":
        fastshard.build_index(stored)
    elif counted_by == "sizes.json":
        (nginx.root / "sizes.json").write_text(json.dumps({Path(p).name: n for p, n in zip(stored, COUNTS)}))
    nginx.forget()
    for rank in range(3):
        local, remote = (DataLoader(shuffled(u, rank=rank, world_size=3), 16) for u in (paths, served(nginx, stored)))
        assert len(remote) == len(local) and labels(remote) == labels(local)
    if counted_by == "index" and not compressed:
        assert data_sent(nginx) <= size_of(paths)


def test_uncounted_streams_on_ranks_are_dealt_whole_or_refused(nginx, paths, monkeypatch):
    monkeypatch.setattr(counts, "QUICK_BYTES", 1000)
    urls = served(nginx, paths)
    with pytest.raises(ValueError, match=r"not counted.*fastshard index.*epoch_size"):
        list(shuffled(urls, rank=0, world_size=2))
    parts = [list(shuffled(urls, rank=rank, world_size=2, split=True)) for rank in range(2)]
    assert sorted(parts[0] + parts[1]) == [(label,) for label in range(TOTAL)]
    steps = [len(labels(DataLoader(shuffled(urls, rank=rank, world_size=2, epoch_size=601), 10))) for rank in range(2)]
    assert steps[0] == steps[1] >= 30


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_local_run_resumes_remotely_at_any_step(nginx, paths, indexed, workers):
    if indexed:
        fastshard.build_index(paths)
    local, batches, states = DataLoader(shuffled(paths, interleave=2), 32), [], []
    for batch in local:
        batches.append(batch[0].tolist())
        states.append(local.state_dict())
    for step, state in enumerate(states, 1):
        loader = DataLoader(shuffled(served(nginx, paths), interleave=2), 32, num_workers=workers)
        loader.load_state_dict(state)
        assert labels(loader) == batches[step:]


@pytest.mark.parametrize("workers", [0, 2])
def test_without_an_index_resuming_fetches_only_the_open_shards(nginx, workers):
    paths = make_shards(nginx.root, [50] * 40, blob(2000))

    def loader():
        return DataLoader(shuffled(served(nginx, paths), interleave=2), 10, num_workers=workers)

    rest = iter(first := loader())
    for _ in range(185):
        next(rest)
    (resumed := loader()).load_state_dict(json.loads(json.dumps(first.state_dict())))
    expected = labels(rest)
    nginx.forget()
    assert labels(resumed) == expected and data_sent(nginx) < size_of(paths) / 3


def test_with_an_index_resuming_fetches_only_what_is_left(nginx):
    paths = make_shards(nginx.root, [400, 400], blob(5000))
    fastshard.build_index(paths)
    loader = DataLoader(shuffled(paths), 10)
    rest = iter(loader)
    for _ in range(75):
        next(rest)
    resumed = DataLoader(shuffled(served(nginx, paths)), 10)
    resumed.load_state_dict(loader.state_dict())
    nginx.forget()
    assert labels(resumed) == labels(rest)
    assert data_sent(nginx) < size_of(paths) / 2


def test_a_state_from_other_remote_shards_is_refused(nginx, paths):
    (nginx.root / "other").mkdir()
    make_shards(nginx.root / "other", [50] * len(COUNTS))
    loader = DataLoader(shuffled(f"{nginx.url}/other/shard-{{000..006}}.tar"), 8)
    with pytest.raises(ValueError, match="other data"):
        loader.load_state_dict(DataLoader(shuffled(served(nginx, paths)), 8).state_dict())


def test_random_access_uses_range_requests(nginx, paths):
    urls = [paths[0], *served(nginx, paths[1:])]
    with pytest.raises(ValueError, match="needs an index"):
        ShardDataset(urls)
    fastshard.build_index(paths)
    dataset = ShardDataset(urls).decode().to_tuple("cls")
    nginx.forget()
    assert dataset[-1] == (TOTAL - 1,) and dataset["000077"] == (77,) and data_sent(nginx) < 8000
    assert labels(DataLoader(dataset, 8, sampler=[5, 400, 50], num_workers=1)) == [[5, 400, 50]]


def test_a_changed_byte_fails_its_checksum_and_a_stale_index_is_ignored(nginx, paths):
    fastshard.build_index(paths)
    Path(paths[0]).write_bytes(Path(paths[0]).read_bytes().replace(b"sample 7\0", b"sample 8\0"))
    url = served(nginx, paths)[0]
    for read in (lambda: list(WebDataset(url)), lambda: ShardDataset(url)[7]):
        with pytest.raises(ShardError, match="'000007' does not match the checksum"):
            read()
    shutil.copy(paths[1], paths[0])
    with pytest.warns(RuntimeWarning, match="stale"):
        assert keys(iter(WebDataset(url))) == list(range(40, 340))


def test_a_wrong_declared_count_raises(nginx, paths):
    for wrong in (39, 41):
        (nginx.root / "sizes.json").write_text(json.dumps({"shard-000.tar": wrong}))
        with pytest.raises(ValueError, match=f"holds 40 samples, but was counted as {wrong}"):
            list(WebDataset(served(nginx, paths[:1]), rank=1, world_size=2, split=True))


@pytest.mark.parametrize("workers", [0, 2])
def test_damage_reaches_the_handler_in_its_place(nginx, paths, workers):
    os.truncate(paths[1], 100_000)
    os.remove(paths[3])
    with pytest.raises((ShardError, FileNotFoundError), match=r"shard-00[13]\.tar"):
        list(DataLoader(shuffled(served(nginx, paths)), 16, num_workers=workers))
    local, remote = (
        DataLoader(shuffled(urls, handler=fastshard.ignore_and_continue), 16, num_workers=workers)
        for urls in (paths, served(nginx, paths))
    )
    with pytest.warns(UserWarning, match="skipped 2 "):
        assert labels(remote) == labels(local)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("place", ["local", "indexed", "uncounted", "repeated"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_shard_that_failed_before_the_save_does_not_disturb_the_resume(nginx, paths, place, workers):
    if place != "uncounted":
        fastshard.build_index(paths)

    def loader():
        dataset = shuffled(paths if place == "local" else served(nginx, paths), handler=fastshard.ignore_and_continue)
        return DataLoader(dataset.with_epoch(500) if place == "repeated" else dataset, 10, num_workers=workers)

    (first := loader()).state_dict()  # the shards are still whole when the run takes their fingerprint
    os.rename(paths[0], f"{paths[0]}.away")
    batches, steps = iter(first), 42 if place == "repeated" else 8
    for _ in range(steps):
        next(batches)
    state = json.loads(json.dumps(first.state_dict()))
    rest = labels(batches)
    os.rename(f"{paths[0]}.away", paths[0])
    (resumed := loader()).load_state_dict(state)
    if place == "repeated":
        os.remove(paths[0])  # later passes would have it back
    assert labels(resumed) == rest


def test_each_reader_of_a_shared_stream_hears_of_its_failure(paths):
    for rank in range(3):
        samples = iter(WebDataset(f"pipe:head -c 45000 {paths[0]}; exit 7", rank=rank, world_size=3, split=True))
        assert keys(next(samples) for _ in range(3)) == [rank, rank + 3, rank + 6]
        with pytest.raises(ShardError, match="status 7"):
            list(samples)


@pytest.mark.parametrize("workers", [0, 2])
def test_space_follows_the_window_and_spills_to_disk(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(spool, "MEMORY_BOUND", 1 << 20)
    monkeypatch.setattr(spool, "_BLOCK_BYTES", 100_000)
    spools, create = [], spool.Spool.__init__
    monkeypatch.setattr(spool.Spool, "__init__", lambda self: (create(self), spools.append(self))[0])
    [path] = make_shards(tmp_path, [3000], blob(20_000))
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}  # to keep the patches
    for batch in DataLoader(WebDataset(f"pipe:cat {path}").shuffle(100), 8, **options):
        assert batch["bin"] == [blob(20_000)(int(label))["bin"] for label in batch["cls"]]
    assert 500_000 < os.fstat(spools[0].files[1]).st_size < 6_000_000 < os.path.getsize(path) / 10


def test_space_never_overlaps_and_stays_near_what_is_in_use():
    rng, space, held, peak = random.Random(0), Space(1 << 50), [], 0
    for step in range(30_000):
        size = rng.randint(100, 200 + 20 * step)  # drifting sizes
        held.append((space.take(size), size))
        if len(held) > 300:
            space.give_back(*held.pop(rng.randrange(len(held))))
        if step % 100 == 0:
            ranges, peak = sorted(held), max(peak, sum(size for _, size in held))
            assert all(start + size <= later for (start, size), (later, _) in zip(ranges, ranges[1:]))  # noqa: RUF007
            assert space.top < 1.5 * peak + 1000
    for entry in held:
        space.give_back(*entry)
    assert space.top == 0


def test_leaving_epochs_early_leaves_nothing_behind(nginx, paths):
    before = set(psutil.Process().children(recursive=True))
    local = DataLoader(shuffled(paths), 4)
    loader = DataLoader(shuffled([f"pipe:cat {path}" for path in paths]), 4, num_workers=2, persistent_workers=True)
    for _ in range(10):
        assert torch.equal(next(iter(loader))[0], next(iter(local))[0])
    assert labels(loader) == labels(local)
    started = set(psutil.Process().children(recursive=True)) - before
    del loader
    assert not psutil.wait_procs(started, timeout=20)[1]


def test_a_killed_stream_reader_raises(nginx, paths):
    batches = iter(DataLoader(shuffled(served(nginx, paths), resampled=True), 64, num_workers=1))
    os.kill(batches.pools[1].processes[0].pid, signal.SIGKILL)
    with pytest.raises(WorkerError, match=r"stream reader.*SIGKILL"):
        for _ in batches:
            pass


def test_an_endless_dataset_of_missing_shards_raises(nginx):
    dataset = WebDataset(f"{nginx.url}/{{1..3}}.tar", resampled=True, handler=fastshard.ignore_and_continue)
    with pytest.raises(ValueError, match="no samples found"):
        list(DataLoader(dataset, 4, num_workers=1))


@pytest.mark.parametrize("world", [1, 2])
def test_a_cached_second_epoch_fetches_no_data(nginx, paths, tmp_path, world):
    fastshard.build_index(paths)
    dataset = WebDataset(served(nginx, paths), cache_dir=tmp_path / "cache", rank=0, world_size=world, split=True)
    loader = DataLoader(dataset, None, num_workers=2)
    first = keys(loader)
    nginx.forget()
    assert keys(loader) == first == list(range(len(first))) and data_sent(nginx) == 0


def test_a_bad_download_does_not_stay_in_the_cache(paths, tmp_path):
    dataset, good = WebDataset(f"pipe:cat {paths[0]}", cache_dir=tmp_path / "cache"), Path(paths[0]).read_bytes()
    Path(paths[0]).write_bytes(b"<html>try later</html>")
    with pytest.raises(ShardError, match="HTML"):
        list(dataset)
    Path(paths[0]).write_bytes(good)
    assert keys(dataset) == list(range(40))


def test_a_signed_url_stays_out_of_messages_and_state(nginx, paths):
    with pytest.raises(FileNotFoundError, match=r"missing\.tar") as caught:
        list(DataLoader(WebDataset(f"{nginx.url}/missing.tar?signature=secret"), num_workers=1))
    assert "secret" not in str(caught.value) + repr(caught.value) + str(caught.value.__cause__)
    loader = DataLoader(shuffled(f"{served(nginx, paths)[0]}?signature=secret"), 8)
    next(iter(loader))
    assert "secret" not in json.dumps(loader.state_dict()) + repr(loader.stats)


def test_a_pipes_exit_status_is_checked(paths):
    assert keys(WebDataset(f"pipe:cat {paths[0]}").slice(2)) == [0, 1]
    with pytest.raises(ShardError, match="status 3"):
        list(WebDataset(f"pipe:cat {paths[0]}; exit 3"))
    assert keys(WebDataset([f"pipe:X={paths[0]}; cat ${{X}} # a::b"])) == list(range(40))


def test_a_scheme_of_ones_own(paths, monkeypatch):
    monkeypatch.setitem(fastshard.gopen_schemes, "mine", lambda url, mode, bufsize: open(paths[int(url[-1])], mode))  # noqa: SIM115
    loader = DataLoader(WebDataset("mine://2"), None, num_workers=1, multiprocessing_context="fork")
    assert keys(loader) == [340, 341, 342]


def test_standard_input_feeds_workers(paths, tmp_path):
    source = "import fastshard as f; print(sum(1 for _ in f.DataLoader(f.WebDataset('-'), None, num_workers=2)))"
    with open(paths[1], "rb") as shard:
        assert run_script(tmp_path, source, stdin=shard) == "300\n"
