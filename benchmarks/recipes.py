"""Image programs as public projects write them, with nothing changed but the library that loads.

timm, open_clip, transformers and torchvision's presets run their own code. The other recipes follow the training
scripts of torchvision, MoCo, SimCLR, DINO and diffusers, which cannot be imported.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import datasets, transforms as T, tv_tensors
from torchvision.models import ResNet50_Weights
from torchvision.transforms import functional as TF, v2

from benchmarks import readers
from benchmarks.contenders import Library
from benchmarks.data import CLASSES
from benchmarks.job import Job
from benchmarks.programs import AUGMENT, MEAN, STD, _Columns, _shards, _shuffled_batches, _shuffled_images

RAND_AUGMENT = {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
ERASING = {"re_prob": 0.25, "re_mode": "pixel"}
BUCKETS = [(512, 512), (576, 448), (448, 576), (640, 384), (384, 640)]


def _mapped(lib: Library, job: Job, function: Callable, batch_size: int = 64) -> Iterable:
    return lib.DataLoader(_shuffled_images(lib, job).map(function), batch_size=batch_size, num_workers=job.workers)


# Loose files


@cache
class _Photos(torch.utils.data.Dataset):
    def __init__(self, root: str, transform: Callable) -> None:
        self.paths, self.transform = sorted(map(str, Path(root).glob("*/*.jpg"))), transform
        self.labels = [int(Path(path).parent.name) for path in self.paths]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image), self.labels[index]


def hand_written(lib: Library, job: Job) -> Iterable:
    return _shuffled_batches(lib, job, _Photos(job.corpus, AUGMENT), 64)


@cache
def _folder(root: str, make_transform: Callable) -> datasets.ImageFolder:
    return datasets.ImageFolder(root, make_transform())


def weights(lib: Library, job: Job) -> Iterable:
    return _shuffled_batches(lib, job, _folder(job.corpus, ResNet50_Weights.DEFAULT.transforms), 64)


class _TrainingPreset:
    def __init__(self) -> None:
        geometry = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
        augment = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
        finish = [T.PILToTensor(), T.ConvertImageDtype(torch.float), T.Normalize(MEAN, STD), T.RandomErasing(0.1)]
        self.transforms = T.Compose([*geometry, augment, *finish])

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self.transforms(image)


def reference(lib: Library, job: Job) -> Iterable:
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(alpha=1.0, num_classes=CLASSES)])

    def collate(samples: list) -> tuple:
        images, labels = torch.utils.data.default_collate(samples)
        return *mix(images, labels), labels

    return _shuffled_batches(lib, job, _folder(job.corpus, _TrainingPreset), 64, collate_fn=collate)


# timm and open_clip


def _timm_transform() -> Callable:
    from timm.data import create_transform

    return create_transform(224, **RAND_AUGMENT, **ERASING)


def timm_transform(lib: Library, job: Job) -> Iterable:
    dataset = _shuffled_images(lib, job).to_tuple("jpg", "cls").map_tuple(_timm_transform(), None)
    return lib.DataLoader(dataset, batch_size=64, num_workers=job.workers)


@cache
def _timm_folder(root: str) -> object:
    from timm.data import ImageDataset

    return ImageDataset(root)


def timm_loader(lib: Library, job: Job, fast: bool = False) -> Iterable:
    from timm.data import create_loader

    options = {"num_workers": job.workers, "use_prefetcher": fast, "device": torch.device("cpu")}
    with mock.patch("torch.utils.data.DataLoader", lib.DataLoader):
        loader = create_loader(_timm_folder(job.corpus), (3, 224, 224), 64, **options, **RAND_AUGMENT, **ERASING)
    return loader.loader if fast else loader  # the prefetcher's own work belongs on the GPU


def timm_reader(lib: Library, job: Job, torch_loader: bool = False) -> Iterable:
    readers.stand_in(job.contender)
    dataset = readers.timm_dataset(_shards(job), job.samples, 64, _timm_transform(), train=True)
    loader = torch.utils.data.DataLoader if torch_loader else lib.DataLoader
    return loader(dataset, batch_size=64, num_workers=job.workers)


def clip(lib: Library, job: Job) -> Iterable:
    readers.stand_in(job.contender)
    import open_clip

    def tokenize(label: str) -> torch.Tensor:
        tokens = open_clip.tokenize(f"a blurry photo of the animal of class {label}, taken outdoors")
        tokens[0, 0] = int(label)  # for the check that all contenders deliver the same samples
        return tokens

    transform = open_clip.image_transform(224, is_train=True)
    return _Columns(readers.open_clip_loader(_shards(job), job.samples, 64, job.workers, transform, True, tokenize))


# Several views


class _Sometimes:
    def __init__(self, probability: float, function: Callable) -> None:
        self.probability, self.function = probability, function

    def __call__(self, image: Image.Image) -> Image.Image:
        return self.function(image) if random.random() < self.probability else image


def _blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


def _view(crop: Callable, jitter: tuple[float, ...], *effects: Callable) -> T.Compose:
    colours = [T.RandomApply([T.ColorJitter(*jitter)], p=0.8), T.RandomGrayscale(0.2)]
    return T.Compose([crop, T.RandomHorizontalFlip(), *colours, *effects, T.ToTensor(), T.Normalize(MEAN, STD)])


def _views_of(method: str) -> list[T.Compose]:
    if method == "moco":
        return [_view(T.RandomResizedCrop(224, (0.2, 1)), (0.4, 0.4, 0.4, 0.1), _Sometimes(0.5, _blur))] * 2
    if method == "simclr":
        return [_view(T.RandomResizedCrop(224), (0.8, 0.8, 0.8, 0.2), T.RandomApply([T.GaussianBlur(23)]))] * 2
    bicubic, jitter = T.InterpolationMode.BICUBIC, (0.4, 0.4, 0.2, 0.1)
    large = T.RandomResizedCrop(224, (0.4, 1), interpolation=bicubic)
    small = T.RandomResizedCrop(96, (0.05, 0.4), interpolation=bicubic)
    return [
        _view(large, jitter, _blur),
        _view(large, jitter, _Sometimes(0.1, _blur), _Sometimes(0.2, ImageOps.solarize)),
        *[_view(small, jitter, _Sometimes(0.5, _blur))] * 8,
    ]


def views(lib: Library, job: Job, method: str) -> Iterable:
    transforms = _views_of(method)
    return _mapped(lib, job, lambda sample: (*(view(sample["jpg"]) for view in transforms), sample["cls"]), 32)


# Diffusion models


def diffusers(lib: Library, job: Job, interpolation: str = "bilinear") -> Iterable:
    def transform(sample: dict) -> tuple[torch.Tensor, int]:
        image = TF.resize(sample["jpg"], 512, T.InterpolationMode(interpolation))
        image = TF.crop(image, *T.RandomCrop.get_params(image, (512, 512)))
        return TF.normalize(TF.to_tensor(image), [0.5], [0.5]), sample["cls"]

    return _mapped(lib, job, transform, 16)


def buckets(lib: Library, job: Job) -> Iterable:
    finish = T.Compose([T.ToTensor(), T.Normalize([0.5], [0.5])])

    def fit(sample: dict) -> tuple[torch.Tensor, int]:
        image = sample["jpg"]
        width, height = min(BUCKETS, key=lambda size: abs(size[0] / size[1] - image.width / image.height))
        scale = max(width / image.width, height / image.height)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        return finish(image.crop((left, top, left + width, top + height))), sample["cls"]

    def group(samples: Iterable) -> Iterator:
        waiting: dict[torch.Size, list] = {}
        for sample in samples:
            waiting.setdefault(shape := sample[0].shape, []).append(sample)
            if len(waiting[shape]) == 16:
                yield torch.utils.data.default_collate(waiting.pop(shape))
        yield from map(torch.utils.data.default_collate, waiting.values())

    return lib.DataLoader(_shuffled_images(lib, job).map(fit).compose(group), batch_size=None, num_workers=job.workers)


# Other libraries' transforms


def annotated(lib: Library, job: Job, kind: str) -> Iterable:
    finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *finish])

    def augment(sample: dict) -> tuple:
        width, height = sample["jpg"].size
        if kind == "mask":
            target = tv_tensors.Mask(torch.zeros(height, width, dtype=torch.uint8))
        else:
            corners = [[0.0, 0.0, width / 2, height / 2], [width / 4, height / 4, width, height]]
            target = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width))
        return *transform(sample["jpg"], target), sample["cls"]

    return _mapped(lib, job, augment)


def processor(lib: Library, job: Job) -> Iterable:
    from transformers import CLIPImageProcessor

    process = partial(CLIPImageProcessor(), return_tensors="pt")
    return _mapped(lib, job, lambda sample: (process(sample["jpg"])["pixel_values"][0], sample["cls"]))


# Small images in memory


@cache
def _noise(kind: type, samples: int) -> torch.utils.data.Dataset:
    """One of torchvision's datasets, holding noise in place of what it would download."""
    dataset, labels = kind.__new__(kind), torch.arange(samples) % CLASSES
    datasets.VisionDataset.__init__(dataset)
    if kind is datasets.MNIST:
        dataset.data, dataset.targets = torch.randint(256, (samples, 28, 28), dtype=torch.uint8), labels
    else:
        # As CIFAR10 holds them: planes, seen as rows of pixels.
        planes = np.random.default_rng(0).integers(256, size=(samples, 3, 32, 32), dtype=np.uint8)
        dataset.data, dataset.targets = planes.transpose(0, 2, 3, 1), labels.tolist()
    return dataset


def cifar(lib: Library, job: Job) -> Iterable:
    dataset, moves = _noise(datasets.CIFAR10, job.samples), [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
    dataset.transform = T.Compose([*moves, T.ToTensor(), T.Normalize(MEAN, STD)])
    return _shuffled_batches(lib, job, dataset, 128)


def mnist(lib: Library, job: Job) -> Iterable:
    dataset = _noise(datasets.MNIST, job.samples)
    dataset.transform = T.Compose([T.ToTensor(), T.Normalize((0.1307,), (0.3081,))])
    return _shuffled_batches(lib, job, dataset, 128)
