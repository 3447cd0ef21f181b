"""The programs that are timed. Each is written once and takes the contender as `lib`.

A program returns an iterable, of which one pass is an epoch. A batch's last field holds its labels. A trial calls
the program once before it starts the clock, so inputs behind `@cache` are not timed.
"""

import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import torch
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from benchmarks import commands, data, datasets, packing, readers
from benchmarks.contenders import Library
from benchmarks.job import Job

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AUGMENT = T.Compose(
    [
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.ToTensor(),
        T.Normalize(MEAN, STD),
    ]
)


def training(lib: Library, job: Job, torch_loader: bool = False) -> Iterable:
    dataset = _shuffled_images(lib, job).to_tuple("jpg", "cls").map_tuple(AUGMENT, None)
    loader = torch.utils.data.DataLoader if torch_loader else lib.DataLoader
    return loader(dataset, batch_size=64, num_workers=job.workers)


def stepping(lib: Library, job: Job, seconds: float) -> Iterable:
    return _Stepping(training(lib, job), seconds)


def opaque_map(lib: Library, job: Job) -> Iterable:
    return lib.DataLoader(_shuffled_images(lib, job).map(_augment_sample), batch_size=64, num_workers=job.workers)


def pipeline(lib: Library, job: Job) -> Iterable:
    dataset = lib.DataPipeline(
        lib.SimpleShardList(_shards(job)),
        lib.split_by_worker,
        lib.tarfile_to_samples(),
        lib.shuffle(1000),
        lib.decode("pil"),
        lib.rename(image="jpg", label="cls"),
        lib.map_dict(image=AUGMENT),
        lib.to_tuple("image", "label"),
        lib.batched(64),
    )
    return lib.WebLoader(dataset, batch_size=None, num_workers=job.workers)


def open_clip(lib: Library, job: Job) -> Iterable:
    readers.stand_in(job.contender)
    return _Columns(readers.open_clip_loader(_shards(job), job.samples, 64, job.workers, AUGMENT, train=True))


def timm(lib: Library, job: Job) -> Iterable:
    readers.stand_in(job.contender)
    dataset = readers.timm_dataset(_shards(job), job.samples, 64, AUGMENT, train=True)
    return torch.utils.data.DataLoader(dataset, batch_size=64, num_workers=job.workers)


def recipe(lib: Library, job: Job, name: str, **options: object) -> Iterable:
    from benchmarks import recipes

    return getattr(recipes, name)(lib, job, **options)


def raw(lib: Library, job: Job) -> Iterable:
    return lib.WebDataset(_shards(job), shardshuffle=False)


def raw_batches(lib: Library, job: Job) -> Iterable:
    dataset = raw(lib, job).to_tuple("jpg", "cls").map_tuple(None, int).batched(64)
    return lib.DataLoader(dataset, batch_size=None, num_workers=job.workers)


def cached(lib: Library, job: Job) -> Iterable:
    folder = Path(job.scratch, "cache")
    folder.mkdir(exist_ok=True)
    return lib.WebDataset(_shards(job), shardshuffle=False, cache_dir=str(folder))


def text(lib: Library, job: Job) -> Iterable:
    dataset = raw(lib, job).decode().to_tuple("txt", "cls").batched(256)
    return lib.DataLoader(dataset, batch_size=None, num_workers=job.workers)


def shuffled_text(lib: Library, job: Job) -> Iterable:
    dataset = lib.WebDataset(_shards(job), shardshuffle=True, seed=0).shuffle(1000).decode().to_tuple("txt", "cls")
    return lib.DataLoader(dataset, batch_size=256, num_workers=job.workers)


def write(lib: Library, job: Job) -> Iterable:
    return _Writing(lib.ShardWriter, _samples(job.corpus), job.scratch)


def command(lib: Library, job: Job, name: str) -> Iterable:
    return commands.Command(name, job)


def pack(lib: Library, job: Job) -> Iterable:
    return packing.Packing(lib, job)


def ready_tensors(lib: Library, job: Job, num_workers: int | None = None) -> Iterable:
    return _shuffled_batches(lib, job, _random_tensors(job.samples, 3, 224, 224), 64, num_workers)


def small_samples(lib: Library, job: Job, num_workers: int | None = None) -> Iterable:
    return _shuffled_batches(lib, job, _random_tensors(job.samples, 16), 4, num_workers)


def rows(lib: Library, job: Job, width: int) -> Iterable:
    return _shuffled_batches(lib, job, _table(job.samples, width), 256, num_workers=0)


def image_folder(lib: Library, job: Job) -> Iterable:
    return _shuffled_batches(lib, job, _image_folder(job.corpus), 64)


def tokens(lib: Library, job: Job) -> Iterable:
    return _shuffled_batches(lib, job, _sequences(job.samples), 32, collate_fn=datasets.pad)


def iterable(lib: Library, job: Job) -> Iterable:
    return lib.DataLoader(datasets.Streamed(_random_tensors(job.samples, 16)), batch_size=64, num_workers=job.workers)


class _Columns:
    """open_clip's batches as (images, labels)."""

    def __init__(self, loader: Iterable) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator:
        return ((batch["image"], batch["text"][:, 0]) for batch in self.loader)


class _Stepping:
    """Holds each batch for as long as a training step would, so that the loader runs as far ahead as it may."""

    def __init__(self, loader: Iterable, seconds: float) -> None:
        self.loader, self.seconds = loader, seconds

    def __iter__(self) -> Iterator:
        for batch in self.loader:
            time.sleep(self.seconds)
            yield batch


class _Writing:
    """Each epoch writes the samples into a new folder of shards, and yields that folder."""

    def __init__(self, writer: type, samples: list[dict], scratch: str) -> None:
        self.writer = writer
        self.samples = samples
        self.scratch = scratch

    def __iter__(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with self.writer(str(folder / "%05d.tar"), maxcount=len(self.samples) // data.SHARDS, verbose=0) as sink:
            for sample in self.samples:
                sink.write(sample)
        yield folder


def _shuffled_images(lib: Library, job: Job) -> Iterable:
    return lib.WebDataset(_shards(job), shardshuffle=True, seed=0).shuffle(1000).decode("pil")


def _shuffled_batches(
    lib: Library, job: Job, dataset: object, batch_size: int, num_workers: int | None = None, **options: object
) -> Iterable:
    workers = job.workers if num_workers is None else num_workers
    return lib.DataLoader(dataset, batch_size=batch_size, shuffle=True, num_workers=workers, **options)


def _augment_sample(sample: dict) -> datasets.Sample:
    return AUGMENT(sample["jpg"]), sample["cls"]


def _shards(job: Job) -> list[str]:
    files = Path(job.corpus).iterdir()
    return sorted(f"{job.url or job.corpus}/{file.name}" for file in files if file.suffix in (".tar", ".gz"))


@cache
def _samples(corpus: str) -> list[dict]:
    return [{**sample, "cls": int(sample["cls"])} for sample in data.read_shards(Path(corpus))]


@cache
def _random_tensors(samples: int, *shape: int) -> datasets.Repeated:
    return datasets.Repeated([torch.rand(shape) for _ in range(64)], samples)


@cache
def _sequences(samples: int) -> datasets.Repeated:
    return datasets.Repeated([torch.randint(1, 50_000, (length,)) for length in range(16, 513)], samples)


@cache
def _table(samples: int, width: int) -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(torch.rand(samples, width), torch.arange(samples) % data.CLASSES)


@cache
def _image_folder(corpus: str) -> ImageFolder:
    return ImageFolder(corpus, AUGMENT)
