"""Gets a photo's seek points from the cheapest place, and opens a rectangle with them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from fastshard.vision.builds import load_build
from fastshard.vision.jpeg import cache, shelf
from fastshard.vision.jpeg._scan import RowReader, Scan
from fastshard.vision.jpeg.budget import Budget, SurveyTime
from fastshard.vision.jpeg.records import key_if_stored

load = functools.partial(load_build, "fastshard.vision.jpeg")

if TYPE_CHECKING:
    from fastshard.vision.jpeg import _region as region, _survey as survey
else:
    region, survey = load("region"), load("survey")


STORE_SURVEYS = 2  # what storing points may take, since they pay back in each later epoch


class Finder:
    """Asks the files beside the shards, then the cache, and then surveys. Each may be on a disk of its own speed."""

    def __init__(self) -> None:
        self._survey_time = SurveyTime()
        self._shelf, self._loads, self._stores = Budget(), Budget(), Budget()

    def points_for(self, photo: bytes | bytearray | memoryview, scan: Scan) -> bytes | None:
        """None if the scan is flawed."""
        if (key := key_if_stored(photo)) is None:
            return survey.find_points(scan)
        allowance, size = self._survey_time.of(len(photo)), scan.points_size
        if self._shelf.is_open() and (points := self._shelf.spend(allowance, shelf.load, key, size)):
            return points
        if (asks_cache := self._loads.is_open()) and (points := self._loads.spend(allowance, cache.load, key, size)):
            return points
        points = self._survey_time.measure(len(photo), survey.find_points, scan)
        if points is not None and asks_cache and self._stores.is_open():
            self._stores.spend(STORE_SURVEYS * allowance, cache.store, key, points)
        return points


points_for = Finder().points_for


def open_region(
    photo: bytes | bytearray | memoryview, scan: Scan, top: int, bottom: int, left: int, right: int
) -> RowReader | None:
    points = points_for(photo, scan)
    return None if points is None else region.Region(scan, points, top, bottom, left, right)
