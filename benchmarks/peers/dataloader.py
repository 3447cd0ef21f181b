"""torch's DataLoader with persistent workers, torchvision's decoder and its v2 kernels."""

from collections.abc import Iterable

from torch.utils.data import DataLoader

from benchmarks.job import Job
from benchmarks.peers import common
from benchmarks.programs import _random_tensors


def training(job: Job) -> Iterable:
    images = common.LooseFiles(job.corpus)
    return DataLoader(images, common.BATCH, shuffle=True, collate_fn=common.normalise, **common.workers(job))


def ready_tensors(job: Job, num_workers: int | None = None) -> Iterable:
    options = {} if num_workers == 0 else common.workers(job)
    return DataLoader(_random_tensors(job.samples, 3, 224, 224), common.BATCH, shuffle=True, **options)
