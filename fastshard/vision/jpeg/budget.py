"""Gives stored seek points as much time as finding them anew would take, so that a slow disk cannot slow training."""

from __future__ import annotations

import resource
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class SurveyTime:
    """What finding points takes in this process. It is on the budgets' clock, so that the machine's load cancels."""

    LONGEST = 0.1  # seconds; the rest of a longer survey is a stall

    def __init__(self) -> None:
        self._seconds, self._size = 0.005, 4e6  # a guess, which the first few hundred photos outweigh

    def measure(self, size: int, call: Callable[..., T], *arguments: object) -> T:
        start = perf_counter()
        result = call(*arguments)
        self._seconds += min(perf_counter() - start, self.LONGEST)
        self._size += size
        return result

    def of(self, size: int) -> float:
        return size * self._seconds / self._size


class Budget:
    """The time that one kind of call to the disk has left. A debt pauses such calls."""

    FIRST = 0.1  # seconds, for cold files
    MOST = 2.0  # seconds that can be saved up, or owed
    PAUSE = 50  # times the debt, which keeps a slow disk's excess to a fiftieth of the time

    def __init__(self) -> None:
        self._seconds, self._longest, self._paused_until = self.FIRST, 0.0, 0.0

    def is_open(self) -> bool:
        return perf_counter() >= self._paused_until

    def spend(self, allowance: float, call: Callable[..., T], *arguments: object) -> T:
        before, start = resource.getrusage(_THIS_THREAD), perf_counter()
        result = call(*arguments)
        end, after = perf_counter(), resource.getrusage(_THIS_THREAD)
        # A call that lost the processor, but never waited for anything, says nothing about the disk.
        if after.ru_nivcsw == before.ru_nivcsw or after.ru_nvcsw != before.ru_nvcsw:
            # Nor does a single stall, so of all calls the longest is left out.
            charge, self._longest = sorted((end - start, self._longest))
            self._seconds = min(self._seconds + allowance - charge, self.MOST)
            if self._seconds < 0:
                self._seconds, self._paused_until = 0.0, end + self.PAUSE * min(-self._seconds, self.MOST)
        return result
