"""Stored points are used whenever they are quicker than a survey. The clock, the scheduler and the disks are models."""

import collections
import random
from types import SimpleNamespace

import pytest

from fastshard.vision.jpeg import budget, seeking

PHOTO, SCAN = bytes(33_000), SimpleNamespace(points_size=6)
PHOTOS = 10_000
SURVEY, REST = 100e-6, 300e-6  # seconds of work for a photo
QUICK = 30e-6


class Machine:
    def __init__(self, monkeypatch):
        self.now, self.preemptions, self.waits = 0.0, 0, 0
        self.load, self.random = 1, random.Random(0)
        self.latency = collections.defaultdict(float)  # by kind of call
        self.holds, self.calls = None, collections.Counter()
        monkeypatch.setattr(budget, "perf_counter", lambda: self.now)
        monkeypatch.setattr(budget, "resource", self)
        monkeypatch.setattr(seeking, "survey", SimpleNamespace(find_points=lambda _: self.call("survey", SURVEY)))
        monkeypatch.setattr(seeking.shelf, "load", lambda *_: self.call("shelf", QUICK / 3))
        monkeypatch.setattr(seeking.cache, "load", lambda *_: self.call("cache", QUICK))
        monkeypatch.setattr(seeking.cache, "store", lambda *_: self.call("store", 2 * QUICK))
        self.finder = seeking.Finder()

    def getrusage(self, who):
        return SimpleNamespace(ru_nivcsw=self.preemptions, ru_nvcsw=self.waits)

    def call(self, kind, work):
        """After each 3 ms of work on average, the other processes take their turns."""
        preempted = self.load > 1 and self.random.random() < work / 0.003
        self.calls[kind] += 1
        self.preemptions += preempted
        self.waits += self.latency[kind] > 0
        self.now += work + self.latency[kind] + preempted * 0.003 * (self.load - 1)
        return b"points" if kind in ("survey", self.holds) else None

    def epoch(self, photos=PHOTOS):
        """Returns the seconds that it took."""
        self.calls.clear()
        start = self.now
        for _ in range(photos):
            assert self.finder.points_for(PHOTO, SCAN) == b"points"
            self.call("rest", REST)
        return self.now - start


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.mark.parametrize("load", [1, 50])
def test_a_local_cache_serves_long_epochs_under_any_load(machine, load):
    machine.load = load
    machine.epoch()
    assert machine.calls["store"] == PHOTOS
    machine.holds, machine.finder = "cache", seeking.Finder()  # a new worker, which has timed no survey
    machine.epoch()
    assert machine.calls["survey"] == 0


@pytest.mark.parametrize("holds", [None, "cache"])
@pytest.mark.parametrize("latency", [0.001, 0.02])
def test_a_slow_cache_takes_a_small_share_of_the_time(machine, holds, latency):
    machine.holds = holds
    machine.latency.update(cache=latency, store=latency)
    machine.epoch(1000)
    assert machine.epoch() < 1.05 * PHOTOS * (SURVEY + REST + QUICK / 3)


def test_a_slow_cache_does_not_stop_the_files_beside_the_shards(machine):
    machine.latency["cache"] = 1.0
    machine.epoch(100)
    assert machine.calls["cache"] == 2
    machine.holds = "shelf"
    machine.epoch(100)
    assert machine.calls["survey"] == 0


def test_slow_stores_do_not_stop_loads(machine):
    machine.latency["store"] = 1.0
    machine.epoch(100)
    assert (machine.calls["cache"], machine.calls["store"]) == (100, 2)


def test_one_stall_is_forgiven_and_any_outage_is_soon_forgotten(machine):
    def surveys_after(stalls, rest):
        machine.latency["cache"] = 3600.0
        machine.epoch(stalls)
        machine.latency["cache"] = 0.0
        machine.now += rest
        machine.epoch(100)
        return machine.calls["survey"]

    machine.holds = "cache"
    assert surveys_after(1, rest=0) == 0
    assert surveys_after(1, rest=0) == 100
    assert surveys_after(0, rest=100) == 0
