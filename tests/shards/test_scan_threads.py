"""Scans that are started ahead of need, inside and outside threads."""

import threading

import pytest

from fastshard.shards import threads


def test_cheap_calls_leave_the_threads_and_slow_ones_return_to_them(monkeypatch):
    scans, here = threads.Scans(), threading.current_thread()
    monkeypatch.setattr(threads, "QUICK_SECONDS", 60)
    assert scans.start(threading.current_thread)() is not here
    quick, slow, slow_again, later = (scans.start(threading.current_thread) for _ in range(4))
    assert quick() is here
    monkeypatch.setattr(threads, "QUICK_SECONDS", -1)
    assert slow() is slow_again() is here
    assert later() is not here
    assert scans.start(threading.current_thread)() is not here


@pytest.mark.parametrize("quick_seconds", [-1, 1e-6, 60])
def test_results_and_errors_come_in_order_wherever_they_are_made(quick_seconds, monkeypatch):
    monkeypatch.setattr(threads, "QUICK_SECONDS", quick_seconds)
    results = threads.scanned_ahead(lambda number: 600 // number, range(200, -20, -1))
    assert [next(results) for _ in range(200)] == [600 // number for number in range(200, 0, -1)]
    with pytest.raises(ZeroDivisionError):
        next(results)
