"""`python -m benchmarks.gpu`: a training step fed by fastshard, by torch's loader and by DALI with GPU decoding.

The device's idle share is the part of the time that the same steps, on one batch that is already there, do not take.
"""

import argparse
import importlib.util
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import timm
import torch
from torchvision.datasets import ImageFolder

import fastshard
from benchmarks.data import Corpus, Store
from benchmarks.programs import AUGMENT, MEAN, STD


def warm_up(workers: int) -> int:
    """The steps that use up what the workers have ready when the first batch comes."""
    return 3 + 2 * workers


def ours(folder: Path, args: argparse.Namespace, workers: int) -> Iterable:
    samples = fastshard.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=True, seed=0).shuffle(1000)
    dataset = samples.decode("pil").to_tuple("jpg", "cls").map_tuple(AUGMENT, None)
    return fastshard.DataLoader(dataset, args.batch_size, num_workers=workers, drop_last=True, device=args.device)


def stock(folder: Path, args: argparse.Namespace, workers: int) -> Iterable:
    options = {"num_workers": workers, "drop_last": True, "pin_memory": args.device.type == "cuda"}
    return torch.utils.data.DataLoader(ImageFolder(folder, AUGMENT), args.batch_size, shuffle=True, **options)


def dali(folder: Path, args: argparse.Namespace, workers: int) -> Iterator:
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    on_gpu = args.device.type == "cuda"

    @pipeline_def
    def graph() -> tuple:
        jpegs, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        crops = fn.decoders.image_random_crop(jpegs, device="mixed" if on_gpu else "cpu", random_area=(0.08, 1.0))
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        images = fn.resize(crops, size=[224, 224])
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip()), labels

    device_id = (args.device.index or 0) if on_gpu else None
    pipeline = graph(batch_size=args.batch_size, num_threads=workers, device_id=device_id)
    for (batch,) in DALIGenericIterator(pipeline, ["images", "labels"]):
        yield batch["images"], batch["labels"].squeeze(1).long()


def training_step(name: str, device: torch.device) -> Callable[[torch.Tensor, torch.Tensor], None]:
    model = timm.create_model(name).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(images.to(device, non_blocking=True))
            loss = torch.nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def timed_steps(args: argparse.Namespace, workers: int) -> int:
    """Workers deliver in bursts, so it is a whole number of those."""
    return args.steps + -args.steps % max(1, workers)


def seconds_per_step(step: Callable, batches: Iterable, args: argparse.Namespace, workers: int = 0) -> float:
    steps = timed_steps(args, workers)
    endless, times = itertools.chain.from_iterable(itertools.repeat(batches)), []
    for count in (warm_up(workers), steps):
        for images, labels in itertools.islice(endless, count):
            step(images, labels)
        if args.device.type == "cuda":
            torch.cuda.synchronize(args.device)
        times.append(time.perf_counter())
    return (times[1] - times[0]) / steps


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda")
    add("--models", nargs="+", default=["resnet50", "vit_base_patch16_224"], help="timm's names")
    add("--workers", nargs="+", type=int, default=sorted({cores, *(2**n for n in range(cores.bit_length()))}))
    add("--batch-size", type=int, default=128)
    add("--steps", type=int, default=150)
    add("--data", type=Path, default=Path("build/benchmark-gpu"), help="where the samples are kept")
    add("--images", type=Path, help="a folder of JPEGs to use in place of generated ones")
    args = parser.parse_args()
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu runs the same steps without one")
    feeders = {"fastshard": (ours, "shards"), "torch": (stock, "folders")}
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        feeders["DALI"] = dali, "folders"
    else:
        print("DALI is not installed, so it is left out. `pip install nvidia-dali-cuda130` adds it.\n")
    store = Store(args.data, args.images)
    samples = max(warm_up(workers) + timed_steps(args, workers) for workers in args.workers) * args.batch_size
    print("| model | loader | workers | images/s | device idle |\n|---|---|--:|--:|--:|")
    for model in args.models:
        step = training_step(model, args.device)
        batch = torch.randn(args.batch_size, 3, 224, 224), torch.zeros(args.batch_size, dtype=torch.int64)
        busy = seconds_per_step(step, [[part.to(args.device) for part in batch]], args)
        print(f"| {model} | none | | {args.batch_size / busy:,.0f} | |")
        for workers, (name, (feeder, layout)) in itertools.product(args.workers, feeders.items()):
            folder = store.prepare(Corpus("originals", layout), samples)
            with tempfile.TemporaryDirectory() as cache:
                os.environ["XDG_CACHE_HOME"] = cache  # so that every row is a first epoch
                seconds = seconds_per_step(step, feeder(folder, args, workers), args, workers)
            rate, idle = args.batch_size / seconds, max(0, 1 - busy / seconds)
            print(f"| {model} | {name} | {workers} | {rate:,.0f} | {idle:.0%} |", flush=True)


if __name__ == "__main__":
    main()
