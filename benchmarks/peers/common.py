"""What the peers share: above all the training transform, tuned by hand for those that bring none."""

import math
import os
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import torch
from torch.utils.data import get_worker_info
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms.v2 import functional as F

from benchmarks.job import Job
from benchmarks.programs import MEAN, STD

SIDE, BATCH, TEXT_BATCH, BUFFER = 224, 64, 256, 1000
AREAS, ASPECTS = (0.08, 1.0), (3 / 4, 4 / 3)
GAIN = 1 / (255 * torch.tensor(STD)[:, None, None])
OFFSET = -255 * torch.tensor(MEAN)[:, None, None] * GAIN


class Epochs:
    """An iterable that calls `epoch` for each pass."""

    def __init__(self, epoch: Callable[[], Iterable]) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator:
        return iter(self.epoch())


def workers(job: Job) -> dict:
    """The arguments for loaders that descend from torch's."""
    return {"num_workers": job.workers, "persistent_workers": job.workers > 0}


def threads(job: Job) -> int:
    return max(job.workers, 1)


def converted(job: Job, suffix: str, write: Callable[[Path], None]) -> Path:
    """Return a folder beside the corpus, which `write` fills the first time."""
    folder = Path(f"{job.corpus}.{suffix}")
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=job.scratch))
        write(draft)
        draft.rename(folder)
        os.sync()
    return folder


def draw_crop(height: int, width: int) -> tuple[int, int, int, int]:
    """RandomResizedCrop's top, left, height and width, without the cost of drawing them through tensors."""
    for _ in range(10):
        area, aspect = height * width * random.uniform(*AREAS), math.exp(random.uniform(*map(math.log, ASPECTS)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns
    rows, columns = min(height, round(width / ASPECTS[0])), min(width, round(height * ASPECTS[1]))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def augment(jpeg: torch.Tensor | bytes) -> torch.Tensor:
    """Decode, crop, resize and flip with torchvision, in uint8, where its resize is vectorised."""
    if not isinstance(jpeg, torch.Tensor):
        jpeg = torch.frombuffer(jpeg, dtype=torch.uint8)
    image = decode_jpeg(jpeg, ImageReadMode.RGB)
    image = F.resized_crop_image(image, *draw_crop(*image.shape[1:]), [SIDE, SIDE], antialias=True)
    return image.flip(-1) if random.random() < 0.5 else image


def normalise(samples: Sequence[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Collate uint8 images into float32, each while it is in cache. A worker writes straight to shared memory."""
    images, labels = zip(*samples)
    batch = torch.empty(len(images), 3, SIDE, SIDE)
    if get_worker_info():
        batch.set_(torch.UntypedStorage._new_shared(batch.nbytes), 0, batch.shape)
    for row, image in zip(batch, images):
        row.copy_(image).mul_(GAIN).add_(OFFSET)
    return batch, torch.tensor(labels)


def columns(samples: Sequence[tuple[str, int]]) -> tuple[tuple[str, ...], torch.Tensor]:
    texts, labels = zip(*samples)
    return texts, torch.tensor(labels)


@cache
class LooseFiles(torch.utils.data.Dataset):
    """The augmented images of a folder per class."""

    def __init__(self, root: str) -> None:
        self.files = [(str(file), int(file.parent.name)) for file in sorted(Path(root).glob("*/*.jpg"))]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.files[index]
        return augment(read_file(path)), label


def shuffled_indices(length: int) -> Iterable[list[int]]:
    return torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(length)), BATCH, drop_last=False)
