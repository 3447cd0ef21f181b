"""Times subsets and joins beside the plain reading that they stand for: python -m benchmarks.keys [names]."""

import argparse
import functools
import itertools
import random
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torchvision.transforms import v2

import fastshard
from benchmarks import environments, photos, servers
from benchmarks.data import DISTINCT, Store

SAMPLES = {"photos": 16_000, "text": 320_000}
BATCH = {"photos": 64, "text": 256}
SHARDS = 32
MOST_PHOTOS = 2560  # of an epoch that is timed
MANY_KEYS = 100_000_000
ROUNDS = 3
CROP = v2.Compose([v2.RandomResizedCrop(224), v2.PILToTensor()])
NAMES = [f"{stage}-{content}" for stage in ("subset", "join") for content in SAMPLES] + ["keys"]


def key(number: int) -> str:
    return f"{number:09d}"


def prepare(store: Store, content: str, samples: int) -> Path:
    """A folder of indexed shards: `main`, captions beside them (`side`) and reordered (`mixed`), and `merged`."""
    folder = store.root / f"keys-{content}-{samples}-{store.images.name if store.images else 'generated'}"
    if folder.exists():
        return folder
    draw = random.Random(0)
    texts = [bytes(draw.choices(b"etaoin shrdlu ", k=draw.randint(100, 1000))) for _ in range(DISTINCT)]
    field, payloads = "text", texts
    if content == "photos":
        files = photos.find(store.images)[:DISTINCT] if store.images else []
        field, payloads = "jpg", list(map(Path.read_bytes, files) if files else map(photos.generate, range(DISTINCT)))
    with store.scratch() as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        for name in ("main", "side", "mixed", "merged"):
            order = draw.sample(range(samples), samples) if name == "mixed" else range(samples)
            for shard in range(SHARDS):
                with fastshard.TarWriter(str(draft / f"{name}-{shard:03d}.tar")) as writer:
                    for number in order[samples * shard // SHARDS : samples * (shard + 1) // SHARDS]:
                        own = {field: payloads[number % len(payloads)]} if name in ("main", "merged") else {}
                        caption = {} if name == "main" else {"txt": texts[-number % DISTINCT]}
                        writer.write({"__key__": key(number), **own, **caption})
        fastshard.build_index(draft)
        draft.rename(folder)
    return folder


def shards(place: object, name: str) -> str:
    return f"{place}/{name}-{{000..{SHARDS - 1:03d}}}.tar"


def shuffled(urls: str) -> fastshard.WebDataset:
    return fastshard.WebDataset(urls, shardshuffle=True, seed=0).shuffle(1000)


def loader_of(dataset: fastshard.WebDataset, content: str, captioned: bool, workers: int) -> fastshard.DataLoader:
    fields = ["jpg" if content == "photos" else "text", *["txt"] * captioned]
    dataset = dataset.decode("pil").to_tuple(*fields)
    dataset = dataset.map_tuple(CROP) if content == "photos" else dataset
    return fastshard.DataLoader(dataset, BATCH[content], num_workers=workers, persistent_workers=workers > 0)


def rate(loader: fastshard.DataLoader, content: str, cache: Path | None, seconds: float) -> float:
    """Samples a second, over epochs that each start with an empty `cache`."""
    most = MOST_PHOTOS // BATCH[content] if content == "photos" else None
    samples, spent = 0, 0.0
    while not samples or spent < seconds:
        if cache is not None:
            shutil.rmtree(cache, ignore_errors=True)
        started = time.perf_counter()
        samples += sum(len(batch[0]) for batch in itertools.islice(loader, most))
        spent += time.perf_counter() - started
    return samples / spent


def compare(name: str, args: argparse.Namespace, folder: Path, server: str | None, scratch: str) -> Iterator[str]:
    stage, content = name.split("-")
    cache, samples = Path(scratch, "cache"), int(SAMPLES[content] * args.scale)
    with servers.serving(server, str(folder), scratch) as url:
        main = shuffled(shards(place := url or folder, "main"))
        if stage == "subset":
            tenth = map(key, random.Random(0).sample(range(samples), samples // 10))
            datasets = {"all": main, "a tenth": main.subset(tenth)}
        else:
            join = functools.partial(main.join, cache_dir=cache)
            datasets = {"merged": shuffled(shards(place, "merged")), "parallel": join(shards(place, "side"))}
            datasets["any order"] = join(shards(place, "mixed"))
        loaders = {label: loader_of(data, content, stage == "join", args.workers) for label, data in datasets.items()}
        rates: dict[str, list[float]] = {label: [] for label in loaders}
        for turn, (label, loader) in itertools.product(range(1 + ROUNDS), loaders.items()):
            rates[label].append(rate(loader, content, cache, args.seconds * bool(turn)))  # the first turn warms up
        loaders.clear()
    medians = {label: statistics.median(found[1:]) for label, found in rates.items()}
    for label, median in medians.items():
        share = median / next(iter(medians.values()))
        yield f"{name:<14} {server or 'local':<8} {label:<10} {median:>9,.0f} samples/s {share:>5.0%}"


def many_keys(store: Store, count: int) -> Path:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    if not (path := store.root / f"keys-{count}.parquet").exists():
        with store.scratch() as scratch:
            with pq.ParquetWriter(draft := Path(scratch, "draft"), pa.schema({"key": pa.string()})) as writer:
                for start in range(0, count, 1 << 20):
                    numbers = pa.array(torch.arange(start, min(count, start + (1 << 20))).mul(7).numpy())
                    writer.write_table(pa.table({"key": pc.utf8_lpad(numbers.cast(pa.string()), 9, "0")}))
            draft.rename(path)
    return path


def read_keys(path: Path) -> str:
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    subset = fastshard.subset(path)
    seconds, grown = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return f"{subset.keys} from Parquet: {seconds:.1f} s, and the peak of memory grew by {grown / 1024:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keys", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--places", nargs="+", choices=["local", "nginx", "distant"], default=["local", "nginx"])
    parser.add_argument("--seconds", type=float, default=0.7, help="the least for a timing (default: %(default)s)")
    parser.add_argument("--prepare", action="store_true", help="only make the data")
    parser.add_argument("--images", type=Path, metavar="DIR", help="take the photos from there, not generated ones")
    parser.add_argument("--workers", type=int, default=2, help="worker processes (default: %(default)s)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the samples and the keys")
    parser.add_argument("--data", type=Path, default=environments.CACHE, metavar="DIR", help="keeps prepared data")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    store = Store(args.data.resolve(), args.images)
    for name in args.names or NAMES:
        if name == "keys":
            path = many_keys(store, int(MANY_KEYS * args.scale))
            print(path if args.prepare else read_keys(path))
            continue
        content = name.partition("-")[2]
        folder = prepare(store, content, int(SAMPLES[content] * args.scale))
        for place in () if args.prepare else args.places:
            with tempfile.TemporaryDirectory() as scratch:
                print(*compare(name, args, folder, None if place == "local" else place, scratch), sep="\n", flush=True)


if __name__ == "__main__":
    main()
