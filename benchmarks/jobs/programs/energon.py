"""Megatron-Energon on the same shards, once it has indexed them. Its hooks hold the quickest code that we know."""

import io
import json
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from megatron import energon
from megatron.energon import CaptioningSample, TextSample, stateless
from megatron.energon.epathlib import EPath
from torch.nn.utils.rnn import pad_sequence

from benchmarks.data import read_shards
from benchmarks.jobs.job import BLOCK, BLOCKS, BUFFER, RATE, SECONDS, WEIGHTS, Job
from benchmarks.peers import common

# Samples that are packed at a time. Each block carries the keys of all, so with 500 documents it is four times slower.
DOCUMENTS, CLIPS = 100, 500


class Blocks(energon.TaskEncoder):
    decoder = None

    def __init__(self, arrays: Callable[[list[bytes]], list[np.ndarray]]) -> None:
        super().__init__()
        self.arrays = arrays

    def select_samples_to_pack(self, samples: list) -> list[list]:
        return [samples]

    @stateless
    def pack_selected_samples(self, samples: list) -> Iterator[dict]:
        joined = np.concatenate(self.arrays([sample.text for sample in samples]), dtype=np.int64)
        for block in joined[: len(joined) // BLOCK * BLOCK].reshape(-1, BLOCK):
            yield _item(block)

    @stateless
    def batch(self, samples: list[dict]) -> dict:
        return _item(torch.from_numpy(np.stack([sample["value"] for sample in samples])))


class Speech(energon.TaskEncoder):
    decoder = None

    @stateless
    def encode_sample(self, sample: CaptioningSample) -> dict:
        wave, rate = soundfile.read(io.BytesIO(sample.image), dtype="float32")
        wave = wave if rate == RATE else soxr.resample(wave, rate, RATE)
        return _item((torch.from_numpy(wave), sample.caption.decode()))

    @stateless(restore_seeds=True)
    def select_samples_to_pack(self, samples: list[dict]) -> list[list]:
        batches: list[list] = [[]]
        for sample in sorted(samples, key=lambda sample: len(sample["value"][0])):
            if (len(batches[-1]) + 1) * len(sample["value"][0]) > SECONDS * RATE:
                batches.append([])
            batches[-1].append(sample)
        return random.sample(batches, len(batches))

    @stateless
    def pack_selected_samples(self, samples: list[dict]) -> dict:
        waves, texts = zip(*(sample["value"] for sample in samples))
        return _item((pad_sequence(waves, batch_first=True), torch.tensor(list(map(len, waves))), texts))


class Captions(energon.TaskEncoder):
    decoder = None

    @stateless
    def encode_sample(self, sample: CaptioningSample) -> dict:
        return _item((common.augment(sample.image), sample.caption.decode()))

    @stateless
    def batch(self, samples: list[dict]) -> dict:
        images, captions = zip(*(sample["value"] for sample in samples))
        return _item((common.normalise([(image, 0) for image in images])[0], captions))


def language(job: Job) -> Iterable:
    tokenize, separator = job.tokenizer()
    encoder = Blocks(lambda texts: [np.array([*ids, separator]) for ids in tokenize(list(map(bytes.decode, texts)))])
    return _loader(job, _blend(job, "txt"), encoder, BLOCKS, DOCUMENTS)


def tokens(job: Job) -> Iterable:
    encoder = Blocks(lambda files: [np.load(io.BytesIO(file)) for file in files])
    return _loader(job, _blend(job, "npy"), encoder, BLOCKS, DOCUMENTS)


def speech(job: Job) -> Iterable:
    def write(folder: Path) -> None:
        _index(job, folder, "speech", CaptioningSample, image="flac", caption="txt")

    return _loader(job, common.converted(job, "energon", write) / "speech", Speech(), None, CLIPS)


def captions(job: Job) -> Iterable:
    def write(folder: Path) -> None:
        _index(job, folder, "images", TextSample, text="jpg")
        _index(job, folder, "captions", TextSample, text="txt")
        split, kept = folder / "images/.nv-meta/split.json", set(job.kept())
        shards = [Path(shard).name for shard in job.shards("images")]
        keys = [sample["__key__"] for sample in read_shards(job.folder / "captions")]
        dropped = [
            f"{shard}/{key}"
            for shard, part in zip(shards, np.array_split(keys, len(shards)))
            for key in part
            if key not in kept
        ]
        split.write_text(json.dumps({"split_parts": {"train": shards}, "exclude": dropped}))
        parts = [{"path": "images", "split_config": split.name}, {"path": "captions"}]
        _metadataset(folder, {"join": parts, "joiner": {"__module__": __name__, "__function__": "pair"}})

    path = common.converted(job, "energon", write) / "all.yaml"
    if not path.with_suffix(".prepared").exists():  # the join's index holds the final paths
        energon.prepare_metadataset(EPath(path))
        path.with_suffix(".prepared").touch()
    return _loader(job, path, Captions(), 64, None)


def pair(image: TextSample, caption: TextSample) -> CaptioningSample:
    return CaptioningSample.derive_from(image, image=image.text, caption=caption.text)


def _item(value: object) -> dict:
    return {"value": value, "__restore_key__": ()}


def _loader(job: Job, path: Path, encoder: energon.TaskEncoder, batch_size: int | None, packed: int | None) -> Iterable:
    dataset = energon.get_train_dataset(
        path,
        worker_config=energon.WorkerConfig.default_worker_config(job.workers),
        batch_size=batch_size,
        packing_buffer_size=packed,
        shuffle_buffer_size=BUFFER,
        max_samples_per_sequence=100,
        task_encoder=encoder,
    )
    # By default it collects garbage every ten batches, which takes longer than making them.
    return (batch["value"] for batch in energon.get_savable_loader(dataset, gc_collect_every_n_steps=0))


def _blend(job: Job, field: str) -> Path:
    def write(folder: Path) -> None:
        for name in WEIGHTS:
            _index(job, folder, name, TextSample, text=field)
        _metadataset(folder, {"blend": [{"path": name, "weight": weight} for name, weight in WEIGHTS.items()]})

    return common.converted(job, "energon", write) / "all.yaml"


def _index(job: Job, folder: Path, name: str, kind: type, **fields: str) -> None:
    """What `energon prepare` does, on links to the shards."""
    (folder / name).mkdir()
    shards = [Path(shard) for shard in job.shards(name)]
    for shard in shards:
        (folder / name / shard.name).hardlink_to(shard)
    names = [shard.name for shard in shards]
    energon.BaseWebdatasetFactory.prepare_dataset(folder / name, names, split_parts_ratio=[("train", 1)], workers=2)
    sample_type = {"__module__": "megatron.energon", "__class__": kind.__name__}
    (folder / name / ".nv-meta/dataset.yaml").write_text(json.dumps({"sample_type": sample_type, "field_map": fields}))


def _metadataset(folder: Path, train: dict) -> None:
    kind = {"__module__": "megatron.energon", "__class__": "MetadatasetV2"}
    (folder / "all.yaml").write_text(json.dumps({**kind, "splits": {"train": train}}))
