"""Gets a photo's seek points from the cheapest place, and opens a rectangle with them."""

from __future__ import annotations

import functools
import time
from typing import TYPE_CHECKING

from fastshard.vision.builds import load_build
from fastshard.vision.jpeg import cache, shelf
from fastshard.vision.jpeg._scan import RowReader, Scan
from fastshard.vision.jpeg.records import LEAST_PHOTO_SIZE, key_of

load = functools.partial(load_build, "fastshard.vision.jpeg")

if TYPE_CHECKING:
    from fastshard.vision.jpeg import _region as region, _survey as survey
else:
    region, survey = load("region"), load("survey")


class Budget:
    """The time that stored points may still cost. On a slow disk or a network's, finding them anew is quicker."""

    MOST = 0.1  # seconds
    PER_BYTE = 0.3e-9  # of each photo: about a quarter of what finding its points takes

    def __init__(self) -> None:
        self.seconds = self.MOST

    def allows(self, size: int) -> bool:
        self.seconds = min(self.seconds + size * self.PER_BYTE, self.MOST)
        return self.seconds > 0

    def charge(self, start: float) -> None:
        self.seconds -= time.perf_counter() - start


budget = Budget()


def points_for(photo: bytes | bytearray | memoryview, scan: Scan) -> bytes | None:
    """None if the scan is flawed."""
    if len(photo) < LEAST_PHOTO_SIZE or not budget.allows(len(photo)):
        return survey.find_points(scan)
    key, start = key_of(photo), time.perf_counter()
    points = shelf.load(key, scan.points_size) or cache.load(key, scan.points_size)
    budget.charge(start)
    if points is None and (points := survey.find_points(scan)) is not None:
        start = time.perf_counter()
        cache.store(key, points)
        budget.charge(start)
    return points


def open_region(
    photo: bytes | bytearray | memoryview, scan: Scan, top: int, bottom: int, left: int, right: int
) -> RowReader | None:
    points = points_for(photo, scan)
    return None if points is None else region.Region(scan, points, top, bottom, left, right)
