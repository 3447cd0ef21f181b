"""Lhotse with its dynamic buckets, on loose files and a manifest of their durations."""

from collections.abc import Iterable
from pathlib import Path

from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.collation import collate_audio
from torch.utils.data import DataLoader

from benchmarks.data import read_shards
from benchmarks.jobs.job import RATE, SECONDS, Job
from benchmarks.peers import common


class Batches:
    def __getitem__(self, cuts: CutSet) -> tuple:
        return *collate_audio(cuts), [cut.supervisions[0].text for cut in cuts]


def speech(job: Job) -> Iterable:
    def write(folder: Path) -> None:
        with CutSet.open_writer(folder / "cuts.jsonl") as manifest:
            for sample in read_shards(job.folder / "speech"):
                (path := folder / f"{sample['__key__']}.flac").write_bytes(sample["flac"])
                cut = Recording.from_file(path, relative_path_depth=1).to_cut()
                text = sample["txt"].decode()
                cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=text)]
                manifest.write(cut)

    folder = common.converted(job, "lhotse", write)
    cuts = CutSet.from_file(folder / "cuts.jsonl").with_recording_path_prefix(folder).resample(RATE).to_eager()
    sampler = DynamicBucketingSampler(cuts.repeat(), max_duration=SECONDS, num_buckets=30, shuffle=True)
    return DataLoader(Batches(), None, sampler=sampler, **common.workers(job))
