"""What each job's loader must deliver, whoever wrote it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

WEIGHTS = {"manual": 0.5, "code": 0.3, "headers": 0.2}  # of documents
BLOCK, BLOCKS = 2048, 8  # a batch of tokens
RATE, SECONDS = 16_000, 200  # a batch of sound, with its padding
BUFFER = 1000  # samples in a shuffle


@dataclass(frozen=True)
class Job:
    """One timing. `program` names a function that each contender's module may have, from a job to its batches."""

    program: str
    corpus: str
    workers: int
    seconds: float
    scratch: str = ""

    @property
    def folder(self) -> Path:
        return Path(self.corpus)

    def shards(self, name: str) -> list[str]:
        return sorted(map(str, (self.folder / name).glob("*.tar")))

    def kept(self) -> list[str]:
        """The keys of the subset."""
        return (self.folder / "kept.txt").read_text().split()

    def tokenizer(self) -> tuple[Callable[[list[str]], list[list[int]]], int]:
        """The quickest call of the `tokenizers` library, and the separator."""
        from tokenizers import Tokenizer

        model = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        return lambda texts: [each.ids for each in model.encode_batch_fast(texts)], model.token_to_id("<|endoftext|>")


def amounts(program: str, batch: object) -> tuple[float, float]:
    """The tokens, seconds or images in a batch, without and with padding."""
    if program == "speech":
        return int(batch[1].sum()) / RATE, batch[0].numel() / RATE
    return (len(batch[0]) if program == "captions" else batch.numel(),) * 2


def check(job: Job, batch: object) -> None:
    """Raise unless this is a batch of the job's."""
    if job.program == "speech":
        audio, lengths, texts = batch
        # Lhotse may pass its budget by a clip.
        fits = audio.shape == (len(texts), lengths.max()) and audio.numel() <= 1.15 * SECONDS * RATE
        good = fits and audio.dtype == torch.float32 and audio.any() and isinstance(texts[0], str)
    elif job.program == "captions":
        images, captions = batch
        chosen = {caption.split()[-1] for caption in captions} <= set(job.kept())
        good = chosen and images.shape == (len(captions), 3, 224, 224) and images.dtype == torch.float32
    else:
        good = batch.shape == (BLOCKS, BLOCK) and batch.dtype == torch.int64 and len(batch.unique()) > 100
    if not good:
        raise ValueError(f"this is no batch of {job.program}: {batch}")
