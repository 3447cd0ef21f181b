"""The in-memory datasets of the loader workloads, written as a user would write them."""

from collections.abc import Iterator, Sequence

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from benchmarks.data import CLASSES

Sample = tuple[torch.Tensor, int]


class Repeated(Dataset):
    """Labelled samples that cost nothing to make, so that the loader is all that is timed."""

    def __init__(self, tensors: Sequence[torch.Tensor], length: int) -> None:
        self.tensors = list(tensors)
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        return self.tensors[index % len(self.tensors)], index % CLASSES


class Streamed(IterableDataset):
    """A dataset's samples, dealt among the workers."""

    def __init__(self, dataset: Repeated) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Sample]:
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for index in range(first, len(self.dataset), step):
            yield self.dataset[index]


def pad(samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Collate token sequences into ids, an attention mask and labels."""
    sequences, labels = zip(*samples)
    ids = torch.nn.utils.rnn.pad_sequence(list(sequences), batch_first=True)
    return ids, ids != 0, torch.tensor(labels)
