"""albumentations on images that OpenCV decodes, under torch's DataLoader."""

from collections.abc import Iterable

import albumentations as A
import cv2
import torch
from torch.utils.data import DataLoader

from benchmarks.job import Job
from benchmarks.peers import common
from benchmarks.programs import MEAN, STD

cv2.setNumThreads(0)
SIZE = (common.SIDE, common.SIDE)


def recipe(job: Job, name: str, method: str = "") -> Iterable:
    steps, views = (_moco(), 2) if name == "views" else (_rand_augment(), 1)
    transform = A.Compose([*steps, A.HorizontalFlip(), A.Normalize(MEAN, STD), A.ToTensorV2()])
    return DataLoader(_Views(job.corpus, transform, views), common.BATCH, shuffle=True, **common.workers(job))


def _moco() -> list:
    return [
        A.RandomResizedCrop(SIZE, scale=(0.2, 1.0)),
        A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
        A.ToGray(p=0.2),
        A.GaussianBlur(blur_limit=0, sigma_limit=(0.1, 2.0)),
    ]


def _rand_augment() -> list:
    """timm's fifteen steps at magnitude 9, of which two are drawn and each is applied half the time."""

    def warp(**amounts: object) -> A.Affine:
        return A.Affine(**amounts, interpolation=cv2.INTER_CUBIC, fill=128)

    steps = [
        A.AutoContrast(),
        A.Equalize(),
        A.InvertImg(),
        A.Posterize((1, 1)),
        A.Solarize((0.1, 0.1)),
        A.Solarize((0.5, 0.5)),
        A.ColorJitter(0, 0, 0.8, 0),
        A.RandomBrightnessContrast(0, 0.8),
        A.RandomBrightnessContrast(0.8, 0),
        A.Sharpen(),
        warp(rotate=(-27, 27)),
        warp(shear={"x": (-15, 15), "y": 0}),
        warp(shear={"x": 0, "y": (-15, 15)}),
        warp(translate_percent={"x": (-0.4, 0.4), "y": 0}),
        warp(translate_percent={"x": 0, "y": (-0.4, 0.4)}),
    ]
    return [
        A.RandomResizedCrop(SIZE, interpolation=cv2.INTER_CUBIC),
        A.OneOf(steps, p=0.5),
        A.OneOf(steps, p=0.5),
        A.Erasing(fill="random", p=0.25),
    ]


class _Views(torch.utils.data.Dataset):
    def __init__(self, root: str, transform: A.Compose, views: int) -> None:
        self.files, self.transform, self.views = common.LooseFiles(root).files, transform, views

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple:
        path, label = self.files[index]
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        return *(self.transform(image=image)["image"] for _ in range(self.views)), label
