"""torchdata's nodes, with a whole batch as each thread's task."""

from collections.abc import Callable, Iterable, Sequence

from torch.utils.data import default_collate
from torchdata import nodes

from benchmarks.job import Job
from benchmarks.peers import common
from benchmarks.programs import _random_tensors


def training(job: Job) -> Iterable:
    return _loader(job, common.LooseFiles(job.corpus), common.normalise)


def ready_tensors(job: Job, num_workers: int | None = None) -> Iterable:
    """Threads are no worker processes, so it keeps them under `num_workers=0`."""
    return _loader(job, _random_tensors(job.samples, 3, 224, 224), default_collate)


def _loader(job: Job, dataset: Sequence, collate: Callable) -> Iterable:
    def fetch(indices: list[int]) -> object:
        return collate([dataset[index] for index in indices])

    source = nodes.SamplerWrapper(common.shuffled_indices(len(dataset)))
    return nodes.Loader(nodes.ParallelMapper(source, fetch, job.workers, in_order=False, method="thread"))
