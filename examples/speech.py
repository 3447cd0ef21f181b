"""Trains a tiny recogniser with CTC, on batches that hold at most 12 seconds of sound, padding included.

    torchrun --nproc-per-node 2 examples/speech.py FOLDER --die-at 11
    torchrun --nproc-per-node 2 examples/speech.py FOLDER

The second run ends with the same weights as an unbroken one. It needs the `media` extra.
"""

import io
from pathlib import Path

import numpy as np
import soundfile
import torch
from resume import fit, options, set_up
from torch import nn

import fastshard

RATE, SECONDS = 16_000, 12
FRAME = 400  # samples
LETTERS = "-abcdefg"  # the first is CTC's blank


def write_utterances(folder: Path) -> None:
    """Says each letter as a tone of a tenth of a second, at the mixed sample rates of real corpora."""
    rng = np.random.default_rng(0)
    with fastshard.ShardWriter(f"{folder}/speech-%03d.tar", maxcount=50, verbose=0) as writer:
        for index in range(240):
            letters, rate = rng.integers(1, len(LETTERS), rng.integers(3, 30)), rng.choice([16_000, 22_050])
            pitch = np.repeat(200 * letters, rate // 10)
            soundfile.write(flac := io.BytesIO(), np.sin(2 * np.pi * pitch.cumsum() / rate) / 2, rate, format="FLAC")
            writer.write(
                {"__key__": f"{index:06d}", "flac": flac.getvalue(), "txt": "".join(LETTERS[i] for i in letters)}
            )


def spell(text: str) -> torch.Tensor:
    return torch.tensor([LETTERS.index(letter) for letter in text])


def loss(model: nn.Module, batch: tuple) -> torch.Tensor:
    audio, audio_lengths, letters, letter_lengths = batch  # each padded field is followed by its lengths
    scores = model(audio[:, None]).permute(2, 0, 1).log_softmax(2)
    return nn.functional.ctc_loss(scores, letters, audio_lengths // FRAME, letter_lengths)


def main(folder: Path, die_at: int | None) -> None:
    set_up(folder, write_utterances)
    dataset = (
        fastshard.WebDataset(folder, shardshuffle=True, seed=0)
        .shuffle(1000)
        .decode(fastshard.AudioClip(RATE))
        .to_tuple("flac", "txt")
        .map_tuple(None, spell)
        .budgeted(SECONDS, size=lambda sample: len(sample[0]) / RATE)
    )
    loader = fastshard.DataLoader(dataset, batch_size=None, num_workers=1)
    model = nn.Sequential(nn.Conv1d(1, 32, FRAME, stride=FRAME), nn.ReLU(), nn.Conv1d(32, len(LETTERS), 3, padding=1))
    fit(model, loss, loader, folder, die_at)


if __name__ == "__main__":
    main(**vars(options(__doc__).parse_args()))
