"""Time VideoClip and AudioClip beside what people write without them, on one core, and print Markdown tables.

All take the same windows in turn, and the exit status is 1 if their results differ. torchcodec and torchaudio are
installed by `python -m benchmarks.setup_peers torchcodec`.
"""

import argparse
import functools
import importlib.util
import io
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import av
import numpy as np
import soundfile
import torch
from torchvision.transforms import v2

import fastshard
from benchmarks import clip_files, environments
from benchmarks.options import at_least
from fastshard.codecs.clips.audio_readers import open_sound
from fastshard.codecs.clips.video_packets import WrongTimes
from fastshard.codecs.clips.video_reader import readings
from fastshard.codecs.media import AUDIO_EXTENSIONS, VIDEO_EXTENSIONS

FRAMES, STRIDE, SIZE, RATE, SECONDS = 8, 4, 224, 16000, 4
MEAN, STD = [0.45] * 3, [0.225] * 3
AUGMENT = v2.Compose(
    [
        v2.RandomResizedCrop(SIZE),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
)
SAME = {"size": SIZE, "crop": "random_resized", "hflip": 0.5, "mean": MEAN, "std": STD}
LONGEST_GROUP = 250  # frames from one key frame to the next, by default in x264
MOST_DIFFERENCE = 0.1  # of the result's own size; resamplers and colour conversions differ a little
HAS_PEERS = all(map(importlib.util.find_spec, ("torchcodec", "torchaudio")))

# Each takes a window's place, from 0 to 1.
Contenders = dict[str, Callable[[float], torch.Tensor]]


def with_pyav(data: bytes, numbers: list[int]) -> torch.Tensor:
    with av.open(io.BytesIO(data)) as container:
        stream, pictures = container.streams.video[0], []
        stream.codec_context.thread_count = 1
        ticks, origin = 1 / (stream.guessed_rate * stream.time_base), stream.start_time or 0
        converter, ticks, at = av.video.reformatter.VideoReformatter(), float(ticks), -math.inf
        for number in numbers:
            if number - at > LONGEST_GROUP:
                container.seek(origin + round(number * ticks), stream=stream)
                frames = container.decode(stream)
            while at < number:
                at = round(((frame := next(frames)).pts - origin) / ticks)
            pictures.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
    return AUGMENT(torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2))


def with_torchcodec(data: bytes, numbers: list[int]) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder

    return AUGMENT(VideoDecoder(data, seek_mode="approximate", num_ffmpeg_threads=1).get_frames_at(numbers).data)


def video_job(data: bytes, spread: bool) -> tuple[Contenders, Callable[[float], float]]:
    times = next(readings(data, trusts_header=False)).times
    count = len(times) - 1
    clip = fastshard.VideoClip(
        FRAMES, **({"spread": True, "start": "center"} if spread else {"stride": STRIDE}), **SAME
    )

    def numbers(place: float) -> list[int]:
        if spread:
            return [(part * count // FRAMES + (part + 1) * count // FRAMES - 1) // 2 for part in range(FRAMES)]
        return [int(place * (count - (FRAMES - 1) * STRIDE)) + STRIDE * step for step in range(FRAMES)]

    def floor(place: float) -> float:
        with closing(readings(data)) as videos:
            for video in videos:
                with suppress(WrongTimes):
                    return timed(functools.partial(deque, video.frames(numbers(place)), 0))[0]
        raise ValueError("the video is damaged")

    contenders = {
        "VideoClip": lambda place: clip(data, start=None if spread else times[numbers(place)[0]]),
        "PyAV": lambda place: with_pyav(data, numbers(place)),
    }
    if HAS_PEERS:
        contenders["torchcodec"] = lambda place: with_torchcodec(data, numbers(place))
    return contenders, floor


@functools.cache
def resampler(rate: int) -> Callable[[torch.Tensor], torch.Tensor]:
    import torchaudio

    return torchaudio.transforms.Resample(rate, RATE)


def with_soundfile(data: bytes, start: float, seconds: float | None) -> torch.Tensor:
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        if start:
            file.seek(round(start * file.samplerate))
        wave = torch.from_numpy(file.read(seconds * file.samplerate if seconds else -1, "float32"))
    return resampler(file.samplerate)(wave.mean(1) if wave.ndim == 2 else wave)


def audio_job(data: bytes, whole: bool) -> tuple[Contenders, Callable[[float], float]]:
    seconds = None if whole else SECONDS
    clip, spare = fastshard.AudioClip(RATE, seconds), 0 if whole else fastshard.AudioClip.duration(data) - SECONDS

    def start(place: float) -> float:
        return int(place * spare * 50) / 50  # an instant that every usual rate samples

    def floor(place: float) -> float:
        with open_sound(data) as sound:
            first = round(start(place) * sound.rate)
            return timed(lambda: sound.read(first, None if whole else first + SECONDS * sound.rate, False))[0]

    contenders = {"AudioClip": lambda place: clip(data, start=start(place))}
    if HAS_PEERS:
        contenders["soundfile"] = lambda place: with_soundfile(data, start(place), seconds)
    return contenders, floor


def timed(function: Callable[[], object]) -> tuple[float, object]:
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def row(label: str, contenders: Contenders, floor: Callable[[float], float], clips: int) -> tuple[dict[str, str], bool]:
    """The cells of one row, and whether all gave the same clips."""
    seconds, at_floor, agree = dict.fromkeys(contenders, 0.0), 0.0, True
    for contender in contenders.values():
        contender(0)
    for number in range(clips):
        place, results = (number * 0.618034 + 0.3) % 1, []
        for name, contender in contenders.items():
            torch.manual_seed(number)
            spent, result = timed(functools.partial(contender, place))
            seconds[name] += spent
            results.append(result)
        at_floor += floor(place)
        agree &= all(alike(results[0], other) for other in results[1:])
    ours, *theirs = seconds.values()
    cells = {"file": label + ("" if agree else " (results differ)")}
    cells |= {name: f"{clips / spent:,.0f}" for name, spent in seconds.items()}
    cells |= {"speed-up": f"{min(theirs) / ours:.2f}" if theirs else "", "decoding": f"{at_floor / ours:.0%}"}
    return cells, agree


def alike(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    length = min(len(ours), len(theirs))  # resamplers round it differently
    difference = (ours[:length] - theirs[:length]).abs().mean()
    return abs(len(ours) - len(theirs)) <= 1 and bool(difference <= MOST_DIFFERENCE * ours.abs().mean())


TABLES = {
    "window": (f"{FRAMES} frames, stride {STRIDE}", VIDEO_EXTENSIONS, functools.partial(video_job, spread=False), 1),
    "spread": (f"{FRAMES} frames spread over all", VIDEO_EXTENSIONS, functools.partial(video_job, spread=True), 0.2),
    "seconds": (f"{SECONDS} s of sound", AUDIO_EXTENSIONS, functools.partial(audio_job, whole=False), 2),
    "whole": ("The whole sound", AUDIO_EXTENSIONS, functools.partial(audio_job, whole=True), 1),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clips", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="videos and sounds (default: generated ones)")
    add("--only", action="append", choices=TABLES, help="print this table alone; may be repeated")
    add("--clips", type=at_least(1, int), default=30, help="clips of each file, more or fewer by table (default: 30)")
    add("--data", type=Path, default=environments.CACHE, metavar="DIR", help="as for python -m benchmarks")
    args = parser.parse_args()
    peers = environments.folder_of("torchcodec", args.data.expanduser().resolve())
    if not HAS_PEERS and (peers / environments.READY).exists() and Path(sys.prefix) != peers:
        os.execv(peers / "bin/python", [peers / "bin/python", "-m", "benchmarks.clips", *sys.argv[1:]])
    if not HAS_PEERS:
        print("skipped torchcodec and torchaudio; python -m benchmarks.setup_peers installs them", file=sys.stderr)

    torch.set_num_threads(1)
    files, agree = args.files or clip_files.generated(args.data.expanduser() / "clips"), True
    for title, extensions, job, share in (TABLES[name] for name in args.only or TABLES):
        for number, path in enumerate(path for path in files if path.suffix[1:].lower() in extensions):
            cells, same = row(path.name, *job(path.read_bytes()), max(1, round(args.clips * share)))
            if not number:
                print(f"\n{title}: clips for a second of CPU time, and the share of ours that is decoding\n")
                print(f"| {' | '.join(cells)} |\n|---|{'--:|' * (len(cells) - 1)}")
            print(f"| {' | '.join(cells.values())} |", flush=True)
            agree &= same
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
