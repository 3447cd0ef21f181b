"""`python -m benchmarks.seek_points DIR`: for how many photos long epochs have to find the seek points anew."""

import argparse
import io
import os
import tempfile
import time
from pathlib import Path

import PIL.Image
import torch

import fastshard
from fastshard.vision._jpeg import open_jpeg
from fastshard.vision.jpeg import seeking
from fastshard.vision.jpeg._scan import Scan
from fastshard.vision.jpeg.records import key_if_stored


class Photos(torch.utils.data.Dataset):
    """Distinct photos from memory, each with the number of surveys that it took."""

    def __init__(self, photos: list[bytes], count: int) -> None:
        self._photos, self._count = photos, count
        self._transform = fastshard.ImageTransform(224, crop="random_resized", dtype=torch.uint8)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        photo, before = self._photos[index % len(self._photos)], surveys
        commented = photo[:2] + b"\xff\xfe\0\x0c%010d" % index + photo[2:]
        return self._transform(PIL.Image.open(io.BytesIO(commented)).convert("RGB")), surveys - before


def counted(scan: Scan) -> bytes | None:
    global surveys
    surveys += 1
    return find_points(scan)


surveys, find_points = 0, seeking.survey.find_points
seeking.survey.find_points = counted


def has_points(photo: bytes) -> bool:
    return bool(key_if_stored(photo) and (source := open_jpeg(photo, None)) and source.scan())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEGs")
    parser.add_argument("--photos", type=int, default=30_000, help="for each worker")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--cache", help="a folder on the disk to try (default: TMPDIR)")
    args = parser.parse_args()
    files = [path.read_bytes() for path in sorted(args.images.rglob("*.[jJ][pP]*[gG]"))[:1000]]
    dataset = Photos(list(filter(has_points, files)), args.photos * max(args.workers, 1))
    with tempfile.TemporaryDirectory(dir=args.cache) as folder:
        os.environ["XDG_CACHE_HOME"] = os.path.abspath(folder)
        for epoch in 1, 2:
            start = time.perf_counter()
            loader = fastshard.DataLoader(dataset, 64, shuffle=True, num_workers=args.workers)
            share = sum(int(counts.sum()) for _, counts in loader) / len(dataset)
            rate = len(dataset) / (time.perf_counter() - start)
            print(f"epoch {epoch}: {share:.2%} of {len(dataset):,} photos surveyed, {rate:,.0f} a second")
