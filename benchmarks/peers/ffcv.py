"""FFCV on its own file, which holds the JPEG bytes unchanged."""

import io
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import numpy as np
from ffcv import transforms
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.fields.rgb_image import IMAGE_MODES
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter
from PIL import Image

from benchmarks.data import read_shards
from benchmarks.job import Job
from benchmarks.peers import common
from benchmarks.programs import MEAN, STD


@cache  # each loader compiles its stages in its first epoch
def training(job: Job) -> Iterable:
    def write(folder: Path) -> None:
        samples = [(sample["jpg"], int(sample["cls"])) for sample in read_shards(Path(job.corpus))]
        images = RGBImageField()
        images.encode = _store  # its own would encode the pixels again
        fields = {"image": images, "label": IntField()}
        DatasetWriter(str(folder / "train.beton"), fields, num_workers=1).from_indexed_dataset(samples)

    pipelines = {
        "image": [
            decoders.RandomResizedCropRGBImageDecoder((common.SIDE,) * 2, common.AREAS, common.ASPECTS),
            transforms.RandomHorizontalFlip(),
            transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32),
            transforms.ToTensor(),
            transforms.ToTorchImage(),
        ],
        "label": [decoders.IntDecoder(), transforms.ToTensor(), transforms.Squeeze(1)],
    }
    path = str(common.converted(job, "ffcv", write) / "train.beton")
    loader = Loader(
        path, common.BATCH, common.threads(job), order=OrderOption.RANDOM, pipelines=pipelines, drop_last=False
    )
    # An epoch of one batch is enough to compile.
    everything = loader.indices
    loader.indices = loader.traversal_order.indices = everything[: common.BATCH]
    deque(loader, maxlen=0)
    loader.indices = loader.traversal_order.indices = everything
    return loader


def _store(destination: np.ndarray, jpeg: bytes, malloc: Callable) -> None:
    destination["width"], destination["height"] = Image.open(io.BytesIO(jpeg)).size
    destination["mode"] = IMAGE_MODES["jpg"]
    destination["data_ptr"], storage = malloc(len(jpeg))
    storage[:] = np.frombuffer(jpeg, np.uint8)
